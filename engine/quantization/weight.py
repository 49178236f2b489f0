"""The one form that every quantized format is read into: `weight = (level(code) - zero) * scale + offset`.

A reader makes `Codes`, which are easy to slice and last only while a layer loads. `Quantized` is what stays in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mainstay.engine.checkpoint.footprint import MAX_GROUP, MIN_GROUP, PADDED_GROUP
from mainstay.engine.quantization import scales as scale_formats
from mainstay.engine.quantization.bit_fields import pack_fields, unpack_fields
from mainstay.engine.quantization.codebook import Codebook
from mainstay.engine.quantization.scales import ScaleKind

# A wide matrix that is padded gets a multiple of this many columns, since a GPU compiles its kernels for each width.
_WIDTH_MULTIPLE = 512
# The tensors that have a row for each output.
_PER_OUTPUT = ("codes", "high_codes", "scales", "offsets", "super_scales", "super_offsets")


class Kind(Enum):
    """How a code gives its level."""

    UINT2 = "uint2"  # the level is the code
    UINT3 = "uint3"
    UINT4 = "uint4"
    UINT5 = "uint5"
    UINT6 = "uint6"
    UINT8 = "uint8"
    TABLE4 = "table4"  # one of 16 levels
    FP4 = "fp4"  # the bits of a float4_e2m1fn
    FP8 = "fp8"  # the bits of a float8_e4m3fn

    @property
    def bits(self) -> int:
        return int(self.value[-1])

    @property
    def low_bits(self) -> int:
        """The most of a code's bits that divide a byte. The rest are packed apart, so that no code straddles words."""
        return 1 << (self.bits.bit_length() - 1)


def _levels(codes: Tensor, kind: Kind, table: Tensor | None) -> Tensor:
    if table is not None:
        return table[codes.int()]
    if kind is Kind.FP4:  # as FP8's, but for the exponent's bias
        return ((codes & 7) << 2 | (codes & 8) << 4).view(torch.float8_e4m3fn).float().mul_(64)
    return (codes.view(torch.float8_e4m3fn) if kind is Kind.FP8 else codes).float()


