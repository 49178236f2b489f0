"""Reads MXFP4 and NVFP4: two 4-bit floats in a byte, the earlier one low, and a byte of scale for each group."""

from dataclasses import replace

import torch
from torch import Tensor

from mainstay.engine.loader.safetensors import FLOATS, WHOLE
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.bit_fields import unpack_fields
from mainstay.engine.quantization.packing import EXPONENTS, SCALE_DTYPES, MatrixPart, from_levels
from mainstay.engine.quantization.weight import Codes, Kind

_MX_GROUP = 32
_NV_GROUP = 16
_BYTES = (torch.uint8,)


def read(matrix: MatrixPart, _: Quantization) -> Codes:
    """Read ModelOpt's layout or compressed-tensors', in which NVFP4 also has one scale for the whole matrix."""
    name = "weight_packed" if matrix.has("weight_packed") else "weight"
    global_scale = _global_scale(matrix)
    group_size = _MX_GROUP if global_scale is None else _NV_GROUP
    if matrix.inputs % group_size:
        raise matrix.shape_error(name)
    pairs = matrix.take(name, matrix.outputs, matrix.inputs // 2, part=(matrix.rows, WHOLE), dtypes=_BYTES)
    scale_dtypes = SCALE_DTYPES if global_scale is None else (torch.float8_e4m3fn, *FLOATS)
    scale_shape = matrix.outputs, matrix.inputs // group_size
    scales = matrix.take("weight_scale", *scale_shape, part=(matrix.rows, WHOLE), dtypes=scale_dtypes)
    codes = _from_pairs(matrix, pairs, scales, group_size)
    if global_scale is None:
        return codes
    # Each output has a copy, so that matrices with different ones can be fused.
    return replace(codes, super_scales=global_scale.expand(len(scales), 1), super_groups=scales.shape[1])


def read_blocks(matrix: MatrixPart, _: Quantization) -> Codes:
    """Read one expert of gpt-oss."""
    groups, remainder = divmod(matrix.inputs, _MX_GROUP)
    if remainder:
        raise matrix.shape_error("weight_blocks")
    blocks = matrix.take("weight_blocks", matrix.outputs, groups, _MX_GROUP // 2, part=matrix.rows, dtypes=_BYTES)
    scales = matrix.take("weight_scales", matrix.outputs, groups, part=matrix.rows, dtypes=EXPONENTS)
    return _from_pairs(matrix, blocks.flatten(1), scales, _MX_GROUP)


def _from_pairs(matrix: MatrixPart, pairs: Tensor, scales: Tensor, group_size: int) -> Codes:
    first_pair, skipped = divmod(matrix.columns.start, 2)
    count = matrix.columns.stop - 2 * first_pair
    codes = unpack_fields(pairs[:, first_pair : first_pair + (count + 1) // 2], 4, count)[:, skipped:]
    return from_levels(Kind.FP4, codes, scales, matrix.groups_of_size(group_size))


def _global_scale(matrix: MatrixPart) -> Tensor | None:
    """Return what multiplies all of the matrix. compressed-tensors saves its reciprocal."""
    name = next(filter(matrix.has, ("weight_scale_2", "weight_global_scale")), None)
    if name is None:
        return None
    saved = matrix.take(name, *matrix.shape(name), dtypes=FLOATS).float()
    if saved.numel() != 1:
        raise matrix.shape_error(name)
    scale = saved if name == "weight_scale_2" else 1 / saved
    if not scale.isfinite():
        raise StartError(f"{matrix.name_of(name)} is {float(saved)}, which is no scale")
    return scale.view(1, 1)
