"""Packs weights into panels for the kernel in `csrc/linear.h`, which reads them dense or quantized."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.library import DEPTH, PAIRED_DEPTH, Code, Format
from mainstay.engine.kernels.cpu.memory import Arena
from mainstay.engine.quantization.scales import ScaleKind
from mainstay.engine.quantization.weight import Encoding, Kind, Quantized, Weight, only_tensors

Allocator = Callable[[Sequence[int], torch.dtype], Tensor]

arena = Arena()


class PackedWeight(NamedTuple):
    """The weight's fields of the kernel's `Linear` struct, in order. From `group` on they are its `Encoding`."""

    panels: Tensor
    format: Format
    outputs: int
    columns: int
    bias: Tensor | None = None
    order: Tensor | None = None
    group: int = 0
    table: Tensor | None = None
    zero: int = 0
    scale_kind: int = 0
    has_offsets: bool = False
    super_scales: Tensor | None = None
    super_bytes: int = 0
    super_groups: int = 0
    skipped_groups: int = 0
    codebook: Tensor | None = None
    index_bits: int = 0
    rounds_inputs: bool = False

    def tensors(self) -> dict[str, Tensor]:
        return only_tensors(**self._asdict())


class CpuMatmul:
    """The compiled matmul. It sums in a fixed order, so a row's result is the same in any batch."""

    def __init__(self, weights: list[Weight], bias: Tensor | None, dtype: torch.dtype, pairs: bool) -> None:
        """Pack the weights. With `pairs`, bfloat16 ones are multiplied two at a time, by inputs rounded to bfloat16.

        Unless the dtype is float32, integer codes are multiplied by inputs rounded to int8 (`csrc/integer.h`).
        """
        self._outputs = 0
        self._parts: list[tuple[int, PackedWeight]] = []  # each with the index of its first output
        for weight in weights:
            first = self._outputs
            self._outputs += len(weight)
            own_bias = None if bias is None else bias[first : self._outputs]
            self._parts.append((first, pack(weight, own_bias, dtype, pairs, arena.empty)))

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        rows, inputs = x.shape
        out = library.empty(rows, self._outputs)
        for first, part in self._parts:
            own_out = out[:, first:] if first else out
            library.call(Code.LINEAR, x, rows, inputs, own_out, self._outputs, *part)
        return out

    def without_int8_inputs(self) -> Self:
        """Return a matmul on the same panels that multiplies integer codes as floats."""
        exact = copy(self)
        exact._parts = [(first, part._replace(rounds_inputs=False)) for first, part in self._parts]
        return exact

    def row_squares(self, inputs: int) -> Tensor:
        """Return the sum of each output's squared weights."""
        ones = torch.ones(1, inputs)
        out = torch.empty(self._outputs)
        for first, part in self._parts:
            library.call(Code.LINEAR, ones, 1, inputs, out[first:], self._outputs, *part._replace(bias=None), True)
        return out

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": value
            for index, (_, part) in enumerate(self._parts)
            for name, value in part.tensors().items()
        }


def pack(weight: Weight, bias: Tensor | None, dtype: torch.dtype, pairs: bool, allocate: Allocator) -> PackedWeight:
    """Lay out one matrix. Its panels go in memory from `allocate`."""
    if isinstance(weight, Tensor):
        packed = _pack_dense(weight, dtype, pairs, allocate)
    else:
        packed = _pack_quantized(weight, allocate)._replace(rounds_inputs=dtype != torch.float32)
    return packed if bias is None else packed._replace(bias=_by_panel(bias.float()[:, None]).flatten().clone())