@dataclass(frozen=True)
class _Scaled:
    """What a matrix has whether it is packed or not.

    Scales may have two levels, as in GGUF's K types and NVFP4. Then a run of groups is a super-block, whose own scale
    multiplies their scales, and whose own offset multiplies their offsets.
    """

    kind: Kind
    codes: Tensor
    scales: Tensor  # [outputs, groups]
    offsets: Tensor | None  # likewise
    _: KW_ONLY
    zero: int = 0  # for the UINT kinds
    scale_kind: ScaleKind = ScaleKind.FLOAT32
    super_scales: Tensor | None = None  # float16 or float32 [outputs, super-blocks]
    super_offsets: Tensor | None = None  # likewise, if there are super-blocks and offsets
    super_groups: int = 1  # the groups in a super-block
    skipped_groups: int = 0  # those of the first super-block that lie before this rank's cut
    codebook: Codebook | None = None  # for TABLE4, where only some runs of codes occur

    def group_scales(self) -> tuple[Tensor, Tensor | None]:
        """Return each group's whole scale and offset, as float32."""
        scales, offsets = scale_formats.decode(self.scale_kind, self.scales, self.offsets)
        if self.super_scales is None:
            return scales, offsets
        groups = torch.arange(scales.shape[1], device=scales.device)
        super_blocks = (groups + self.skipped_groups) // self.super_groups
        if offsets is not None and self.super_offsets is not None:
            offsets = offsets * self.super_offsets[:, super_blocks]
        return scales * self.super_scales[:, super_blocks], offsets

    def _per_output(self, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """Return each tensor that has a row for each output, changed."""
        tensors = only_tensors(**vars(self))
        return {name: change(tensors[name]) for name in _PER_OUTPUT if name in tensors}


class Encoding(NamedTuple):
    """All that a kernel must know to read a row of a `Quantized`. A GPU compiles its kernels for each."""

    kind: str
    columns: int
    group: int
    bits: int  # of a code
    low_bits: int  # the room that a code's low bits have in `codes`, or in an entry of the codebook
    high_bits: int  # how many of its top bits are in `high_codes`
    index_bits: int  # of an index into the codebook, or 0 with none
    zero: int
    scale_kind: str
    has_offsets: bool
    super_bytes: int  # of a super-block's scale, or 0 with none
    super_groups: int
    skipped_groups: int


@dataclass(frozen=True)
class Quantized(_Scaled):
    """A packed matrix, as the kernels read it. Its columns are in groups of equal size, which share a scale.

    `codes` has the codes' low bits as `bit_fields` packs them, or with a codebook the index of each 16 of those bits.
    """

    columns: int
    table: Tensor | None  # float32 [16], for TABLE4
    order: Tensor | None  # int32 [columns]: each column's input, or -1 for padding. None: column i is input i
    high_codes: Tensor | None  # the codes' other bits, packed likewise

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def group(self) -> int:
        """The number of columns that share a scale."""
        return self.columns // self.scales.shape[1]

    @cached_property
    def encoding(self) -> Encoding:
        kind = self.kind
        codebook = self.codebook
        return Encoding(
            kind=kind.value,
            columns=self.columns,
            group=self.group,
            bits=kind.bits,
            low_bits=codebook.field_bits if codebook else kind.low_bits,
            high_bits=1 if codebook else kind.bits - kind.low_bits,
            index_bits=codebook.index_bits if codebook else 0,
            zero=self.zero,
            scale_kind=self.scale_kind.value,
            has_offsets=self.offsets is not None or self.scale_kind is ScaleKind.NIBBLES,
            super_bytes=0 if self.super_scales is None else self.super_scales.itemsize,
            super_groups=self.super_groups,
            skipped_groups=self.skipped_groups,
        )

    @property
    def form(self) -> tuple[int, Encoding]:
        """The outputs and the encoding, for which a GPU compiles its kernels."""
        return len(self), self.encoding

    def four_bit_levels(self) -> Tensor:
        """Return the levels of the codes from 0 to 15."""
        return _levels(torch.arange(16, dtype=torch.uint8), self.kind, self.table)

    def tensors(self) -> dict[str, Tensor]:
        return only_tensors(**vars(self), entries=self.codebook.entries if self.codebook else None)

    def to(self, device: torch.device) -> "Quantized":
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in only_tensors(**vars(self)).items()}
        return replace(self, **moved, codebook=self.codebook and self.codebook.to(device))

    def rows(self, outputs: slice | Tensor) -> "Quantized":
        """Return the matrix of these outputs."""
        return replace(self, **self._per_output(lambda tensor: tensor[outputs]))

    def unpacked(self) -> Tensor:
        """Return the codes, one to a byte."""
        encoding = self.encoding
        if self.codebook:
            codes = self.codebook.expand(self.codes, self.columns)
        else:
            codes = unpack_fields(self.codes, encoding.low_bits, self.columns)
        if self.high_codes is None:
            return codes
        high = unpack_fields(self.high_codes, encoding.high_bits, self.columns)
        return codes | high << encoding.bits - encoding.high_bits

    def dequantize(self, outputs: slice | Tensor = slice(None)) -> Tensor:
        """Dequantize these outputs to float32 [outputs, columns]. It never waits for a GPU."""
        rows = self.rows(outputs)
        scales, offsets = rows.group_scales()
        levels = _levels(rows.unpacked(), self.kind, self.table)
        weights = torch.unflatten(levels, 1, (-1, self.group))
        if self.zero:
            weights.sub_(self.zero)
        weights.mul_(scales[..., None])
        return (weights if offsets is None else weights.add_(offsets[..., None])).flatten(1)


