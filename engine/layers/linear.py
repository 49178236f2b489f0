"""Matrix products, with the weights laid out once for the instructions that will read them."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.device.hardware import Hardware, has_fbgemm
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.linear import NativeLinear
from mainstay.engine.quantization.weight import Kind, Quantized, Weight, arranged

Linear = Callable[[Tensor], Tensor]
Packer = Callable[[list[Weight], Tensor | None, Hardware], Linear]

FUSED_PRODUCT = "quantized_product"  # its name among the fused kernels

_TYPICAL_ROWS = 32
_WIDENED_AT_ONCE = 1 << 24  # weights


@dataclass
class QuantizedLinear:
    """torch widens a few rows at a time, which is slow, unless the Triton kernel has passed its self-check."""

    weight: Quantized
    bias: Tensor | None
    hardware: Hardware
    fused: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self.fused:
            out: Tensor = import_module("mainstay.engine.kernels.triton.quantized").multiply(
                x, weight, self.bias, self.hardware
            )
            return out
        x, step = arranged(x, weight.order), max(_WIDENED_AT_ONCE // weight.columns, 1)
        out = torch.cat([x @ weight.widen(slice(at, at + step)).to(x.dtype).T for at in range(0, len(weight), step)], 1)
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class SideBySide:
    parts: list[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], 1)


def plain(parts: list[Weight], bias: Tensor | None, hardware: Hardware) -> Linear:
    return _each_part(parts, bias, hardware, _plain)


def packed(parts: list[Weight], bias: Tensor | None, hardware: Hardware) -> Linear:
    if hardware.device.type != "cpu":
        return plain(parts, bias, hardware)
    # oneDNN alone reaches the matrix units, which are several times as fast as vectors once there are many rows.
    tiles = hardware.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    if hardware.has_native and not (tiles and all(isinstance(part, Tensor) for part in parts)):
        return NativeLinear(parts, bias, hardware.dtype, library.has_pairs())
    return _each_part(parts, bias, hardware, _for_a_cpu)


def quantized_in(linears: list[Linear]) -> list[QuantizedLinear]:
    parts = [part for linear in linears for part in (linear.parts if isinstance(linear, SideBySide) else [linear])]
    return [part for part in parts if isinstance(part, QuantizedLinear)]


def _each_part(
    parts: list[Weight],
    bias: Tensor | None,
    hardware: Hardware,
    pack: Callable[[Weight, Tensor | None, Hardware], Linear],
) -> Linear:
    biases = [None] * len(parts) if bias is None else bias.split([len(part) for part in parts])
    linears = [pack(part, own, hardware) for part, own in zip(parts, biases, strict=True)]
    return linears[0] if len(linears) == 1 else SideBySide(linears)


def _plain(weight: Weight, bias: Tensor | None, hardware: Hardware) -> Linear:
    if isinstance(weight, Quantized):
        bias = None if bias is None else bias.to(hardware.device, hardware.activations)
        return QuantizedLinear(weight.to(hardware.device), bias, hardware)
    dense = weight.to(hardware.device).to(hardware.dtype)  # in one call, the host would do the converting
    bias = None if bias is None else bias.to(hardware.device, hardware.dtype)
    return lambda x: functional.linear(x.to(dense.dtype), dense, bias).to(x.dtype)


def _for_a_cpu(weight: Weight, bias: Tensor | None, hardware: Hardware) -> Linear:
    if isinstance(weight, Quantized):
        fits = weight.kind is Kind.UINT4 and weight.group >= 32 and len(weight) % 16 == 0
        if fits and hardware.dtype != torch.float32:
            return _int4(weight, bias)
    elif hardware.dtype == torch.float16:
        if has_fbgemm():
            return _fbgemm(weight, bias)
    elif _has_onednn(hardware.dtype):
        return _onednn(weight, bias, hardware.dtype)
    return _plain(weight, bias, hardware)


def _has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Linear:
    blocks = torch.ops.quantized.linear_prepack_fp16(weight.float(), None if bias is None else bias.float())
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, blocks)


def _onednn(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    blocks = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _TYPICAL_ROWS)
    bias = None if bias is None else bias.to(dtype)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x.to(dtype), blocks, bias, "none", [], "").float()


def _int4(weight: Quantized, bias: Tensor | None) -> Linear:
    """torch's operator is vectorised for bfloat16 alone, and counts its codes from -8."""
    blocks = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight.unpacked().int(), 1)
    scales = torch.stack([weight.scales.T, (weight.offsets + 8 * weight.scales).T], -1).bfloat16().contiguous()
    group, order = weight.group, weight.order

    def multiply(x: Tensor) -> Tensor:
        x = arranged(x, order).bfloat16().contiguous()
        out: Tensor = torch.ops.aten._weight_int4pack_mm_for_cpu(x, blocks, group, scales).float()
        return out if bias is None else out.add_(bias)

    return multiply