def _pack_dense(weight: Tensor, dtype: torch.dtype, pairs: bool, allocate: Allocator) -> PackedWeight:
    outputs, columns = weight.shape
    weight_format = library.format_of(dtype, pairs and columns % 2 == 0)
    depth = DEPTH
    if weight_format is Format.BFLOAT16_PAIRS:
        weight = weight.to(dtype).contiguous().view(torch.int32)
        dtype = torch.int32
        depth = PAIRED_DEPTH // 2
    source = _by_panel(weight)
    panels = allocate([source.numel()], dtype)
    for block, target in zip(source.split(depth, 1), panels.split(depth * source[:, 0].numel()), strict=True):
        target.view_as(block).copy_(block)
    return PackedWeight(panels, weight_format, outputs, columns)


def _pack_quantized(weight: Quantized, allocate: Allocator) -> PackedWeight:
    encoding = weight.encoding
    return PackedWeight(
        panels=_quantized_panels(weight, allocate),
        format=_format_of(weight),
        outputs=len(weight),
        columns=weight.columns,
        order=weight.order,
        group=weight.group,
        table=weight.four_bit_levels(),
        zero=weight.zero,
        scale_kind=list(ScaleKind).index(weight.scale_kind),
        has_offsets=encoding.has_offsets,
        super_scales=_super_scales(weight),
        super_bytes=encoding.super_bytes,
        super_groups=weight.super_groups,
        skipped_groups=weight.skipped_groups,
        codebook=weight.codebook.entries if weight.codebook else None,
        index_bits=encoding.index_bits,
    )


def _format_of(weight: Quantized) -> Format:
    if weight.codebook:
        return Format[f"CODEBOOK{weight.codebook.field_bits}"]
    return Format.TABLE4 if weight.kind is Kind.FP4 else Format[weight.kind.name]


def _quantized_panels(weight: Quantized, allocate: Allocator) -> Tensor:
    """Return the bytes of [block of columns][panel][scales, offsets, high codes, codes][item][output]."""
    encoding = weight.encoding
    groups = DEPTH // weight.group
    low_words = DEPTH * encoding.low_bits // 32
    if encoding.index_bits:
        low_words = low_words * encoding.index_bits // 16
    high_words = None if weight.high_codes is None else _beside_low_bits(weight.high_codes.view(torch.int32), encoding)
    # Each with the items that it has for one block.
    fields = [
        (weight.scales, groups),
        (weight.offsets, groups),
        (high_words, DEPTH * encoding.high_bits // 32),
        (weight.codes.view(torch.int32), low_words),
    ]
    sections = [_by_panel(field).split(items, 1) for field, items in fields if field is not None]
    blocks = list(zip(*sections, strict=True))
    sizes = [sum(section.nbytes for section in block) for block in blocks]
    panels = allocate([sum(sizes)], torch.uint8)
    for block, target in zip(blocks, panels.split(sizes), strict=True):
        as_bytes = [section.flatten(1).contiguous().view(torch.uint8) for section in block]
        torch.cat(as_bytes, 1, out=target.view(len(block[0]), -1))
    return panels


def _beside_low_bits(high_words: Tensor, encoding: Encoding) -> Tensor:
    """Move each code's high bits to the byte of their word that its low bits have in theirs (`CodeLayout`)."""
    unit_bits = 8 // encoding.low_bits * encoding.high_bits  # those of the codes in one byte of low bits
    moved = torch.zeros_like(high_words)
    for unit in range(32 // unit_bits):
        low_word, byte = divmod(unit, 4)
        bits = high_words >> unit * unit_bits & (1 << unit_bits) - 1
        moved |= bits << 8 * byte + low_word * unit_bits
    return moved


def _super_scales(weight: Quantized) -> Tensor | None:
    """Return [super-block][panel][scale, offset][output]."""
    fields = [_by_panel(field) for field in (weight.super_scales, weight.super_offsets) if field is not None]
    return torch.stack(fields, 2).transpose(0, 1).contiguous() if fields else None


def _by_panel(rows: Tensor) -> Tensor:
    """Return [outputs, items] as [panel, item, output], with zeros after the last output."""
    panel = library.build().panel
    if len(rows) % panel:
        rows = pad(rows, (0, 0, 0, -len(rows) % panel))
    return torch.unflatten(rows, 0, (-1, panel)).mT
