"""`engine.kernels.lora` on a GPU. No shape depends on the batch's adapters, so a graph can hold it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mainstay.engine.kernels import lora
from mainstay.engine.kernels.lora import Kernel, Table

TILE_ROWS = 16
BLOCK_RANKS = 16
BLOCK_INPUTS = 64  # more would not fit a T4's registers
BLOCK_OUTPUTS = 128
# A few rows give too few programs to fill a card, so up to this many have their inputs split.
FEW_ROWS = 256
SPLITS = 8

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_ENTRY_FIELDS = tl.constexpr(lora.ENTRY_FIELDS)
_TILE_HEADER = tl.constexpr(lora.TILE_HEADER)
_WIDTH_MULTIPLE = tl.constexpr(lora.WIDTH_MULTIPLE)


@triton.jit
def _find_work(entries: tl.tensor, tiles: tl.tensor, slots: int, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's entry, its rank, its rows, and which of those count. An empty tile has rank 0."""
    tile = tiles + tl.program_id(0) * (_TILE_HEADER + ROWS)
    entry = entries + (tl.program_id(1) * slots + tl.load(tile)) * _ENTRY_FIELDS
    count = tl.load(tile + 1)
    rank = tl.where(count > 0, tl.load(entry + 4).to(tl.int32), 0)
    place = tl.arange(0, ROWS)
    return entry, rank, tl.load(tile + _TILE_HEADER + place).to(tl.int64), place < count


@triton.jit(do_not_specialize=["slots"], do_not_specialize_on_alignment=["entries", "tiles"])
def _shrink(
    x: tl.tensor,
    entries: tl.tensor,
    tiles: tl.tensor,
    shrunk: tl.tensor,
    slots: int,
    inputs: int,
    DTYPE: tl.constexpr,
    MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiply one tile's rows by one part's `a`, over one split of the inputs."""
    entry, rank, row, is_row = _find_work(entries, tiles, slots, ROWS)
    a = tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)
    stride = tl.cdiv(inputs, _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    targets = shrunk + ((row * tl.num_programs(1) + tl.program_id(1)) * splits + split) * MAX_RANK
    for first_rank in range(0, rank, RANKS):
        each = first_rank + tl.arange(0, RANKS)
        acc = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(split * COLUMNS, inputs, splits * COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            is_input = column[None, :] < inputs
            values = tl.load(x + row[:, None] * inputs + column[None, :], is_row[:, None] & is_input, 0.0)
            weights = tl.load(a + each[:, None] * stride + column[None, :], (each[:, None] < rank) & is_input, 0.0)
            acc = tl.dot(values, tl.trans(weights.to(values.dtype)), acc, input_precision="ieee")
        tl.store(targets[:, None] + each[None, :], acc, is_row[:, None])


@triton.jit(do_not_specialize=["slots", "splits"], do_not_specialize_on_alignment=["entries", "tiles"])
def _expand(
    shrunk: tl.tensor,
    entries: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    slots: int,
    splits: int,
    out_stride: int,
    DTYPE: tl.constexpr,
    MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum one tile's splits in their order, and add their product with one part's `b` to a block of its outputs."""
    entry, rank, row, is_row = _find_work(entries, tiles, slots, ROWS)
    outputs = tl.load(entry + 6).to(tl.int32)
    if (rank == 0) | (tl.program_id(2) * COLUMNS >= outputs):
        return
    b = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(DTYPE)), 16)
    stride = tl.cdiv(outputs, _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_output = column < outputs
    sources = shrunk + (row * tl.num_programs(1) + tl.program_id(1)) * splits * MAX_RANK
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_rank in range(0, rank, RANKS):
        each = first_rank + tl.arange(0, RANKS)
        summed = tl.zeros((ROWS, RANKS), tl.float32)
        for split in range(splits):
            summed += tl.load(sources[:, None] + split * MAX_RANK + each[None, :], is_row[:, None], 0.0)
        is_weight = (each[:, None] < rank) & (column[None, :] < stride)
        weights = tl.load(b + each[:, None] * stride + column[None, :], is_weight, 0.0)
        acc = tl.dot(summed.to(out.dtype.element_ty), weights.to(out.dtype.element_ty), acc, input_precision="ieee")

    targets = out + row[:, None] * out_stride + tl.load(entry + 5) + column[None, :]
    is_target = is_row[:, None] & is_output[None, :]
    acc += tl.load(targets, is_target, 0.0).to(tl.float32)
    if tl.load(entry + 2) != 0:
        scales = tl.load(tl.load(entry + 2).to(tl.pointer_type(tl.float32)) + column, is_output, 0.0)
        offsets = tl.load(tl.load(entry + 3).to(tl.pointer_type(tl.float32)) + column, is_output, 0.0)
        acc = acc * scales[None, :] + offsets[None, :]
    tl.store(targets, acc.to(out.dtype.element_ty), is_target)


def add_deltas(x: Tensor, out: Tensor, table: Table, tiles: Tensor) -> None:
    x = x.contiguous()
    rows, inputs = x.shape
    parts, slots, _ = table.entries.shape
    splits = SPLITS if rows <= FEW_ROWS else 1
    max_rank = triton.cdiv(table.max_rank, BLOCK_RANKS) * BLOCK_RANKS
    shrunk = x.new_empty(rows, parts, splits, max_rank, dtype=torch.float32)
    constants = (_DTYPES[table.dtype], max_rank, TILE_ROWS, BLOCK_RANKS)
    _shrink[(len(tiles), parts, splits)](x, table.entries, tiles, shrunk, slots, inputs, *constants, BLOCK_INPUTS)
    grid = (len(tiles), parts, triton.cdiv(table.max_outputs, BLOCK_OUTPUTS))
    _expand[grid](shrunk, table.entries, tiles, out, slots, splits, out.stride(0), *constants, BLOCK_OUTPUTS)


KERNEL = Kernel(add_deltas, TILE_ROWS)
