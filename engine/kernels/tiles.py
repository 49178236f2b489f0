"""Chooses the tiles in which a GPU multiplies by quantized weights. Each fits a card's registers and shared memory."""

from typing import NamedTuple

import torch

from mainstay.engine.quantization.weight import Kind

# From here on, one pass over the matrix in memory costs less than dequantizing it again for each tile of rows.
WIDENED_ROWS = 512
FP8_BLOCK = 128  # the inputs that share a scale, where FP8 is scaled in blocks

_BYTE_KINDS = (Kind.UINT4, Kind.UINT8, Kind.FP4, Kind.FP8)
_WITH_WARP_GROUPS = (9, 10)  # the major capabilities whose tensor cores read the inputs from shared memory
_DEQUANTIZING_ROWS = 32  # dequantizing a tile is reckoned to cost as much as multiplying this many rows by it
# Enough programs on each SM to keep the memory busy, by the tile's rows. Larger tiles have more partial sums to write.
_PROGRAMS_PER_SM = {16: 4, 32: 3, 64: 2, 128: 1}
MAX_PARTS = 8


class Tile(NamedTuple):
    """What one program multiplies at a time, and how."""

    rows: int
    outputs: int
    columns: int
    warps: int
    stages: int = 3
    by_bytes: bool = False  # which of the two readers in `triton/dequantize.py`
    inputs_first: bool = False  # the inputs are the left operand


def _has_tensor_cores(dtype: torch.dtype, capability: int) -> bool:
    """Return whether Triton can use them. It cannot on a T4, and there a tile's sums all pass through registers."""
    return capability != 75 and dtype != torch.float32


def least_widened_rows(dtype: torch.dtype, capability: int) -> int:
    """Return the number of rows from which a matrix is better dequantized in memory."""
    return WIDENED_ROWS if _has_tensor_cores(dtype, capability) else max(row_tiles(dtype, capability)) + 1


def row_tiles(dtype: torch.dtype, capability: int) -> tuple[int, ...]:
    """Return the rows that a tile may have. Each is a variant of the kernel."""
    if not _has_tensor_cores(dtype, capability):
        return (16,)
    return (16, 32, 64, 128) if capability // 10 in _WITH_WARP_GROUPS else (16, 32, 64)


def row_tile(rows: int, dtype: torch.dtype, capability: int) -> int:
    """Return the rows of the tile that covers a batch with the least work, padding included."""
    return min(row_tiles(dtype, capability), key=lambda size: -(-rows // size) * (size + _DEQUANTIZING_ROWS))


def tile_of(rows: int, kind: Kind, dtype: torch.dtype, capability: int) -> Tile:
    """Return the tile with this many rows, for weights that are dequantized in registers.

    Warps that split a tile's rows would each dequantize the same weights. Triton splits the longer side, counting 16
    of the left operand's rows as 8 of the right's columns, so these shapes have it split only the outputs.
    """
    by_bytes = kind in _BYTE_KINDS and dtype != torch.float32  # that reader is exact only to 16 bits
    has_table = kind is Kind.TABLE4  # each look-up holds an address in registers
    if capability == 75:
        return Tile(rows, outputs=64, columns=16 if has_table else 32, warps=4, by_bytes=by_bytes)
    if not by_bytes:
        is_narrow = has_table or rows > 32
        return Tile(rows, outputs=128 if rows > 64 else 64, columns=64 if is_narrow else 128, warps=8)
    inputs_first = capability // 10 not in _WITH_WARP_GROUPS
    return {
        16: Tile(16, outputs=64, columns=128, warps=4, stages=4, by_bytes=True),
        32: Tile(32, outputs=128, columns=128, warps=4, by_bytes=True),
        64: Tile(64, outputs=128, columns=64, warps=4, by_bytes=True, inputs_first=inputs_first),
        128: Tile(128, outputs=128, columns=64, warps=8, stages=4, by_bytes=True),
    }[rows]


def fp8_tile_of(rows: int) -> Tile:
    """Return the tile with this many rows, for FP8 weights and inputs that are scaled in blocks."""
    is_large = rows > 32
    return Tile(rows, outputs=128 if is_large else 64, columns=FP8_BLOCK, warps=8 if is_large else 4)


def count_parts(tile: Tile, programs: int, processors: int) -> int:
    """Return into how many parts to split the inputs (split-K), where `programs` tiles would leave SMs idle."""
    return max(min(_PROGRAMS_PER_SM[tile.rows] * processors // programs, MAX_PARTS), 1)
