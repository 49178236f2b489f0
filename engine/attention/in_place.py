"""Decodes on a CPU without copying the context, which would cost more than the attention itself.

`embedding_bag` is a vectorised, weighted sum of scattered rows, and both halves of attention are such sums. With a
page's keys stored transposed, its scores are the sum of its rows weighted by the query. The result is the sum of the
values weighted by the probabilities.
"""

from functools import cached_property

import torch
from torch import Tensor

from mainstay.engine.attention.base import Attend, AttendPart
from mainstay.engine.attention.dense import capped
from mainstay.engine.attention.grouped import GroupedAttention
from mainstay.engine.layers.ops import HeadNorms, rotated
from mainstay.engine.layers.rotary import Angles


def _weighted_sums(table: Tensor, rows: Tensor, bounds: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, rows, bounds, False, 0, False, weights.view(-1), True)[0]


class InPlaceAttention(GroupedAttention):
    name = "in-place"

    @cached_property
    def _keys(self) -> tuple[Tensor, ...]:
        """For each layer, [page, KV head, head size, token]."""
        return self.memory[0].view(*self.memory.shape[1:3], self.shape.kv_heads, -1, self.page_tokens).unbind()

    @cached_property
    def _values(self) -> tuple[Tensor, ...]:
        """For each layer, [page, KV head, token, head size]."""
        return self.memory[1].view(*self.memory.shape[1:3], self.shape.kv_heads, self.page_tokens, -1).unbind()

    def storer(self, slots: Tensor) -> Attend:
        pages, offsets, kv_heads = (
            slots.long() // self.page_tokens,
            slots.long() % self.page_tokens,
            self.shape.kv_heads,
        )

        def store(layer: int, qkv: Tensor, angles: Angles, norms: HeadNorms | None) -> Tensor:
            qk = rotated(qkv, angles, norms, kv_heads)
            self._keys[layer][pages, :, :, offsets] = qk[:, -kv_heads:]
            self._values[layer][pages, :, offsets] = qkv[:, -kv_heads:]
            return qk[:, :-kv_heads]

        return store

    def read(self, layer: int, pages: Tensor) -> tuple[Tensor, Tensor]:
        keys = self._keys[layer].index_select(0, pages).permute(1, 0, 3, 2).contiguous()
        values = self._values[layer].index_select(0, pages).transpose(0, 1)
        return keys.flatten(1, 2), values.flatten(1, 2)

    def decoder(self, slots: Tensor, padding: Tensor, hidden: dict[int, Tensor]) -> AttendPart:
        heads, kv_heads, size, page = self.shape.heads, self.shape.kv_heads, self.shape.head_size, self.page_tokens
        rows, context = slots.shape
        slots = slots.int()[:, None]
        kv_head = torch.arange(heads, dtype=torch.int32)[:, None] // (heads // kv_heads)
        blocks = slots // page * kv_heads + kv_head  # [row, head, token]: a block is one KV head's part of a page

        used = ~padding[:, None, ::page].expand(-1, heads, -1)  # pages that are all padding get an empty sum
        key_rows = (blocks[..., ::page][used][:, None] * size + torch.arange(size, dtype=torch.int32)).flatten()
        key_bounds = torch.nn.functional.pad(used.flatten().cumsum(0) * size, (1, 0)).int()
        query_of_page = torch.arange(rows * heads).view(rows, heads, 1).expand_as(used)[used]
        value_rows = (blocks * page + slots % page).flatten()
        value_bounds = torch.arange(rows * heads + 1, dtype=torch.int32) * context
        masks = {window: each[:, None] for window, each in hidden.items()}

        def decode(layer: int, q: Tensor) -> Tensor:
            queries = (q * self.shape.scale).view(-1, size).index_select(0, query_of_page)
            scores = _weighted_sums(self._keys[layer].view(-1, page), key_rows, key_bounds, queries)
            scores = capped(scores, self.shape.score_cap).view(rows, heads, context)
            weights = scores.masked_fill_(masks[self.shape.window(layer)], -torch.inf).softmax(-1)
            return _weighted_sums(self._values[layer].view(-1, size), value_rows, value_bounds, weights).view(rows, -1)

        return decode
