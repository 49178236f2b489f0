"""Reads bitsandbytes: 4 bits in blocks that run through the flattened matrix, or 8 bits with one scale per output."""

from math import gcd, prod
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from mainstay.engine.loader.safetensors import FLOATS
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.packing import MatrixPart, ceil_div, from_int8, from_levels
from mainstay.engine.quantization.weight import Codes, Kind

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_BYTES = (torch.uint8,)


class QuantState(msgspec.Struct):
    """What bitsandbytes notes about a 4-bit matrix."""

    shape: list[int]
    blocksize: Annotated[int, msgspec.Meta(gt=0)] = 64
    nested_blocksize: Annotated[int, msgspec.Meta(gt=0)] = 256
    nested_offset: float = 0.0


def read_4_bits(matrix: MatrixPart, _: Quantization) -> Codes:
    state = quant_state(matrix)
    matrix.require_shape(state.shape)
    codes = _unpack_nibbles(matrix)
    table = matrix.take("weight.quant_map", 16).float()
    group_size = gcd(matrix.inputs, state.blocksize)  # less than a block where blocks straddle rows
    group_starts = torch.arange(matrix.rows.start * matrix.inputs, matrix.rows.stop * matrix.inputs, group_size)
    scales = _block_scales(matrix, state)[group_starts.view(len(codes), -1) // state.blocksize]
    return from_levels(Kind.TABLE4, codes, scales.float(), matrix.groups_of_size(group_size), table)


def quant_state(matrix: MatrixPart) -> QuantState:
    name = next(filter(matrix.has, _STATES), _STATES[0])
    saved = matrix.take(name, *matrix.shape(name), dtypes=_BYTES)
    try:
        return msgspec.json.decode(saved.numpy().tobytes(), type=QuantState)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartError(f"{matrix.name_of(name)} cannot be read: {error}") from error


def _unpack_nibbles(matrix: MatrixPart) -> Tensor:
    """Return a byte for each code. The matrix is saved as one column, with the earlier of two nibbles the high one."""
    shape = matrix.shape("weight")
    # Trainers store the same bytes under a floating type, so the first element is read for its dtype.
    dtype = matrix.take("weight", *shape, part=slice(0, 1), dtypes=(torch.uint8, *FLOATS)).dtype
    row_length, remainder = divmod(matrix.inputs, 2 * dtype.itemsize)
    if remainder or shape != [matrix.outputs * row_length, 1]:
        raise matrix.shape_error("weight")
    part = slice(matrix.rows.start * row_length, matrix.rows.stop * row_length)
    pairs = matrix.take("weight", *shape, part=part, dtypes=(dtype,)).view(torch.uint8).view(-1, 1)
    return torch.cat([pairs >> 4, pairs & 15], 1).view(-1, matrix.inputs)[:, matrix.columns]


def _block_scales(matrix: MatrixPart, state: QuantState) -> Tensor:
    """Return each block's scale. With double quantization, the scales are themselves quantized in blocks."""
    blocks = ceil_div(prod(state.shape), state.blocksize)
    if not matrix.has("weight.nested_absmax"):
        return matrix.take("weight.absmax", blocks)
    table = matrix.take("weight.nested_quant_map", 256)
    levels = table[matrix.take("weight.absmax", blocks, dtypes=_BYTES).int()]
    nested_scales = matrix.take("weight.nested_absmax", ceil_div(blocks, state.nested_blocksize))
    return levels * nested_scales.repeat_interleave(state.nested_blocksize)[:blocks] + state.nested_offset


def read_8_bits(matrix: MatrixPart, _: Quantization) -> Codes:
    if (
        matrix.has("weight_format")
        and matrix.take("weight_format", *matrix.shape("weight_format"), dtypes=_BYTES).any()
    ):
        raise StartError(f"{matrix.name} is in one GPU's tiled layout; bitsandbytes 0.41 and later save it by rows")
    part = (matrix.rows, matrix.columns)
    values = matrix.take("weight", matrix.outputs, matrix.inputs, part=part, dtypes=(torch.int8,))
    scales = matrix.take("SCB", matrix.outputs, part=matrix.rows).float()[:, None] / 127
    return from_int8(values, scales, matrix.groups_of_size(matrix.inputs))
