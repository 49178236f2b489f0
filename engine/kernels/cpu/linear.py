"""Lays weights out in panels for `csrc/linear.h`, which reads them as they are stored: 32, 16, 8 or 4 bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.library import DEPTH, PAIRED_DEPTH, Code, Format
from mainstay.engine.kernels.cpu.memory import Arena
from mainstay.engine.quantization.weight import Weight

_arena = Arena()


class NativeLinear:
    def __init__(self, parts: list[Weight], bias: Tensor | None, dtype: torch.dtype, pairs: bool) -> None:
        """With `pairs`, bfloat16 weights are multiplied two at a time, by inputs that are rounded to bfloat16 too."""
        panel, self._outputs, self._parts = library.build().panel, 0, []
        for part in parts:
            own = None if bias is None else pad(bias[self._outputs :][: len(part)].float(), (0, panel))
            self._parts.append((self._outputs, (*_laid_out(part, dtype, pairs, panel), own)))
            self._outputs += len(part)

    def __call__(self, x: Tensor) -> Tensor:
        x, (rows, inputs) = x.contiguous(), x.shape
        out = library.empty(rows, self._outputs)
        for first, fields in self._parts:
            library.call(Code.LINEAR, x, rows, inputs, out[:, first:] if first else out, self._outputs, *fields)
        return out


def _laid_out(weight: Weight, dtype: torch.dtype, pairs: bool, panel: int) -> tuple[Tensor | int | None, ...]:
    if isinstance(weight, Tensor):
        outputs, columns = weight.shape
        form, depth = library.format_of(dtype, pairs and columns % 2 == 0), DEPTH
        if form is Format.BFLOAT16_PAIRS:
            weight, dtype, depth = weight.to(dtype).contiguous().view(torch.int32), torch.int32, PAIRED_DEPTH // 2
        return _panels(weight, dtype, depth, panel), form, outputs, columns, 0, None, None
    fields = (weight.scales, weight.offsets, weight.codes)
    groups = torch.cat([each.view(torch.int32).view(*weight.scales.shape, -1) for each in fields], -1)
    stored = _panels(groups.flatten(1), torch.int32, DEPTH // weight.group * groups.shape[2], panel)
    table = torch.arange(16.0) if weight.table is None else weight.table.contiguous()
    return stored, Format[weight.kind.name], len(weight), weight.columns, weight.group, table, weight.order


def _panels(rows: Tensor, dtype: torch.dtype, depth: int, panel: int) -> Tensor:
    """[block][panel][place in the block][output]."""
    rows = pad(rows, (0, 0, 0, -len(rows) % panel)) if len(rows) % panel else rows
    stored = _arena.empty([rows.numel()], dtype)
    for block, place in zip(rows.split(depth, 1), stored.split(depth * len(rows)), strict=True):
        place.view(-1, block.shape[1], panel).copy_(block.unflatten(0, (-1, panel)).mT)
    return stored
