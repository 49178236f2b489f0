"""Matrix products with `Quantized` weights.

For few rows, reading the weights is all the cost, so they are dequantized in registers. For many rows, the matrix is
dequantized into scratch memory and cuBLAS does the rest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.quantization.weight import Quantized, permute_inputs

BLOCK_OUTPUTS = 64
BLOCK_COLUMNS = 128
SUM_BLOCK = 1024
# Enough programs to keep a GPU's memory busy. A matrix with too few outputs is split along its inputs (split-K).
PROGRAMS_PER_SM = 4
MAX_PARTS = 8


@triton.jit
def _tile(
    words: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    output: tl.tensor,
    start: int,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Dequantize a tile to float32 [output, BLOCK columns from `start`], with zeros past the last column."""
    PER_WORD: tl.constexpr = 32 // BITS
    RUN: tl.constexpr = min(GROUP, BLOCK)
    word = start // PER_WORD + tl.arange(0, BLOCK // PER_WORD)[None, :]
    packed = tl.load(words + output[:, None] * (COLUMNS // PER_WORD) + word, word < COLUMNS // PER_WORD, 0)
    codes = (packed[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    if KIND == "table4":
        levels = tl.load(table + codes)
    elif KIND == "fp8":  # by its bits, since GPUs before Ada cannot convert it
        normal = (((codes & 127) << 20) + (120 << 23)).to(tl.float32, bitcast=True)
        magnitude = tl.minimum(normal, 2 * normal - 0.015625)
        levels = tl.where(codes > 127, -magnitude, magnitude)
    else:  # the bits of 2^23 + code: a conversion would run at a quarter of the rate
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    group = start // GROUP + tl.arange(0, BLOCK // RUN)[None, :]
    index = output[:, None] * (COLUMNS // GROUP) + group
    mask = group < COLUMNS // GROUP
    levels = tl.reshape(levels, (output.shape[0], BLOCK // RUN, RUN))
    weights = levels * tl.load(scales + index, mask, 0.0)[:, :, None] + tl.load(offsets + index, mask, 0.0)[:, :, None]
    return tl.reshape(weights, (output.shape[0], BLOCK))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    BLOCKS_PER_PART: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    output = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    row = tl.arange(0, BLOCK_ROWS)[None, :]
    part = tl.program_id(1)
    clamped = tl.minimum(output, OUTPUTS - 1)
    acc = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    for block in range(BLOCKS_PER_PART):
        start = (part * BLOCKS_PER_PART + block) * BLOCK
        column = start + tl.arange(0, BLOCK)[:, None]
        inputs = tl.load(x + row * COLUMNS + column, (row < rows) & (column < COLUMNS), 0.0)
        weights = _tile(words, scales, offsets, table, clamped, start, COLUMNS, GROUP, KIND, BITS, BLOCK)
        acc = tl.dot(weights.to(inputs.dtype), inputs, acc, input_precision="ieee")
    tl.store(parts + (part * rows + row) * OUTPUTS + output[:, None], acc, (row < rows) & (output[:, None] < OUTPUTS))


@triton.jit(do_not_specialize=["size"])
def _sum_parts(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    size: int,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up the split-K parts in a fixed order. Atomic adds would give a resumed request other roundings."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + part * size + index, index < size, 0.0)
    if bias is not None:
        total += tl.load(bias + index % OUTPUTS).to(tl.float32)
    tl.store(out + index, total.to(out.dtype.element_ty), index < size)


@triton.jit
def _widen(
    words: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    dense: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    output = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    start = tl.program_id(1) * BLOCK
    clamped = tl.minimum(output, OUTPUTS - 1)
    weights = _tile(words, scales, offsets, table, clamped, start, COLUMNS, GROUP, KIND, BITS, BLOCK)
    column = start + tl.arange(0, BLOCK)[None, :]
    mask = (output[:, None] < OUTPUTS) & (column < COLUMNS)
    tl.store(dense + output[:, None] * COLUMNS + column, weights.to(dense.dtype.element_ty), mask)


def multiply(x: Tensor, weight: Quantized, bias: Tensor | None, hardware: Hardware) -> Tensor:
    """Return `x @ weight.T + bias`."""
    x = permute_inputs(x, weight.order).contiguous()
    rows = len(x)
    outputs = len(weight)
    tensors = weight.codes.view(torch.int32), weight.scales, weight.offsets, weight.table
    sizes = outputs, weight.columns, weight.group, weight.kind.value, weight.kind.bits
    # A T4's tensor cores are out of Triton's reach, so there a tile's sums all pass through registers.
    row_tiles, block = ((16, 64), BLOCK_COLUMNS) if hardware.capability != 75 else ((16,), 32)
    if weight.table is not None:  # each look-up holds an address in registers
        block //= 2
    output_blocks = triton.cdiv(outputs, BLOCK_OUTPUTS)
    column_blocks = triton.cdiv(weight.columns, block)
    if rows > row_tiles[-1]:
        dense = x.new_empty(outputs, weight.columns)
        _widen[(output_blocks, column_blocks)](*tensors, dense, *sizes, BLOCK_OUTPUTS, block)
        return functional.linear(x, dense, bias)
    blocks_per_part = triton.cdiv(
        column_blocks, min(triton.cdiv(PROGRAMS_PER_SM * hardware.processors, output_blocks), MAX_PARTS)
    )
    parts = x.new_empty(triton.cdiv(column_blocks, blocks_per_part), rows, outputs, dtype=torch.float32)
    out = x.new_empty(rows, outputs)
    row_tile = next(size for size in row_tiles if size >= rows)
    warps = 4 if hardware.capability == 75 else 8  # with fewer, a tile does not fit their registers
    tiling = blocks_per_part, row_tile, BLOCK_OUTPUTS, block
    _multiply[(output_blocks, len(parts))](x, *tensors, parts, rows, *sizes, *tiling, num_warps=warps, num_stages=3)
    _sum_parts[(triton.cdiv(out.numel(), SUM_BLOCK),)](parts, bias, out, out.numel(), outputs, len(parts), SUM_BLOCK)
    return out
