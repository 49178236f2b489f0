"""torch's own CPU matmuls on prepacked weights, for where our compiled kernels are missing or AMX is faster."""

import torch
from torch import Tensor

from mainstay.engine.quantization.weight import Kind, Quantized, only_tensors, permute_inputs

_TYPICAL_ROWS = 32


def has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class FbgemmMatmul:
    """float16 weights, converted to float32 as they are read."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None if bias is None else bias.float())
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = self._multiply(x, self._packed)
        return out

    def tensors(self) -> dict[str, Tensor]:
        """Return none: FBGEMM keeps the weight and the bias in an object of its own."""
        return {}


class OneDnnMatmul:
    """float32 or bfloat16 weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _TYPICAL_ROWS)
        self._bias = None if bias is None else bias.to(dtype)
        self._dtype = dtype
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = self._multiply(x.to(self._dtype), self._packed, self._bias, "none", [], "")
        return out.float()

    def tensors(self) -> dict[str, Tensor]:
        return only_tensors(weight=self._packed, bias=self._bias)


class Int4Matmul:
    """4-bit weights. The operator is vectorised only for bfloat16 inputs."""

    @staticmethod
    def takes(weight: Quantized) -> bool:
        return weight.kind is Kind.UINT4 and weight.group >= 32 and len(weight) % 16 == 0

    def __init__(self, weight: Quantized, bias: Tensor | None) -> None:
        self._packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight.unpacked().int(), 1)
        scales, offsets = weight.group_scales()
        middles = (8 - weight.zero) * scales + (0 if offsets is None else offsets)  # it counts its codes from -8
        self._scales = torch.stack([scales.T, middles.T], -1).bfloat16().contiguous()
        self._group = weight.group
        self._order = weight.order
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        x = permute_inputs(x, self._order).bfloat16().contiguous()
        out: Tensor = torch.ops.aten._weight_int4pack_mm_for_cpu(x, self._packed, self._group, self._scales).float()
        return out if self._bias is None else out.add_(self._bias)

    def tensors(self) -> dict[str, Tensor]:
        return only_tensors(weight=self._packed, scales=self._scales, order=self._order, bias=self._bias)
