"""Matrix products with `Quantized` weights.

For few rows, reading the weights is all the cost, so they are dequantized in registers. For many rows, the matrix is
dequantized into scratch memory and cuBLAS does the rest. FP8 weights need neither, if the inputs are rounded to FP8.

No shape depends on a value and the host reads none, so a CUDA graph can hold each of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import tiles
from mainstay.engine.kernels.fp8_scaling import FP8_MAX, Fp8Scaling
from mainstay.engine.kernels.triton.dequantize import (
    Pointers,
    code_bytes,
    dequantize_tile,
    group_scales,
    load_within,
    pointers_of,
)
from mainstay.engine.kernels.triton.fp8 import narrowed
from mainstay.engine.quantization.weight import Quantized, permute_inputs

SUM_BLOCK = 1024
ROUND_BLOCK = 2048
MAX_ELEMENTS = 2**31  # of one launch's inputs or outputs, whose offsets are 32 bits to save registers
_MAX_PARTS = tl.constexpr(tiles.MAX_PARTS)
_FP8_MAX = tl.constexpr(FP8_MAX)
_E4M3 = tl.constexpr(3)  # its mantissa bits


@triton.jit
def _finish(total: tl.tensor, bias: tl.tensor, output: tl.tensor, targets: tl.tensor, mask: tl.tensor) -> None:
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)
    tl.store(targets, total.to(targets.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "blocks_per_part"], do_not_specialize_on_alignment=["bias"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    matrix: Pointers,
    bias: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    blocks_per_part: int,
    ENCODING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_BYTES: tl.constexpr,
    INPUTS_FIRST: tl.constexpr,
) -> None:
    """Multiply a tile of rows by a tile of outputs, over one part of the columns. With `x_scales`, `x` is FP8.

    The rows come first in the grid, so that programs which read the same weights run together.
    """
    COLUMNS: tl.constexpr = ENCODING.columns
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    part = tl.program_id(2)
    read_row = tl.minimum(row, rows - 1)
    read_output = tl.minimum(output, outputs - 1).to(tl.int64)
    acc = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    if INPUTS_FIRST:
        acc = acc.T
    first_block = part * blocks_per_part
    for block in range(first_block, tl.minimum(first_block + blocks_per_part, BLOCKS)):
        start = block * BLOCK
        column = start + tl.arange(0, BLOCK)[None, :]
        inputs = load_within(x + read_row[:, None] * COLUMNS + column, column < COLUMNS, COLUMNS % BLOCK == 0)
        if x_scales is not None:
            codes = code_bytes(matrix, read_output, start, ENCODING, BLOCK)
            scales, _ = group_scales(matrix, read_output, start, ENCODING, BLOCK)
            sums = tl.dot(codes.to(tl.float8e4nv, bitcast=True), inputs.to(tl.float8e4nv, bitcast=True).T)
            acc += sums * scales * tl.load(x_scales + read_row * BLOCKS + block)[None, :]
        else:
            weights = dequantize_tile(matrix, read_output, start, ENCODING, BLOCK, inputs.dtype, BY_BYTES)
            if INPUTS_FIRST:
                acc = tl.dot(inputs, weights.T, acc, input_precision="ieee")
            else:
                acc = tl.dot(weights, inputs.T, acc, input_precision="ieee")
    total = acc if INPUTS_FIRST else acc.T
    place = row[:, None] * outputs + output[None, :]
    mask = (row[:, None] < rows) & (output[None, :] < outputs)
    if tl.num_programs(2) == 1:
        _finish(total, bias, read_output[None, :], out + place, mask)
    else:
        tl.store(parts + part * rows * outputs + place, total, mask)


@triton.jit(do_not_specialize=["rows", "count"], do_not_specialize_on_alignment=["bias"])
def _sum_parts(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: int, outputs: int, count: int, BLOCK: tl.constexpr
) -> None:
    """Add up the split-K parts in a fixed order. Atomic adds would give a resumed request other roundings."""
    size = rows * outputs
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(_MAX_PARTS):
        total += tl.load(parts + part * size + index, (index < size) & (part < count), 0.0)
    _finish(total, bias, index % outputs, out + index, index < size)


@triton.jit
def _widen(
    matrix: Pointers,
    dense: tl.tensor,
    outputs: int,
    ENCODING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_BYTES: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = ENCODING.columns
    output = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    start = tl.program_id(1) * BLOCK
    read_output = tl.minimum(output, outputs - 1)
    weights = dequantize_tile(matrix, read_output, start, ENCODING, BLOCK, dense.dtype.element_ty, BY_BYTES)
    column = start + tl.arange(0, BLOCK)[None, :]
    tl.store(dense + output[:, None] * COLUMNS + column, weights, (output[:, None] < outputs) & (column < COLUMNS))


@triton.jit(do_not_specialize=["groups"])
def _round_to_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    groups: int,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scale each group of inputs so that its largest is FP8's largest, and round to the nearest, ties to even."""
    group = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (group < groups) & (column < GROUP)
    values = tl.load(x + group * GROUP + column, mask, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) * (1 / _FP8_MAX)
    tl.store(scales + group, scale, group < groups)
    rounded = narrowed(values * (1 / scale), _E4M3)
    tl.store(codes + group * GROUP + column, rounded.to(tl.uint8, bitcast=True), mask)


