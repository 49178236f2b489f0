"""What the LoRA kernels read, and their plain reference.

A kernel adds each row's own adapter to a linear layer's result: out = (out + x @ a.T @ b) * scales + offsets. It finds
the adapters by their addresses in a table, and the rows in tiles. So one recorded call serves any mix of adapters, of
any ranks, and an adapter takes only the memory that it needs.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

LORA = "lora_product"  # the name of the Triton kernel, among the fused kernels

RANK_MULTIPLE = 8
WIDTH_MULTIPLE = 16
ENTRY_FIELDS = 7
TILE_HEADER = 2  # a tile is its slot and its number of rows, and then those rows


class Delta(NamedTuple):
    """What one adapter does to one part of a linear layer's outputs, such as its keys."""

    a: Tensor  # [rank, inputs]; both matrices are `padded`
    b: Tensor  # [rank, outputs]
    scales: Tensor | None  # these two are float32 [outputs], and only DoRA has them
    offsets: Tensor | None
    first: int  # of the layer's outputs
    outputs: int

    def entry(self) -> list[int]:
        """Return its entry in a `Table`. One of all zeros does nothing."""
        tensors = (self.a, self.b, self.scales, self.offsets)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        return [*addresses, len(self.a), self.first, self.outputs]


class Table(NamedTuple):
    """Where a kernel finds one linear layer's deltas."""

    entries: Tensor  # int64 [parts, slots, ENTRY_FIELDS]
    dtype: torch.dtype  # of each `a` and `b`
    max_rank: int
    max_outputs: int  # of a part


class Kernel(NamedTuple):
    """A fast `add_deltas`, which takes x, out, a table and tiles."""

    add_deltas: Callable[[Tensor, Tensor, Table, Tensor], None]
    tile_rows: int


def padded(matrix: Tensor) -> Tensor:
    rank, width = matrix.shape
    return pad(matrix, (0, -width % WIDTH_MULTIPLE, 0, -rank % RANK_MULTIPLE))


def tiles_of(rows_by_slot: Mapping[int, Sequence[int]], tile_rows: int) -> list[list[int]]:
    tiles = []
    for slot, rows in rows_by_slot.items():
        for start in range(0, len(rows), tile_rows):
            own = rows[start : start + tile_rows]
            tiles.append([slot, len(own), *own, *[0] * (tile_rows - len(own))])
    return tiles


def add_deltas(x: Tensor, out: Tensor, deltas: Iterable[Delta], rows: Tensor) -> None:
    """Add one adapter to these rows of `out`."""
    own_x = x[rows]
    for a, b, scales, offsets, first, outputs in deltas:
        columns = slice(first, first + outputs)
        shrunk = own_x @ a[:, : x.shape[1]].T.to(x.dtype)
        adapted = out[rows, columns].float() + shrunk @ b[:, :outputs].to(x.dtype)
        if scales is not None and offsets is not None:
            adapted = adapted * scales + offsets
        out[rows, columns] = adapted.to(out.dtype)