@dataclass(frozen=True)
class Codes(_Scaled):
    """An unpacked matrix, which can be sliced anywhere: `codes` is uint8 [outputs, inputs]."""

    groups: Tensor  # int64 [inputs]: the group of each
    table: Tensor | None = None  # float32 [16], for TABLE4

    def __getitem__(self, part: tuple[slice | Tensor, slice | Tensor]) -> "Codes":
        outputs, inputs = part
        sliced = self._per_output(lambda tensor: tensor[outputs])
        sliced["codes"] = sliced["codes"][:, inputs]
        return replace(self, **sliced, groups=self.groups[inputs])

    def dequantize(self) -> Tensor:
        """Dequantize to float32 [outputs, inputs]."""
        scales, offsets = self.group_scales()
        weights = (_levels(self.codes, self.kind, self.table) - self.zero) * scales[:, self.groups]
        return weights if offsets is None else weights + offsets[:, self.groups]

    def pack(self) -> Quantized:
        """Pack the matrix into groups of one size.

        Groups that a rank's slice has left unequal are divided. Scattered or ragged ones are sorted and padded.
        """
        group_ids, sizes = self.groups.unique(return_counts=True)
        group_size = gcd(MAX_GROUP, *sizes.tolist())
        is_ragged = group_size < MIN_GROUP
        is_scattered = (self.groups.diff() < 0).any()
        if is_ragged:
            group_size = PADDED_GROUP

        codes = self.codes
        order = None
        if is_ragged or is_scattered:
            order, sizes = _sort_and_pad(self.groups, sizes, group_size)
            codes = codes[:, order]

        source_groups = group_ids.repeat_interleave(sizes // group_size)
        return Quantized(
            kind=self.kind,
            scales=self.scales[:, source_groups].contiguous(),
            offsets=None if self.offsets is None else self.offsets[:, source_groups].contiguous(),
            zero=self.zero,
            scale_kind=self.scale_kind,
            columns=codes.shape[1],
            table=self.table,
            order=order,
            **self._pack_codes(codes),
            **self._pack_super_blocks(source_groups),
        )

    def _pack_codes(self, codes: Tensor) -> dict[str, Any]:
        # A cut or a reordering inside a run makes runs that the codebook lacks. Then the codes take all their bits.
        if self.codebook and (indices := self.codebook.compress(codes & 7)) is not None:
            return {"codes": indices, "high_codes": pack_fields(codes >> 3, 1), "codebook": self.codebook}
        low_bits = self.kind.low_bits
        if low_bits == self.kind.bits:
            return {"codes": pack_fields(codes, low_bits), "high_codes": None}
        low = pack_fields(codes & (1 << low_bits) - 1, low_bits)
        return {"codes": low, "high_codes": pack_fields(codes >> low_bits, self.kind.bits - low_bits)}

    def _pack_super_blocks(self, source_groups: Tensor) -> dict[str, Any]:
        """Return the super-blocks of the packed groups. A rank's cut may have left the first and the last short."""
        if self.super_scales is None:
            return {}
        of_each_group = (source_groups + self.skipped_groups) // self.super_groups
        super_blocks, sizes = of_each_group.unique(return_counts=True)
        if (sizes[1:-1] != sizes.max()).any():  # then each group gets a super-block to itself
            super_blocks, sizes = of_each_group, torch.ones_like(of_each_group)
        return {
            "super_scales": self.super_scales[:, super_blocks].contiguous(),
            "super_offsets": None if self.super_offsets is None else self.super_offsets[:, super_blocks].contiguous(),
            "super_groups": int(sizes.max()),
            "skipped_groups": int(sizes.max() - sizes[0]),
        }


def _sort_and_pad(groups: Tensor, sizes: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Return the `order` that sorts inputs by group and pads each group to a multiple of `group_size`.

    `sizes` counts the inputs of each group. The padded sizes are returned too.
    """
    padding = -sizes % group_size
    if padding.any() and len(groups) > _WIDTH_MULTIPLE:
        padding[-1] += -(sizes + padding).sum() % _WIDTH_MULTIPLE
    padding_before = padding.cumsum(0) - padding
    columns = torch.arange(len(groups)) + padding_before.repeat_interleave(sizes)
    padded_sizes = sizes + padding
    order = torch.full((int(padded_sizes.sum()),), -1, dtype=torch.int32)
    order[columns] = groups.argsort(stable=True).int()
    return order, padded_sizes


Weight = Tensor | Quantized
_Matrix = TypeVar("_Matrix", Codes, Quantized)


def count_inputs(weight: Weight) -> int:
    if isinstance(weight, Tensor):
        return weight.shape[1]
    return weight.columns if weight.order is None else int(weight.order.max()) + 1


def permute_inputs(x: Tensor, order: Tensor | None) -> Tensor:
    """Return the inputs in the order of a matrix's columns, with zeros for its padding."""
    return x if order is None else x[:, order].masked_fill_(order < 0, 0)


def cat_outputs(matrices: Sequence[_Matrix]) -> _Matrix:
    """Concatenate matrices of one format along their outputs."""
    names = only_tensors(**vars(matrices[0])).keys() & _PER_OUTPUT
    joined: dict[str, Any] = {name: torch.cat([getattr(matrix, name) for matrix in matrices]) for name in names}
    return replace(matrices[0], **joined)


def fuse(matrices: Sequence[Tensor | Codes]) -> list[Weight]:
    """Pack matrices that share an input, such as q, k and v, and fuse them into as few as their formats allow."""
    runs: list[list[Weight]] = []
    for matrix in matrices:
        weight = matrix.pack() if isinstance(matrix, Codes) else matrix
        if runs and _can_fuse(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_fuse(run) for run in runs]


def have_same_format(one: Weight, other: Weight) -> bool:
    """Return whether a kernel reads the rows of both alike, but for the order of their inputs."""
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    if one.encoding != other.encoding or (one.order is None) != (other.order is None):
        return False
    entries = [weight.codebook.entries if weight.codebook else None for weight in (one, other)]
    return _equal(one.table, other.table) and _equal(*entries)


def _can_fuse(one: Weight, other: Weight) -> bool:
    if isinstance(one, Quantized) and isinstance(other, Quantized) and not _equal(one.order, other.order):
        return False
    return have_same_format(one, other)


def _equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.equal(other)


def _fuse(run: list[Weight]) -> Weight:
    if len(run) == 1:
        return run[0]
    if isinstance(run[0], Tensor):
        return torch.cat([weight for weight in run if isinstance(weight, Tensor)])
    return cat_outputs([weight for weight in run if isinstance(weight, Quantized)])


def only_tensors(**fields: object) -> dict[str, Tensor]:
    """Return those of a packed weight's fields that are tensors."""
    return {name: value for name, value in fields.items() if isinstance(value, Tensor)}
