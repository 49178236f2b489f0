"""Quantizes a plain checkpoint's matrices as they are read, for --quantize."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.loader.safetensors import WHOLE, SafetensorsReader
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.packing import ceil_div, from_int8, from_levels
from mainstay.engine.quantization.weight import Codes, Kind, cat_outputs

_BLOCK = 64  # the inputs that share a scale in bitsandbytes' 4-bit formats
_WEIGHTS_AT_ONCE = 1 << 20  # so that the float32 copies stay in the cache
_FP8_MAX = 448.0
# The levels of QLoRA's NormalFloat (Dettmers et al., 2023), and of bitsandbytes' own 4-bit float.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sorted(sign * level / 12 for sign in (-1, 1) for level in (0, 0.0625, 2, 3, 4, 6, 8, 12)))


def _absmax(weight: Tensor) -> Tensor:
    """Return the largest magnitude along the last dimension. It is never 0, which would make NaN of a row of zeros."""
    absmax = weight.abs().amax(-1, keepdim=True)
    return absmax.masked_fill_(absmax < 1e-30, 1)


def _one_group(weight: Tensor) -> Tensor:
    return torch.zeros(weight.shape[1], dtype=torch.int64)


def _to_int8(weight: Tensor, steps: int) -> Codes:
    absmax = _absmax(weight)
    values = (weight * (steps / absmax)).round_().clamp_(-128, 127).to(torch.int8)
    return from_int8(values, absmax / steps, _one_group(weight))


def _to_fp8(weight: Tensor) -> Codes:
    scales = _absmax(weight) / _FP8_MAX
    values = (weight / scales).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return from_levels(Kind.FP8, values, scales, _one_group(weight))


def _to_nearest_level(weight: Tensor, sorted_levels: tuple[float, ...]) -> Codes:
    inputs = weight.shape[1]
    table = torch.tensor(sorted_levels)
    midpoints = (table[:-1] + table[1:]) / 2
    blocks = functional.pad(weight, (0, -inputs % _BLOCK)).unflatten(1, (-1, _BLOCK))
    scales = _absmax(blocks)
    codes = torch.bucketize(blocks / scales, midpoints, out_int32=True).byte()
    groups = torch.arange(inputs) // _BLOCK
    return from_levels(Kind.TABLE4, codes.flatten(1)[:, :inputs], scales[..., 0], groups, table)


METHODS: dict[str, Callable[[Tensor], Codes]] = {
    "eetq": partial(_to_int8, steps=128),
    "bitsandbytes": partial(_to_int8, steps=127),
    "bitsandbytes-nf4": partial(_to_nearest_level, sorted_levels=_NF4),
    "bitsandbytes-fp4": partial(_to_nearest_level, sorted_levels=_FP4),
    "fp8": _to_fp8,
}


class QuantizingReader(SafetensorsReader):
    """Reads a plain checkpoint, and quantizes its matrices and its experts with one of `METHODS`."""

    def __init__(self, files: list[str], method: str) -> None:
        super().__init__(files)
        self._quantize = METHODS[method]
        self._by_blocks = method.startswith("bitsandbytes-")

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        if not quantize_at_load:
            return super().matrix(module, outputs, inputs, rows, columns)
        return self.quantize(self, f"{module}.weight", outputs, inputs, rows, columns)

    def quantize(
        self, reader: SafetensorsReader, name: str, outputs: int, inputs: int, rows: slice, columns: slice
    ) -> Codes:
        """Return part of a matrix that `reader` has, quantized."""
        # Whole blocks or whole rows are quantized, so that no scale depends on how the ranks divide them.
        start, stop, _ = columns.indices(inputs)
        if self._by_blocks:
            covering = slice(start // _BLOCK * _BLOCK, ceil_div(stop, _BLOCK) * _BLOCK)
        else:
            covering = slice(0, inputs)
        within = slice(start - covering.start, stop - covering.start)
        return self._quantized(name, reader.take(name, outputs, inputs, part=(rows, covering)), within)

    def expert(self, name: str, index: int, experts: int, outputs: int, inputs: int, transposed: bool) -> Codes:
        weight = super().expert(name, index, experts, outputs, inputs, transposed)
        assert isinstance(weight, Tensor)
        return self._quantized(name, weight, WHOLE)

    def _quantized(self, name: str, weight: Tensor, columns: slice) -> Codes:
        rows_at_once = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
        codes = cat_outputs([self._quantize(chunk.float())[WHOLE, columns] for chunk in weight.split(rows_at_once)])
        if not codes.scales.isfinite().all():  # or rounding would hide it
            raise StartError(f"{name} holds values that are not finite")
        return codes
