"""The number formats that a group's scale and offset are kept in."""

from enum import Enum

import torch
from torch import Tensor


class ScaleKind(Enum):
    """How a matrix's `scales` and `offsets` are stored. `csrc/quantized.h` numbers them in this order."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"
    E4M3 = "e4m3"  # uint8: the bits of a float8_e4m3fn
    E8M0 = "e8m0"  # uint8: 2 ** (byte - 127)
    NIBBLES = "nibbles"  # uint8: the scale in the low four bits and the offset in the high, with no `offsets` apart


_FLOAT_KINDS = {torch.float32: ScaleKind.FLOAT32, torch.float16: ScaleKind.FLOAT16, torch.bfloat16: ScaleKind.BFLOAT16}


def as_stored(saved: Tensor) -> tuple[ScaleKind, Tensor]:
    """Return the kind of a checkpoint's scales, and the same bits as that kind is stored. Bytes are exponents."""
    if saved.dtype in _FLOAT_KINDS:
        return _FLOAT_KINDS[saved.dtype], saved
    return ScaleKind.E4M3 if saved.dtype == torch.float8_e4m3fn else ScaleKind.E8M0, saved.view(torch.uint8)


def decode(kind: ScaleKind, scales: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return scales and offsets as float32."""
    if kind is ScaleKind.NIBBLES:
        return (scales & 15).float(), (scales >> 4).float()
    return as_float(kind, scales), None if offsets is None else as_float(kind, offsets)


def as_float(kind: ScaleKind, stored: Tensor) -> Tensor:
    if kind is ScaleKind.E4M3:
        return stored.view(torch.float8_e4m3fn).float()
    if kind is ScaleKind.E8M0:
        return (stored.int() << 23).clamp_(min=1 << 22).view(torch.float32)  # the least of them is subnormal
    return stored.float()
