"""Reads compressed-tensors, and the FP8 formats, which differ from its 8-bit layout only in a name."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.loader.safetensors import FLOATS
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.packing import (
    SCALE_DTYPES,
    MatrixPart,
    ceil_div,
    count_words,
    covering_words,
    from_int8,
    from_levels,
    from_unsigned,
    infer_bits,
    unpack,
)
from mainstay.engine.quantization.scales import as_float, as_stored
from mainstay.engine.quantization.weight import Codes, Kind


class _ScaleGrid(NamedTuple):
    """A module's scales, which are saved per tensor, per output, per group or per block."""

    scales: Tensor  # as saved, but in two dimensions
    rows: Tensor  # each wanted output's row of `scales`
    groups: Tensor  # each wanted input's column of `scales`

    def as_floats(self) -> Tensor:
        """Return the wanted outputs' scales, as float32."""
        return as_float(*as_stored(self.scales))[self.rows]


def saved_shape(matrix: MatrixPart) -> list[int]:
    shape: list[int] = matrix.take("weight_shape", 2, dtypes=(torch.int64, torch.int32)).tolist()
    return shape


def read_packed(matrix: MatrixPart, quantization: Quantization) -> Codes:
    """Read 4-bit or 8-bit integers that are packed into int32 words."""
    _, word_count = matrix.shape_2d("weight_packed")
    bits = infer_bits(matrix.inputs, word_count, candidates=(4, 8))
    if bits is None:
        raise matrix.shape_error("weight_packed")
    if matrix.has("weight_shape"):
        matrix.require_shape(saved_shape(matrix))

    needed, within = covering_words(matrix.columns, bits)
    words = matrix.take_words("weight_packed", matrix.outputs, word_count, part=(matrix.rows, needed))
    codes = unpack(words, bits)[:, within]
    grid = _scale_grid(matrix, "weight_scale", quantization)
    return from_unsigned(bits, codes, grid.as_floats(), _unsigned_zeros(matrix, grid, bits), grid.groups)


def read_bytes(matrix: MatrixPart, quantization: Quantization) -> Codes:
    """Read int8 or FP8 values, one to a byte."""
    part = (matrix.rows, matrix.columns)
    values = matrix.take("weight", matrix.outputs, matrix.inputs, part=part, dtypes=(torch.float8_e4m3fn, torch.int8))
    name = "weight_scale" if matrix.has("weight_scale") else "weight_scale_inv"  # which multiplies all the same
    grid = _scale_grid(matrix, name, quantization)
    zeros = _signed_zeros(matrix, grid) if matrix.has("weight_zero_point") else None
    if values.dtype == torch.int8:
        return from_int8(values, grid.as_floats(), grid.groups, 0 if zeros is None else zeros)
    if zeros is None:
        return from_levels(Kind.FP8, values, grid.scales[grid.rows], grid.groups)
    scales = grid.as_floats()
    return replace(from_levels(Kind.FP8, values, scales, grid.groups), offsets=-scales * zeros)


def _scale_grid(matrix: MatrixPart, name: str, quantization: Quantization) -> _ScaleGrid:
    scales = matrix.take(name, *matrix.shape(name), dtypes=SCALE_DTYPES)
    if scales.dtype == torch.float8_e8m0fnu:  # which torch cannot index
        scales = scales.view(torch.uint8)
    if scales.dim() < 2:
        scales = scales.view(-1, 1)
    if scales.dim() == 4:  # ModelOpt's blocks
        scales = scales.squeeze((1, 3))
    outputs = torch.arange(matrix.rows.start, matrix.rows.stop)
    if quantization.block:
        height, width = quantization.block[::-1] if matrix.is_transposed else quantization.block
        if scales.shape == (ceil_div(matrix.outputs, height), ceil_div(matrix.inputs, width)):
            return _ScaleGrid(scales, outputs // height, matrix.groups_of_size(width))
    if scales.shape == (1, 1):
        return _ScaleGrid(scales, torch.zeros_like(outputs), matrix.groups_of_size(matrix.inputs))
    if len(scales) != matrix.outputs or scales.dim() != 2 or not scales.numel():
        raise matrix.shape_error(name)
    return _ScaleGrid(scales, outputs, matrix.groups(name, scales.shape[1], "weight_g_idx"))


def _unsigned_zeros(matrix: MatrixPart, grid: _ScaleGrid, bits: int) -> Tensor | int:
    """Return the zero points of a packed matrix, whose codes are shifted up by half their range."""
    middle = 1 << (bits - 1)
    if not matrix.has("weight_zero_point"):
        return middle
    if matrix.shape("weight_zero_point") == matrix.shape("weight_scale"):  # older exports, and blocks, do not pack them
        return _signed_zeros(matrix, grid) + middle
    words = matrix.take_words("weight_zero_point", count_words(matrix.outputs, bits), grid.scales.shape[1])
    return unpack(words.T, bits).T[matrix.rows]


def _signed_zeros(matrix: MatrixPart, grid: _ScaleGrid) -> Tensor:
    """Return the wanted outputs' zero points, where they are saved unpacked, one for each scale."""
    dtypes = (torch.int8, torch.float8_e4m3fn, *FLOATS)
    zeros = matrix.take("weight_zero_point", *matrix.shape("weight_zero_point"), dtypes=dtypes)
    if zeros.numel() != grid.scales.numel():
        raise matrix.shape_error("weight_zero_point")
    return zeros.float().view_as(grid.scales)[grid.rows]
