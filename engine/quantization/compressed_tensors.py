"""compressed-tensors, and the FP8 formats, which differ from its 8-bit layout only in a name."""

import torch
from torch import Tensor

from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.packing import (
    SCALES,
    MatrixPart,
    count_words,
    covering,
    integers,
    levels,
    signed,
    unpack,
)
from mainstay.engine.quantization.weight import Codes


def read_packed(cut: MatrixPart, quantization: Quantization) -> Codes:
    _, width = cut.sizes("weight_packed")
    if not (bits := next((bits for bits in (4, 8) if count_words(cut.inputs, bits) == width), 0)):
        raise cut.misshapen("weight_packed")
    if cut.has("weight_shape"):
        saved = cut.take("weight_shape", 2, dtypes=(torch.int64, torch.int32)).tolist()
        if saved != [cut.outputs, cut.inputs]:
            raise StartError(f"{cut.module} has shape {saved}, but config.json calls for {[cut.outputs, cut.inputs]}")
    needed, within = covering(cut.columns, bits)
    codes = unpack(cut.words("weight_packed", cut.outputs, width, part=(cut.rows, needed)), bits)[:, within]
    scales, places, groups = _scales(cut, "weight_scale", quantization)
    zeros: Tensor | int = 1 << bits - 1
    if cut.has("weight_zero_point"):
        if cut.shape("weight_zero_point") == cut.shape("weight_scale"):  # older exports, and tiles, do not pack them
            zeros = _zeros(cut, scales)[places] + zeros
        else:
            words = cut.words("weight_zero_point", count_words(cut.outputs, bits), scales.shape[1])
            zeros = unpack(words.T, bits).T[cut.rows]
    return integers(bits, codes, scales[places], zeros, groups)


def read_bytes(cut: MatrixPart, quantization: Quantization) -> Codes:
    part, kinds = (cut.rows, cut.columns), (torch.float8_e4m3fn, torch.int8)
    values = cut.take("weight", cut.outputs, cut.inputs, part=part, dtypes=kinds)
    name = "weight_scale" if cut.has("weight_scale") else "weight_scale_inv"  # which multiplies all the same
    scales, places, groups = _scales(cut, name, quantization)
    zeros = _zeros(cut, scales)[places] if cut.has("weight_zero_point") else 0
    if values.dtype == torch.int8:
        return signed(values, scales[places], zeros, groups)
    codes = levels(values, scales[places], groups)
    codes.offsets.sub_(codes.scales * zeros)
    return codes


def _scales(cut: MatrixPart, name: str, quantization: Quantization) -> tuple[Tensor, Tensor, Tensor]:
    """The grid of scales, each output's row in it, and each input's column."""
    shape = cut.shape(name)
    scales = cut.take(name, *shape).float()
    scales = scales.view(-1, 1) if len(shape) < 2 else scales
    outputs = torch.arange(cut.rows.start, cut.rows.stop)
    if block := quantization.block:
        height, width = block
        if scales.shape == (-(-cut.outputs // height), -(-cut.inputs // width)):
            return scales, outputs // height, cut.runs(width)
    if scales.shape == (1, 1):
        return scales, outputs * 0, cut.runs(cut.inputs)
    if len(scales) != cut.outputs or scales.dim() != 2 or not scales.numel():
        raise cut.misshapen(name)
    return scales, outputs, cut.groups(name, scales.shape[1], "weight_g_idx")


def _zeros(cut: MatrixPart, scales: Tensor) -> Tensor:
    kinds = (torch.int8, torch.float8_e4m3fn, *SCALES)
    zeros = cut.take("weight_zero_point", *cut.shape("weight_zero_point"), dtypes=kinds)
    if zeros.numel() != scales.numel():
        raise cut.misshapen("weight_zero_point")
    return zeros.float().view_as(scales)
