"""Matrix multiplication. `packed` chooses the kernel for a weight, and lays the weight out once for that kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.device.hardware import Hardware, has_fbgemm
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.matmul import CpuMatmul
from mainstay.engine.kernels.cpu.torch_matmul import FbgemmMatmul, Int4Matmul, OneDnnMatmul, has_onednn
from mainstay.engine.kernels.fp8_scaling import Fp8Scaling, scaling_of
from mainstay.engine.kernels.tiles import least_widened_rows
from mainstay.engine.quantization.weight import Quantized, Weight, only_tensors, permute_inputs

# The names of the Triton kernels for quantized weights, among the fused kernels.
QUANTIZED_MATMUL = "quantized_product"  # dequantizes in registers
WIDENED_MATMUL = "widened_product"  # dequantizes the matrix in memory, for cuBLAS
FP8_MATMUL = "fp8_product"  # rounds the inputs to FP8 too
QUANTIZED_KERNELS = (QUANTIZED_MATMUL, WIDENED_MATMUL, FP8_MATMUL)

_DEQUANTIZED_AT_ONCE = 1 << 24  # weights


class Matmul(Protocol):
    """Multiplies [tokens, inputs] by one weight, and adds its bias."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def tensors(self) -> dict[str, Tensor]:
        """Return the weight and the bias, in the form that the kernel reads."""


Packer = Callable[[list[Weight], Tensor | None, Hardware], Matmul]


@dataclass(frozen=True)
class DenseMatmul:
    """torch's own linear, which is cuBLAS on a GPU."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight, self.bias).to(x.dtype)

    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.weight, self.bias)


@dataclass
class QuantizedMatmul:
    """Runs the best of its Triton `kernels`. With none, torch dequantizes a few rows at a time, which is slow."""

    weight: Quantized
    bias: Tensor | None
    hardware: Hardware
    kernels: tuple[str, ...] = ()

    @cached_property
    def fp8_scaling(self) -> Fp8Scaling | None:
        """How FP8 tensor cores would scale this matrix, if they can. The first call waits for the device."""
        return scaling_of(self.weight, self.hardware)

    def use(self, fused_kernels: tuple[str, ...]) -> None:
        """Take those of the fused kernels that can run this matrix."""
        self.kernels = tuple(
            name for name in QUANTIZED_KERNELS if name in fused_kernels and (name != FP8_MATMUL or self.fp8_scaling)
        )

    def kernel_for(self, rows: int) -> str | None:
        """Return the kernel for this many rows. FP8 takes any number, so no row's rounding depends on its batch."""
        is_many = rows >= least_widened_rows(self.hardware.activations, self.hardware.capability)
        weight_only = (WIDENED_MATMUL, QUANTIZED_MATMUL) if is_many else (QUANTIZED_MATMUL, WIDENED_MATMUL)
        return next((name for name in (FP8_MATMUL, *weight_only) if name in self.kernels), None)

    def __call__(self, x: Tensor) -> Tensor:
        kernel = self.kernel_for(len(x))
        if kernel is None:
            return self._by_torch(x)
        triton = import_module("mainstay.engine.kernels.triton.quantized")
        if kernel == FP8_MATMUL:
            return cast(Tensor, triton.multiply_in_fp8(x, self.weight, self.fp8_scaling, self.bias, self.hardware))
        multiply = triton.multiply_widened if kernel == WIDENED_MATMUL else triton.multiply
        return cast(Tensor, multiply(x, self.weight, self.bias, self.hardware))

    def _by_torch(self, x: Tensor) -> Tensor:
        weight = self.weight
        x = permute_inputs(x, weight.order)
        rows = max(_DEQUANTIZED_AT_ONCE // weight.columns, 1)
        blocks = (weight.dequantize(slice(first, first + rows)) for first in range(0, len(weight), rows))
        out = torch.cat([x @ block.to(x.dtype).T for block in blocks], 1)
        return out if self.bias is None else out.add_(self.bias)

    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.weight, self.bias)


