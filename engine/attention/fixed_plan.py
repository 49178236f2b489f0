"""The plan of a mixed step at fixed shapes and addresses, so that Triton's attention can run in a CUDA graph."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mainstay.engine.attention import split_kv
from mainstay.engine.attention.base import AttentionBackend, Span
from mainstay.engine.attention.paged import PagedMetadata
from mainstay.engine.attention.split_kv import Divisions
from mainstay.engine.device.transfers import upload

DECODES = 0  # in the place of a prefill's tokens per tile


@dataclass
class FixedMetadata(PagedMetadata):
    """One size of graph's view of a `FixedPlan`. It has neither `decodes` nor `prefills`."""

    plan: "FixedPlan"
    divisions: Divisions


class FixedPlan:
    """The buffers that one back end reads in all graphs of mixed steps.

    The padding tokens follow the real ones. They write to the padding page, and are in no tile.
    """

    def __init__(
        self, attention: AttentionBackend[PagedMetadata], max_tokens: int, max_rows: int, longest_context: int
    ) -> None:
        self._attention = attention
        self._max_rows = max_rows
        device = attention.hardware.device
        width = -(-longest_context // attention.page_tokens)
        self.page_table = torch.zeros(max_rows, width, dtype=torch.int32, device=device)
        self._padding_slot = attention.cache.padding_page * attention.page_tokens
        self._slots = torch.full((max_tokens,), self._padding_slot, dtype=torch.int32, device=device)
        self._tiles: dict[int, Tensor] = {}  # by the tokens per tile
        self._spans: list[Span] = []

    def metadata(self, tokens: int) -> FixedMetadata:
        return FixedMetadata(self._slots[:tokens], decodes=None, prefills=None, plan=self, divisions=Divisions())

    def fill(self, spans: list[Span], tokens: int) -> None:
        """Prepare a replay of the graph of this many tokens."""
        self._spans = spans
        slots = self._attention.slots_of(spans)
        arrays = [np.array(slots + [self._padding_slot] * (tokens - len(slots)), np.int32)]
        arrays += [self._padded_tiles(tile_tokens, tokens).flatten() for tile_tokens in self._tiles]
        sizes = [len(array) for array in arrays]
        buffers = [self._slots, *self._tiles.values()]
        uploaded = upload(np.concatenate(arrays), self._slots.device).split(sizes)
        torch._foreach_copy_([buffer.view(-1)[:size] for buffer, size in zip(buffers, sizes, strict=True)], uploaded)
        if spans:
            page_table = self._attention.page_table(spans)
            self.page_table[: len(spans), : page_table.shape[1]] = page_table

    def tiles(self, tile_tokens: int, tokens: int) -> Tensor:
        """Return the tiles of the prefills, or of the `DECODES`. A graph's warm-up run makes their buffer."""
        if tile_tokens not in self._tiles:
            self._tiles[tile_tokens] = upload(self._padded_tiles(tile_tokens, len(self._slots)), self._slots.device)
        return self._tiles[tile_tokens][: self._most_tiles(tile_tokens, tokens)]

    def _most_tiles(self, tile_tokens: int, tokens: int) -> int:
        if tile_tokens == DECODES:
            return min(self._max_rows, tokens)
        partial_tiles = min(self._max_rows, -(-tokens // 2))  # a prefill has two tokens or more
        return min(tokens // tile_tokens + partial_tiles, tokens)

    def _padded_tiles(self, tile_tokens: int, tokens: int) -> np.ndarray:
        are_decodes = tile_tokens == DECODES
        tiles = split_kv.tiles_of(self._spans, tile_tokens or 1, lambda span: (span.size == 1) == are_decodes)
        padded = np.zeros((self._most_tiles(tile_tokens, tokens), 4), np.int32)
        if tiles:
            padded[: len(tiles)] = tiles
        return padded
