"""Quantizes a plain checkpoint's layers as they are read. The embedding and the head stay as they are, as in TGI."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.loader.safetensors import WHOLE, SafetensorsReader
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.packing import levels, signed
from mainstay.engine.quantization.weight import Codes

_BLOCK = 64
_WEIGHTS_AT_ONCE = 1 << 20  # so that the float32 copies stay in the cache
_FP8_MOST = 448.0
# The levels of QLoRA's NormalFloat (Dettmers et al., 2023), and of bitsandbytes' own 4-bit float.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sorted(sign * level / 12 for sign in (-1, 1) for level in (0, 0.0625, 2, 3, 4, 6, 8, 12)))


def _largest(weight: Tensor) -> Tensor:
    """Along the last dimension. Never 0, which would make NaN of a row of zeros."""
    largest = weight.abs().amax(-1, keepdim=True)
    return largest.masked_fill_(largest < 1e-30, 1)


def _one_group(weight: Tensor) -> Tensor:
    return torch.zeros(weight.shape[1], dtype=torch.int64)


def _int8(weight: Tensor, steps: int) -> Codes:
    largest = _largest(weight)
    values = (weight * (steps / largest)).round_().clamp_(-128, 127).to(torch.int8)
    return signed(values, largest / steps, 0, _one_group(weight))


def _fp8(weight: Tensor) -> Codes:
    scales = _largest(weight) / _FP8_MOST
    return levels((weight / scales).clamp_(-_FP8_MOST, _FP8_MOST).to(torch.float8_e4m3fn), scales, _one_group(weight))


def _nearest(weight: Tensor, ascending: tuple[float, ...]) -> Codes:
    table, inputs = torch.tensor(ascending), weight.shape[1]
    blocks = functional.pad(weight, (0, -inputs % _BLOCK)).unflatten(1, (-1, _BLOCK))
    scales = _largest(blocks)
    codes = torch.bucketize(blocks / scales, (table[:-1] + table[1:]) / 2, out_int32=True).byte()
    return levels(codes.flatten(1)[:, :inputs], scales[..., 0], torch.arange(inputs) // _BLOCK, table)


METHODS: dict[str, Callable[[Tensor], Codes]] = {
    "eetq": partial(_int8, steps=128),
    "bitsandbytes": partial(_int8, steps=127),
    "bitsandbytes-nf4": partial(_nearest, ascending=_NF4),
    "bitsandbytes-fp4": partial(_nearest, ascending=_FP4),
    "fp8": _fp8,
}


class QuantizingReader(SafetensorsReader):
    def __init__(self, files: list[str], method: str) -> None:
        super().__init__(files)
        self._quantize = METHODS[method]
        self._by_blocks = method.startswith("bitsandbytes-")

    def matrix(
        self, module: str, outputs: int, inputs: int, rows: slice = WHOLE, columns: slice = WHOLE
    ) -> Tensor | Codes:
        if ".layers." not in module:
            return super().matrix(module, outputs, inputs, rows, columns)
        # Whole blocks or whole rows, so that no scale depends on how the ranks divide them.
        start, stop, _ = columns.indices(inputs)
        read = slice(start - start % _BLOCK, stop + -stop % _BLOCK) if self._by_blocks else slice(0, inputs)
        weight = self.take(f"{module}.weight", outputs, inputs, part=(rows, read))
        own = WHOLE, slice(start - read.start, stop - read.start)
        pieces = [
            self._quantize(each.float())[own] for each in weight.split(max(_WEIGHTS_AT_ONCE // weight.shape[1], 1))
        ]
        stacked = (torch.cat([getattr(each, name) for each in pieces]) for name in ("codes", "scales", "offsets"))
        codes = replace(pieces[0], codes=next(stacked), scales=next(stacked), offsets=next(stacked))
        if not codes.scales.isfinite().all():  # or rounding would hide it
            raise StartError(f"{module}.weight holds values that are not finite")
        return codes