@dataclass(frozen=True)
class ConcatenatedMatmul:
    """Weights of different formats that share an input."""

    parts: list[Matmul]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], 1)

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": tensor
            for index, part in enumerate(self.parts)
            for name, tensor in part.tensors().items()
        }


def packed(weights: list[Weight], bias: Tensor | None, hardware: Hardware) -> Matmul:
    """Return the fastest matmul for these weights on this hardware."""
    if hardware.device.type != "cpu":
        return plain(weights, bias, hardware)
    # oneDNN alone reaches AMX, which is several times as fast as AVX-512 once there are many rows.
    has_amx = hardware.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    is_dense = all(isinstance(weight, Tensor) for weight in weights)
    if hardware.has_native and not (has_amx and is_dense):
        return CpuMatmul(weights, bias, hardware.dtype, pairs=library.has_pairs())
    return _pack_each(weights, bias, hardware, _pack_for_torch_on_a_cpu)


def plain(weights: list[Weight], bias: Tensor | None, hardware: Hardware) -> Matmul:
    """Return a matmul that leaves the weights' layout as it is. On a CPU it is the tests' reference."""
    return _pack_each(weights, bias, hardware, _leave_unpacked)


def quantized_in(matmuls: list[Matmul]) -> list[QuantizedMatmul]:
    """Return those of the matmuls, and of their parts, that the Triton kernels could run."""
    return [part for part in _parts(matmuls) if isinstance(part, QuantizedMatmul)]


def are_opaque(matmuls: list[Matmul]) -> bool:
    """Return whether torch holds any of their weights in an object of its own, which no other process can map."""
    return any(isinstance(part, FbgemmMatmul | OneDnnMatmul) for part in _parts(matmuls))


def _parts(matmuls: list[Matmul]) -> list[Matmul]:
    parts: list[Matmul] = []
    for matmul in matmuls:
        parts += matmul.parts if isinstance(matmul, ConcatenatedMatmul) else [matmul]
    return parts


def tensors_of(weight: Weight, bias: Tensor | None = None) -> dict[str, Tensor]:
    """Return the tensors of a weight, quantized or not, and of its bias."""
    fields = weight.tensors() if isinstance(weight, Quantized) else {"weight": weight}
    return only_tensors(**fields, bias=bias)


def _pack_each(
    weights: list[Weight],
    bias: Tensor | None,
    hardware: Hardware,
    pack: Callable[[Weight, Tensor | None, Hardware], Matmul],
) -> Matmul:
    biases = [None] * len(weights) if bias is None else bias.split([len(weight) for weight in weights])
    parts = [pack(weight, own_bias, hardware) for weight, own_bias in zip(weights, biases, strict=True)]
    return parts[0] if len(parts) == 1 else ConcatenatedMatmul(parts)


def _leave_unpacked(weight: Weight, bias: Tensor | None, hardware: Hardware) -> Matmul:
    if isinstance(weight, Quantized):
        bias = None if bias is None else bias.to(hardware.device, hardware.activations)
        return QuantizedMatmul(weight.to(hardware.device), bias, hardware)
    bias = None if bias is None else bias.to(hardware.device, hardware.dtype)
    return DenseMatmul(weight.to(hardware.device).to(hardware.dtype), bias)  # in one call, the host would convert


def _pack_for_torch_on_a_cpu(weight: Weight, bias: Tensor | None, hardware: Hardware) -> Matmul:
    if isinstance(weight, Quantized):
        if Int4Matmul.takes(weight) and hardware.dtype != torch.float32:
            return Int4Matmul(weight, bias)
    elif hardware.dtype == torch.float16:
        if has_fbgemm():
            return FbgemmMatmul(weight, bias)
    elif has_onednn(hardware.dtype):
        return OneDnnMatmul(weight, bias, hardware.dtype)
    return _leave_unpacked(weight, bias, hardware)
