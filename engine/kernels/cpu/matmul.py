"""Packs weights into panels for the kernel in `csrc/linear.h`, which reads them in 32, 16, 8 or 4 bits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.library import DEPTH, PAIRED_DEPTH, Code, Format
from mainstay.engine.kernels.cpu.memory import Arena
from mainstay.engine.quantization.weight import Quantized, Weight, only_tensors

_arena = Arena()


class _PackedWeight(NamedTuple):
    """The last fields of the kernel's `Linear` struct, in their order."""

    panels: Tensor
    format: Format
    outputs: int
    columns: int
    group: int = 0
    table: Tensor | None = None
    order: Tensor | None = None
    bias: Tensor | None = None


class CpuMatmul:
    """The compiled matmul. It sums in a fixed order, so a row's result is the same in any batch."""

    def __init__(self, weights: list[Weight], bias: Tensor | None, dtype: torch.dtype, pairs: bool) -> None:
        """Pack the weights. With `pairs`, bfloat16 ones are multiplied two at a time, by inputs rounded to bfloat16."""
        panel = library.build().panel
        self._outputs = 0
        self._parts: list[tuple[int, _PackedWeight]] = []  # each with the index of its first output
        for weight in weights:
            first = self._outputs
            self._outputs += len(weight)
            if isinstance(weight, Tensor):
                part = _pack_dense(weight, dtype, pairs, panel)
            else:
                part = _pack_quantized(weight, panel)
            if bias is not None:
                part = part._replace(bias=pad(bias[first : self._outputs].float(), (0, panel)))
            self._parts.append((first, part))

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        rows, inputs = x.shape
        out = library.empty(rows, self._outputs)
        for first, part in self._parts:
            own_out = out[:, first:] if first else out
            library.call(Code.LINEAR, x, rows, inputs, own_out, self._outputs, *part)
        return out

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": value
            for index, (_, part) in enumerate(self._parts)
            for name, value in only_tensors(**part._asdict()).items()
        }


def _pack_dense(weight: Tensor, dtype: torch.dtype, pairs: bool, panel: int) -> _PackedWeight:
    outputs, columns = weight.shape
    weight_format = library.format_of(dtype, pairs and columns % 2 == 0)
    if weight_format is Format.BFLOAT16_PAIRS:
        in_pairs = weight.to(dtype).contiguous().view(torch.int32)
        panels = _panels(in_pairs, torch.int32, PAIRED_DEPTH // 2, panel)
    else:
        panels = _panels(weight, dtype, DEPTH, panel)
    return _PackedWeight(panels, weight_format, outputs, columns)


def _pack_quantized(weight: Quantized, panel: int) -> _PackedWeight:
    # Each group's scale, offset and codes lie together, as 32-bit words.
    fields = (weight.scales, weight.offsets, weight.codes)
    groups = torch.cat([field.view(torch.int32).view(*weight.scales.shape, -1) for field in fields], -1)
    words_in_a_block = DEPTH // weight.group * groups.shape[2]
    return _PackedWeight(
        panels=_panels(groups.flatten(1), torch.int32, words_in_a_block, panel),
        format=Format[weight.kind.name],
        outputs=len(weight),
        columns=weight.columns,
        group=weight.group,
        table=torch.arange(16.0) if weight.table is None else weight.table.contiguous(),
        order=weight.order,
    )


def _panels(rows: Tensor, dtype: torch.dtype, depth: int, panel: int) -> Tensor:
    """Return a matrix laid out as [block of `depth` columns][panel of outputs][column][output]."""
    if len(rows) % panel:
        rows = pad(rows, (0, 0, 0, -len(rows) % panel))
    packed = _arena.empty([rows.numel()], dtype)
    for block, target in zip(rows.split(depth, 1), packed.split(depth * len(rows)), strict=True):
        target.view(-1, block.shape[1], panel).copy_(block.unflatten(0, (-1, panel)).mT)
    return packed