def multiply(x: Tensor, weight: Quantized, bias: Tensor | None, hardware: Hardware) -> Tensor:
    """Return `x @ weight.T + bias`, with the weights dequantized in registers."""
    tile_rows = tiles.row_tile(len(x), x.dtype, hardware.capability)
    tile = tiles.tile_of(tile_rows, weight.kind, x.dtype, hardware.capability)
    x = permute_inputs(x, weight.order).contiguous()
    return _in_tiles(x, None, weight, bias, tile, x.dtype, hardware)


def multiply_widened(x: Tensor, weight: Quantized, bias: Tensor | None, hardware: Hardware) -> Tensor:
    """Return the same, with the matrix dequantized in memory."""
    tile = tiles.tile_of(16, weight.kind, x.dtype, hardware.capability)
    dense = x.new_empty(len(weight), weight.columns)
    grid = triton.cdiv(len(weight), tile.outputs), triton.cdiv(weight.columns, tile.columns)
    _widen[grid](pointers_of(weight), dense, len(weight), weight.encoding, tile.outputs, tile.columns, tile.by_bytes)
    return functional.linear(permute_inputs(x, weight.order), dense, bias)


def multiply_in_fp8(
    x: Tensor, weight: Quantized, scaling: Fp8Scaling, bias: Tensor | None, hardware: Hardware
) -> Tensor:
    """Return the same on FP8 tensor cores, with each token's inputs rounded by scales of its own."""
    codes, scales = round_to_fp8(x, scaling.input_group)
    if scaling.channel_scales is None:  # torch can scale in blocks only on an H100
        tile = tiles.fp8_tile_of(tiles.row_tile(len(x), x.dtype, hardware.capability))
        return _in_tiles(codes, scales, weight, bias, tile, x.dtype, hardware)
    return functional.scaled_mm(
        codes.view(torch.float8_e4m3fn),
        weight.codes.view(torch.float8_e4m3fn).T,
        scale_a=scales,
        scale_recipe_a=functional.ScalingType.RowWise,
        scale_b=scaling.channel_scales,
        scale_recipe_b=functional.ScalingType.RowWise,
        bias=bias,
        output_dtype=x.dtype,
    )


def round_to_fp8(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Return the bits of `x` in FP8, and float32 [rows, groups]: the scale of each run of `group` inputs."""
    x = x.contiguous()
    codes = torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty(len(x), x.shape[1] // group, dtype=torch.float32)
    block = triton.next_power_of_2(group)
    block_groups = max(ROUND_BLOCK // block, 1)
    warps = min(max(block // 512, 4), 16)
    grid = (triton.cdiv(scales.numel(), block_groups),)
    _round_to_fp8[grid](x, codes, scales, scales.numel(), group, block_groups, block, num_warps=warps)
    return codes, scales


def _in_tiles(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Quantized,
    bias: Tensor | None,
    tile: tiles.Tile,
    dtype: torch.dtype,
    hardware: Hardware,
) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=dtype)
    most_rows = MAX_ELEMENTS // (tile.rows * max(len(weight), weight.columns)) * tile.rows
    for first in range(0, len(x), most_rows):
        own = slice(first, first + most_rows)
        _multiply_into(out[own], x[own], None if x_scales is None else x_scales[own], weight, bias, tile, hardware)
    return out


def _multiply_into(
    out: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Quantized,
    bias: Tensor | None,
    tile: tiles.Tile,
    hardware: Hardware,
) -> None:
    rows, outputs = out.shape
    row_blocks = triton.cdiv(rows, tile.rows)
    output_blocks = triton.cdiv(outputs, tile.outputs)
    column_blocks = triton.cdiv(weight.columns, tile.columns)
    wanted_parts = tiles.count_parts(tile, row_blocks * output_blocks, hardware.processors)
    blocks_per_part = triton.cdiv(column_blocks, wanted_parts)
    count = triton.cdiv(column_blocks, blocks_per_part)
    parts = x.new_empty(count * out.numel() if count > 1 else 1, dtype=torch.float32)  # a lone part goes to `out`
    _multiply[(row_blocks, output_blocks, count)](
        x,
        x_scales,
        pointers_of(weight),
        bias,
        parts,
        out,
        rows,
        outputs,
        blocks_per_part,
        ENCODING=weight.encoding,
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=tile.outputs,
        BLOCK=tile.columns,
        BY_BYTES=tile.by_bytes,
        INPUTS_FIRST=tile.inputs_first,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if count > 1:
        _sum_parts[(triton.cdiv(out.numel(), SUM_BLOCK),)](parts, bias, out, rows, outputs, count, SUM_BLOCK)
