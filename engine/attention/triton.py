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

MAX_HEAD_SIZE = 256
# Enough programs that a multiprocessor has another to run while one waits for memory.
PROGRAMS_PER_PROCESSOR = 4


class TritonAttention(PagedAttention):
    """Serves the cards and the models that FlashAttention does not, and builds where it is missing."""

    name = "triton"

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        if hardware.is_gpu and hardware.dtype == torch.float32:
            return "it needs float16 or bfloat16"
        if config.head_size > MAX_HEAD_SIZE:
            return f"it takes heads of up to {MAX_HEAD_SIZE}, and this model's are {config.head_size}"
        return hardware.triton_objection

    def copies_context(self, soft_cap: float) -> bool:
        """Return whether torch does the prefills, as on a T4, whose tensor cores Triton leaves idle.

        It does not under a soft cap, for which it would need every score in memory at once.
        """
        return 0 < self.hardware.capability < 80 and not soft_cap

    def decode(self, q: Tensor, layer: AttentionLayer, decodes: Decodes) -> Tensor:
        kernels = self._kernels
        keys, values = self.cache.layers[layer.index]
        tiling = kernels.decode_tiling(self.hardware.capability, layer.head_size)
        # Split-K: a small batch has each context divided, to give every multiprocessor work.
        splits = PROGRAMS_PER_PROCESSOR * self.hardware.processors // (len(q) * layer.kv_heads)
        splits = min(max(splits, 1), kernels.MAX_PARTS)
        out: Tensor = kernels.decode(
            q, keys, values, decodes.page_table, decodes.context_lengths, splits, self._scoring(layer), tiling
        )
        return out.flatten(1)

    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor:
        if self.copies_context(layer.soft_cap):
            queries = q.split([span.size for span in prefills.spans])
            outs = [part.attend(own, layer, self) for part, own in zip(prefills.one_by_one, queries, strict=True)]
            return outs[0] if len(outs) == 1 else torch.cat(outs)
        keys, values = self.cache.layers[layer.index]
        tiling = self._kernels.prefill_tiling(self.hardware.capability, layer.head_size)
        if tiling.queries not in prefills.tiles:
            prefills.tiles[tiling.queries] = upload(_tiles(prefills.spans, tiling.queries), self.hardware.device)
        tiles = prefills.tiles[tiling.queries]
        out: Tensor = self._kernels.prefill(q, keys, values, prefills.page_table, tiles, self._scoring(layer), tiling)
        return out.flatten(1)

    @cached_property
    def _kernels(self) -> Any:
        return import_module("mainstay.engine.kernels.triton.attention")

    def _scoring(self, layer: AttentionLayer) -> Any:
        return self._kernels.Scoring(layer.scale, layer.soft_cap, layer.window)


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
