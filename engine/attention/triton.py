"""The back end on our own Triton kernels."""

from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.paged import Decodes, PagedAttention, Prefills
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.protocol.model_config import ModelConfig

MAX_HEAD_SIZE = 512
MAX_ROTARY_SIZE = 64  # what a key has after its latent
# Enough programs that a multiprocessor has another to run while one waits for memory.
PROGRAMS_PER_PROCESSOR = 4


class TritonAttention(PagedAttention):
    """Serves the cards and the models that FlashAttention does not, and builds where it is missing."""

    name = "triton"

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        if hardware.is_gpu and hardware.dtype == torch.float32:
            return "it needs float16 or bfloat16"
        for shape in config.attention_shapes:
            size = shape.latent_size or shape.head_size
            if size > MAX_HEAD_SIZE:
                return f"it takes heads of up to {MAX_HEAD_SIZE}, and this model's are {size}"
            if (rest := shape.head_size - size) > MAX_ROTARY_SIZE:
                return f"it takes rotary keys of up to {MAX_ROTARY_SIZE} beside a latent, and this model's are {rest}"
        return hardware.triton_objection

    def copies_context(self, soft_cap: float) -> bool:
        """Return whether torch does the prefills, as on a T4, whose tensor cores Triton leaves idle.

        It does not under a soft cap or with sinks, for which it would have to write out every score.
        """
        return 0 < self.hardware.capability < 80 and not soft_cap

    def decode(self, q: Tensor, layer: AttentionLayer, decodes: Decodes) -> Tensor:
        kernels = self._kernels
        keys, values = self._pages(layer)
        tiling = kernels.decode_tiling(self.hardware.capability, layer.value_size)
        programs = len(q) * kernels.decode_programs(layer.heads, layer.kv_heads, tiling)
        # Split-K: a small batch has each context divided, to give every multiprocessor work.
        splits = PROGRAMS_PER_PROCESSOR * self.hardware.processors // programs
        splits = min(max(splits, 1), kernels.MAX_PARTS)
        out: Tensor = kernels.decode(
            q, keys, values, decodes.page_table, decodes.context_lengths, splits, self._scoring(layer), tiling
        )
        return out.flatten(1)

    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor:
        if self.copies_context(layer.soft_cap) and layer.sinks is None:
            queries = q.split([span.size for span in prefills.spans])
            outs = [part.attend(own, layer, self) for part, own in zip(prefills.one_by_one, queries, strict=True)]
            return outs[0] if len(outs) == 1 else torch.cat(outs)
        keys, values = self._pages(layer)
        tiling = self._kernels.prefill_tiling(self.hardware.capability, layer.value_size)
        if tiling.queries not in prefills.tiles:
            prefills.tiles[tiling.queries] = upload(_tiles(prefills.spans, tiling.queries), self.hardware.device)
        tiles = prefills.tiles[tiling.queries]
        out: Tensor = self._kernels.prefill(q, keys, values, prefills.page_table, tiles, self._scoring(layer), tiling)
        return out.flatten(1)

    @cached_property
    def _kernels(self) -> Any:
        return import_module("mainstay.engine.kernels.triton.attention")

    def _scoring(self, layer: AttentionLayer) -> Any:
        return self._kernels.Scoring(layer.scale, layer.soft_cap, layer.window, layer.sinks, layer.value_size)

    def _pages(self, layer: AttentionLayer) -> tuple[Tensor, Tensor | None]:
        """Return a layer's keys, and its values unless it has latents."""
        tensors = self.cache.layers[layer.index]
        return tensors[0], None if layer.latent_size else tensors[1]


def _tiles(spans: list[Span], tile_tokens: int) -> list[tuple[int, int, int, int]]:
    """Return each tile of queries as: its row of the page table, its first token in q, its first position, its end."""
    tiles = []
    first_token = 0
    for row, span in enumerate(spans):
        for start in range(span.start, span.end, tile_tokens):
            tiles.append((row, first_token + start - span.start, start, min(start + tile_tokens, span.end)))
        first_token += span.size
    # The longest context first, so that the card does not end on one of them alone.
    return sorted(tiles, key=lambda tile: tile[3], reverse=True)
