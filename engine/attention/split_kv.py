"""Decides into how many parts each context is split (split-KV), so that no program of a kernel runs long alone.

A *tile* is some queries of one sequence, and one program reads the first part of its context. A launch also has a fixed
number of *helpers*, which take the further parts. They go to the tiles in proportion to the lengths of their contexts.
All of this is computed on the device, at fixed shapes, so one CUDA graph suits any mix of lengths.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer, Span

MAX_PARTS = 32


class Division(NamedTuple):
    """A launch's work. All tensors are int32."""

    tiles: Tensor  # [tile, 4]: its row of the page table, its first token in q, its first position, its end
    helper_ends: Tensor  # [tile]: how many helpers it and the tiles before it have
    owners: Tensor  # [helper]: its tile, or the number of tiles if it has none


class Divisions:
    """Lets the layers of a step share their divisions.

    The first layer to need one makes it again in each forward pass. So a graph has that work in it, though its warm-up
    ran on the same metadata.
    """

    def __init__(self) -> None:
        self._made: dict[tuple[int, ...], tuple[int, Division]] = {}  # with the layer that made it

    def of(self, layer: AttentionLayer, is_decode: bool, make: Callable[[], Division]) -> Division:
        key = is_decode, layer.heads, layer.kv_heads, layer.value_size, layer.window
        if key not in self._made or self._made[key][0] == layer.index:
            self._made[key] = layer.index, make()
        return self._made[key][1]


def tiles_of(
    spans: list[Span], tile_tokens: int, is_wanted: Callable[[Span], bool] = lambda span: True
) -> list[tuple[int, int, int, int]]:
    """Return the tiles of the wanted spans, the longest context first, so that the GPU does not end on that alone."""
    tiles = []
    first_token = 0
    for row, span in enumerate(spans):
        if is_wanted(span):
            for start in range(span.start, span.end, tile_tokens):
                tiles.append((row, first_token + start - span.start, start, min(start + tile_tokens, span.end)))
        first_token += span.size
    return sorted(tiles, key=lambda tile: tile[3], reverse=True)


def decode_tiles(context_lengths: Tensor) -> Tensor:
    """Return a tile for the one new token of each sequence."""
    rows = torch.arange(len(context_lengths), dtype=torch.int32, device=context_lengths.device)
    return torch.stack([rows, rows, context_lengths - 1, context_lengths], 1)


def divide(tiles: Tensor, window: int, helpers: int, unsplit_tokens: int) -> Division:
    """Share out up to `helpers`. A context of at most `unsplit_tokens` gets none, since joining parts has a cost."""
    helpers = min(max(helpers, 1), len(tiles) * MAX_PARTS)
    ends = tiles[:, 3]
    lengths = ends.clamp(max=window) if window else ends
    # Over an even share of all the tokens, so the helpers cannot run out.
    part_tokens = (lengths.sum() // helpers + 1).clamp(min=unsplit_tokens)
    helper_counts = ((lengths - 1) // part_tokens).clamp(0, MAX_PARTS - 1)
    helper_ends = helper_counts.cumsum(0, dtype=torch.int32)
    numbers = torch.arange(helpers, dtype=torch.int32, device=tiles.device)
    return Division(tiles, helper_ends, torch.searchsorted(helper_ends, numbers, right=True, out_int32=True))
