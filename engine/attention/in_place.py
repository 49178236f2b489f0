"""The back end for a CPU without our compiled kernels. It decodes without copying the context, in torch's operators.

`embedding_bag` is a vectorised, weighted sum of scattered rows, and both halves of attention are such sums. With a
page's keys stored transposed, its scores are the sum of its rows weighted by the query. The result is the sum of the
values weighted by the probabilities.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, latent_objection
from mainstay.engine.attention.gather import GatherAttention, GatherMetadata, PaddedDecodes
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kv_cache import fp8
from mainstay.engine.layers.ops import HeadNorms, soft_capped, softmax_with_sinks, split_and_rotate
from mainstay.engine.layers.rotary import Angles
from mainstay.engine.protocol.model_config import ModelConfig


class _Bags(NamedTuple):
    """The arguments of one `embedding_bag`: the rows to sum, and where each sum begins among them."""

    rows: Tensor
    starts: Tensor

    def weighted_sums(self, table: Tensor, weights: Tensor) -> Tensor:
        return torch.embedding_bag(
            table, self.rows, self.starts, per_sample_weights=weights.view(-1), include_last_offset=True
        )[0]


class _Indices(NamedTuple):
    keys: _Bags
    values: _Bags
    query_of_page: Tensor


@dataclass
class InPlaceDecodes(PaddedDecodes):
    """A group of decodes that reads its contexts where they lie."""

    indices: dict[tuple[int, int, int], _Indices] = field(default_factory=dict)  # by a layer's head counts and size

    def attend(self, q: Tensor, layer: AttentionLayer, back_end: AttentionBackend[Any]) -> Tensor:
        rows, context = self.slots.shape
        keys, values = back_end.cache.layers[layer.index]
        geometry = layer.heads, layer.kv_heads, layer.head_size
        if geometry not in self.indices:
            self.indices[geometry] = self._index(layer, back_end.page_tokens)
        indices = self.indices[geometry]

        queries = (q * layer.scale).reshape(-1, layer.head_size).index_select(0, indices.query_of_page)
        scores = indices.keys.weighted_sums(keys.view(-1, back_end.page_tokens), queries)
        scores = soft_capped(scores, layer.soft_cap).view(rows, layer.heads, context)
        probabilities = softmax_with_sinks(scores.masked_fill_(self.is_hidden[:, None], -torch.inf), layer.sinks)
        return indices.values.weighted_sums(values.view(-1, layer.head_size), probabilities).view(rows, -1)

    def _index(self, layer: AttentionLayer, page_tokens: int) -> _Indices:
        rows, context = self.slots.shape
        slots = self.slots.int()[:, None]
        kv_head = torch.arange(layer.heads, dtype=torch.int32)[:, None] // (layer.heads // layer.kv_heads)
        blocks = slots // page_tokens * layer.kv_heads + kv_head  # [row, head, token]: one KV head's part of a page

        # A page that is all padding gets an empty sum.
        is_used = (~self.is_padding)[:, None, ::page_tokens].expand(-1, layer.heads, -1)
        used_blocks = blocks[..., ::page_tokens][is_used]
        key_rows = used_blocks[:, None] * layer.head_size + torch.arange(layer.head_size, dtype=torch.int32)
        key_starts = torch.nn.functional.pad(is_used.flatten().cumsum(0) * layer.head_size, (1, 0)).int()
        query_of_page = torch.arange(rows * layer.heads).view(rows, layer.heads, 1).expand_as(is_used)[is_used]

        value_rows = blocks * page_tokens + slots % page_tokens
        value_starts = torch.arange(rows * layer.heads + 1, dtype=torch.int32) * context
        return _Indices(_Bags(key_rows.flatten(), key_starts), _Bags(value_rows.flatten(), value_starts), query_of_page)


class InPlaceAttention(GatherAttention):
    """Prefills as `gather` does. A page holds its keys as [KV head, head size, token], and its values transposed."""

    name = "in-place"
    decode_group = InPlaceDecodes

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        # It would read a latent once for each head, where `gather` reads it once for all.
        return latent_objection(config) or fp8.objection(hardware)

    def forward_fused(
        self, qkv: Tensor, angles: Angles, norms: HeadNorms | None, layer: AttentionLayer, metadata: GatherMetadata
    ) -> Tensor:
        q, k, v = split_and_rotate(qkv, angles, norms, layer.kv_heads)
        return self.forward(q, k, v, layer, metadata)

    def store(self, k: Tensor, v: Tensor, layer: AttentionLayer, metadata: GatherMetadata) -> None:
        keys, values = self._by_head[layer.index]
        slots = metadata.slots.long()
        pages = slots // self.page_tokens
        offsets = slots % self.page_tokens
        keys[pages, :, :, offsets] = k
        values[pages, :, offsets] = v

    def read_pages(self, layer: AttentionLayer, pages: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._by_head[layer.index]
        keys = keys.index_select(0, pages).permute(1, 0, 3, 2).contiguous()
        values = values.index_select(0, pages).transpose(0, 1)
        return keys.flatten(1, 2), values.flatten(1, 2)

    def read_words(self, slots: Tensor) -> Tensor:
        pages = slots.long() // self.page_tokens
        offsets = slots.long() % self.page_tokens
        parts = []
        for stack in self.cache.stacks:
            _, page_count, tokens, kv_heads, size = stack.shape
            keys = stack[0::2].view(-1, page_count, kv_heads, size, tokens)
            values = stack[1::2].view(-1, page_count, kv_heads, tokens, size)
            parts += [keys[:, pages, :, :, offsets].flatten(1), values[:, pages, :, offsets].flatten(1)]
        return torch.cat(parts, 1).view(torch.int32)

    @cached_property
    def _by_head(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Each layer's keys as [page, KV head, head size, token], and values as [page, KV head, token, head size]."""
        views = {}
        for index, tensors in enumerate(self.cache.layers):
            if tensors:
                keys, values = tensors
                pages, tokens, kv_heads, size = keys.shape
                views[index] = keys.view(pages, kv_heads, size, tokens), values.view(pages, kv_heads, tokens, size)
        return views
