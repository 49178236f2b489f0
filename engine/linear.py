"""Matrix products, with the weights laid out once for the instructions that will read them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from engine.hardware import Hardware, has_fbgemm
from engine.quantized import Quantized, Weight

Linear = Callable[[Tensor], Tensor]
Packer = Callable[[list[Weight], Tensor | None, Hardware], Linear]

_TYPICAL_ROWS = 32


def plain(parts: list[Weight], bias: Tensor | None, hardware: Hardware) -> Linear:
    return _side_by_side(parts, bias, hardware, _torch)


def packed(parts: list[Weight], bias: Tensor | None, hardware: Hardware) -> Linear:
    return _side_by_side(parts, bias, hardware, _library)


def _side_by_side(
    parts: list[Weight],
    bias: Tensor | None,
    hardware: Hardware,
    dense: Callable[[Tensor, Tensor | None, Hardware], Linear],
) -> Linear:
    biases = [None] * len(parts) if bias is None else bias.split([len(part) for part in parts])
    linears = [
        dense(part, own, hardware) if isinstance(part, Tensor) else _widened(part, own, hardware)
        for part, own in zip(parts, biases, strict=True)
    ]
    return linears[0] if len(linears) == 1 else lambda x: torch.cat([each(x) for each in linears], -1)


def _widened(weight: Quantized, bias: Tensor | None, hardware: Hardware) -> Linear:
    weight = weight.to(hardware.device)
    bias = None if bias is None else bias.to(hardware.device, hardware.activations)
    return lambda x: functional.linear(weight.arrange(x), weight.widen().to(x.dtype), bias)


def _torch(weight: Tensor, bias: Tensor | None, hardware: Hardware) -> Linear:
    weight = weight.to(hardware.device).to(hardware.dtype)  # in one call, the host would do the converting
    bias = None if bias is None else bias.to(hardware.device, hardware.dtype)
    return lambda x: functional.linear(x.to(weight.dtype), weight, bias).to(x.dtype)


def _library(weight: Tensor, bias: Tensor | None, hardware: Hardware) -> Linear:
    if hardware.device.type != "cpu":
        return _torch(weight, bias, hardware)
    if hardware.dtype == torch.float16:
        return _fbgemm(weight, bias) if has_fbgemm() else _torch(weight, bias, hardware)
    if _has_onednn(hardware.dtype):
        return _onednn(weight, bias, hardware.dtype)
    return _torch(weight, bias, hardware)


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
