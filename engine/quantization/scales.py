"""The number formats that a group's scale and offset are kept in."""

from enum import Enum

import torch
from torch import Tensor


class ScaleKind(Enum):
    """How a matrix's `scales` and `offsets` are stored. `csrc/quantized.h` numbers them in this order."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT8 = "int8"
    E4M3 = "e4m3"  # uint8: the bits of a float8_e4m3fn
    E8M0 = "e8m0"  # uint8: 2 ** (byte - 127)
    NIBBLES = "nibbles"  # uint8: the scale in the low four bits and the offset in the high, with no `offsets` apart


def decode(kind: ScaleKind, scales: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return scales and offsets as float32."""
    if kind is ScaleKind.NIBBLES:
        return (scales & 15).float(), (scales >> 4).float()
    return _as_float(kind, scales), None if offsets is None else _as_float(kind, offsets)


def _as_float(kind: ScaleKind, stored: Tensor) -> Tensor:
    if kind is ScaleKind.E4M3:
        return stored.view(torch.float8_e4m3fn).float()
    if kind is ScaleKind.E8M0:
        return (stored.int() << 23).clamp_(min=1 << 22).view(torch.float32)  # the least of them is subnormal
    return stored.float()
