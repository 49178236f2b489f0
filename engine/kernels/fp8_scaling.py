"""Decides which FP8 matrices a card's FP8 tensor cores can multiply, and how their products are scaled."""

from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.tiles import FP8_BLOCK
from mainstay.engine.quantization.scales import as_float
from mainstay.engine.quantization.weight import Kind, Quantized

FP8_MAX = 448.0
_LEAST_CAPABILITY = 89
_ALIGNMENT = 16  # of the outputs, for torch's `scaled_mm`. The columns always have it


class Fp8Scaling(NamedTuple):
    """How the product of FP8 inputs and FP8 weights is scaled."""

    input_group: int  # how many of a token's inputs share a scale
    channel_scales: Tensor | None  # float32 [1, outputs], if each output has one scale. None: it has one for each block


def scaling_of(weight: Quantized, hardware: Hardware) -> Fp8Scaling | None:
    """Return the scaling of a matrix, or None if FP8 tensor cores cannot multiply it. This waits for the device."""
    if hardware.capability < _LEAST_CAPABILITY or hardware.activations == torch.float32:
        return None
    encoding = weight.encoding
    if weight.kind is not Kind.FP8 or encoding.has_offsets or encoding.super_bytes or weight.order is not None:
        return None
    first_scales = weight.scales[:, :1]
    if len(weight) % _ALIGNMENT == 0 and (weight.scales == first_scales).all():
        channel_scales = as_float(weight.scale_kind, first_scales.flatten().contiguous())
        return Fp8Scaling(weight.columns, channel_scales[None])
    return Fp8Scaling(FP8_BLOCK, None) if weight.group % FP8_BLOCK == 0 else None
