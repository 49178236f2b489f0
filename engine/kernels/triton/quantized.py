"""Matrix products with `Quantized` weights.

For few rows, reading the weights is all the cost, so they are dequantized in registers. For many rows, the matrix is
dequantized into scratch memory and cuBLAS does the rest.
"""

from typing import NamedTuple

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


class Pointers(NamedTuple):
    """The tensors of a `Quantized`, as one argument of a kernel."""

    words: Tensor
    high_codes: Tensor | None  # an element for each word
    scales: Tensor
    offsets: Tensor | None
    super_scales: Tensor | None
    super_offsets: Tensor | None
    table: Tensor | None
    codebook: Tensor | None


def pointers_of(weight: Quantized) -> Pointers:
    high_codes = weight.high_codes
    if high_codes is not None and weight.encoding.low_bits == 2 * weight.encoding.high_bits:
        high_codes = high_codes.view(torch.int16)
    return Pointers(
        words=weight.codes.view(torch.int32),
        high_codes=high_codes,
        scales=weight.scales,
        offsets=weight.offsets,
        super_scales=weight.super_scales,
        super_offsets=weight.super_offsets,
        table=weight.table,
        codebook=weight.codebook.entries if weight.codebook else None,
    )


@triton.jit
def _small_float(codes: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """Convert FP4 or FP8 by its bits, since GPUs before Ada have no instruction for either."""
    SIGN: tl.constexpr = 1 << (BITS - 1)
    normal = (((codes & (SIGN - 1)) << (23 - MANTISSA)) + ((127 - BIAS) << 23)).to(tl.float32, bitcast=True)
    magnitude = tl.minimum(normal, 2 * normal - 2.0 / (1 << BIAS))  # the second is less only for a subnormal
    return tl.where(codes >= SIGN, -magnitude, magnitude)


@triton.jit
def _codes(matrix: Pointers, output: tl.tensor, start: int, ENCODING: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return a tile's codes as [output, word, place in the word]."""
    PER_WORD: tl.constexpr = 32 // ENCODING.low_bits
    WORDS: tl.constexpr = ENCODING.columns // PER_WORD
    word = start // PER_WORD + tl.arange(0, BLOCK // PER_WORD)[None, :]
    if ENCODING.index_bits:  # each half of a word is an entry of the codebook, and two indices may straddle words
        ROW: tl.constexpr = (WORDS * 2 * ENCODING.index_bits + 31) // 32
        bit = word * 2 * ENCODING.index_bits
        at = matrix.words + output[:, None] * ROW + bit // 32
        earlier = tl.load(at, bit // 32 < ROW, 0).to(tl.int64) & 0xFFFFFFFF
        later = tl.load(at + 1, bit // 32 + 1 < ROW, 0).to(tl.int64)
        indices = ((earlier | later << 32) >> (bit % 32)).to(tl.int32)
        INDEX: tl.constexpr = (1 << ENCODING.index_bits) - 1
        first = tl.load(matrix.codebook + (indices & INDEX))
        packed = first | tl.load(matrix.codebook + (indices >> ENCODING.index_bits & INDEX)) << 16
    else:
        packed = tl.load(matrix.words + output[:, None] * WORDS + word, word < WORDS, 0)
    place = tl.arange(0, PER_WORD)[None, None, :]
    codes = (packed[:, :, None] >> place * ENCODING.low_bits) & ((1 << ENCODING.low_bits) - 1)
    if ENCODING.high_bits:
        HIGH_ROW: tl.constexpr = (ENCODING.columns * ENCODING.high_bits + 31) // 32 * ENCODING.low_bits
        high = tl.load(matrix.high_codes + output[:, None] * (HIGH_ROW // ENCODING.high_bits) + word, word < WORDS, 0)
        high = (high.to(tl.int32)[:, :, None] >> place * ENCODING.high_bits) & ((1 << ENCODING.high_bits) - 1)
        codes |= high << (ENCODING.bits - ENCODING.high_bits)
    return codes


@triton.jit
def _scale(stored: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "e4m3":
        scale = _small_float(stored.to(tl.int32), 8, 3, 7)
    elif KIND == "e8m0":
        scale = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif KIND == "nibbles":
        scale = (stored & 15).to(tl.float32)
    else:
        scale = stored.to(tl.float32)
    return scale


@triton.jit
def dequantize_tile(
    matrix: Pointers, output: tl.tensor, start: int, ENCODING: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Dequantize a tile to float32 [output, BLOCK columns from `start`]. Past the last column it is only finite."""
    codes = _codes(matrix, output, start, ENCODING, BLOCK)
    if ENCODING.kind == "table4":
        levels = tl.load(matrix.table + codes)
    elif ENCODING.kind == "fp8":
        levels = _small_float(codes, 8, 3, 7)
    elif ENCODING.kind == "fp4":
        levels = _small_float(codes, 4, 1, 1)
    else:  # the bits of 2^23 + code: a conversion would run at a quarter of the rate
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ENCODING.zero)

    SCALE_KIND: tl.constexpr = ENCODING.scale_kind  # Triton 3.6 cannot pass a bare string to a function
    RUN: tl.constexpr = min(ENCODING.group, BLOCK)
    GROUPS: tl.constexpr = ENCODING.columns // ENCODING.group
    SUPER_BLOCKS: tl.constexpr = (ENCODING.skipped_groups + GROUPS - 1) // ENCODING.super_groups + 1
    group = start // ENCODING.group + tl.arange(0, BLOCK // RUN)[None, :]
    mask = group < GROUPS
    index = output[:, None] * GROUPS + group
    super_index = output[:, None] * SUPER_BLOCKS + (group + ENCODING.skipped_groups) // ENCODING.super_groups
    stored = tl.load(matrix.scales + index, mask, 0)
    scales = _scale(stored, SCALE_KIND)
    if ENCODING.super_bytes:
        scales *= tl.load(matrix.super_scales + super_index, mask, 0.0).to(tl.float32)
    weights = tl.reshape(levels, (output.shape[0], BLOCK // RUN, RUN)) * scales[:, :, None]
    if ENCODING.has_offsets:
        if SCALE_KIND == "nibbles":
            offsets = (stored >> 4).to(tl.float32)
        else:
            offsets = _scale(tl.load(matrix.offsets + index, mask, 0), SCALE_KIND)
        if ENCODING.super_bytes:
            offsets *= tl.load(matrix.super_offsets + super_index, mask, 0.0).to(tl.float32)
        weights += offsets[:, :, None]
    return tl.reshape(weights, (output.shape[0], BLOCK))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    matrix: Pointers,
    parts: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCKS_PER_PART: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = ENCODING.columns
    output = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    row = tl.arange(0, BLOCK_ROWS)[None, :]
    part = tl.program_id(1)
    clamped = tl.minimum(output, OUTPUTS - 1)
    acc = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    for block in range(BLOCKS_PER_PART):
        start = (part * BLOCKS_PER_PART + block) * BLOCK
        column = start + tl.arange(0, BLOCK)[:, None]
        inputs = tl.load(x + row * COLUMNS + column, (row < rows) & (column < COLUMNS), 0.0)
        weights = dequantize_tile(matrix, clamped, start, ENCODING, BLOCK)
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
    matrix: Pointers,
    dense: tl.tensor,
    OUTPUTS: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = ENCODING.columns
    output = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    start = tl.program_id(1) * BLOCK
    clamped = tl.minimum(output, OUTPUTS - 1)
    weights = dequantize_tile(matrix, clamped, start, ENCODING, BLOCK)
    column = start + tl.arange(0, BLOCK)[None, :]
    mask = (output[:, None] < OUTPUTS) & (column < COLUMNS)
    tl.store(dense + output[:, None] * COLUMNS + column, weights.to(dense.dtype.element_ty), mask)


def multiply(x: Tensor, weight: Quantized, bias: Tensor | None, hardware: Hardware) -> Tensor:
    """Return `x @ weight.T + bias`."""
    x = permute_inputs(x, weight.order).contiguous()
    rows = len(x)
    outputs = len(weight)
    matrix = pointers_of(weight)
    sizes = outputs, weight.encoding
    # A T4's tensor cores are out of Triton's reach, so there a tile's sums all pass through registers.
    row_tiles, block = ((16, 64), BLOCK_COLUMNS) if hardware.capability != 75 else ((16,), 32)
    if weight.table is not None:  # each look-up holds an address in registers
        block //= 2
    output_blocks = triton.cdiv(outputs, BLOCK_OUTPUTS)
    column_blocks = triton.cdiv(weight.columns, block)
    if rows > row_tiles[-1]:
        dense = x.new_empty(outputs, weight.columns)
        _widen[(output_blocks, column_blocks)](matrix, dense, *sizes, BLOCK_OUTPUTS, block)
        return functional.linear(x, dense, bias)
    blocks_per_part = triton.cdiv(
        column_blocks, min(triton.cdiv(PROGRAMS_PER_SM * hardware.processors, output_blocks), MAX_PARTS)
    )
    parts = x.new_empty(triton.cdiv(column_blocks, blocks_per_part), rows, outputs, dtype=torch.float32)
    out = x.new_empty(rows, outputs)
    row_tile = next(size for size in row_tiles if size >= rows)
    warps = 4 if hardware.capability == 75 else 8  # with fewer, a tile does not fit their registers
    tiling = blocks_per_part, row_tile, BLOCK_OUTPUTS, block
    _multiply[(output_blocks, len(parts))](x, matrix, parts, rows, *sizes, *tiling, num_warps=warps, num_stages=3)
    _sum_parts[(triton.cdiv(out.numel(), SUM_BLOCK),)](parts, bias, out, out.numel(), outputs, len(parts), SUM_BLOCK)
    return out
