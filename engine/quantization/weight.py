"""The one form that every quantized format is read into: `weight = level(code) * scale + offset`.

A reader makes `Codes`, which are easy to slice and last only while a layer loads. `Quantized` is what stays in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import gcd
from typing import TypeVar

import torch
from torch import Tensor

from mainstay.engine.checkpoint.footprint import MAX_GROUP, MIN_GROUP, PADDED_GROUP

# A wide matrix that is padded gets a multiple of this many columns, since a GPU compiles its kernels for each width.
_WIDTH_MULTIPLE = 512


class Kind(Enum):
    """How a code gives its level."""

    UINT4 = "uint4"  # the level is the code
    UINT8 = "uint8"
    TABLE4 = "table4"  # one of 16 levels
    FP8 = "fp8"  # the bits of a float8_e4m3fn

    @property
    def bits(self) -> int:
        return 4 if self in (Kind.UINT4, Kind.TABLE4) else 8


def _levels(codes: Tensor, kind: Kind, table: Tensor | None) -> Tensor:
    if table is not None:
        return table[codes.int()]
    return (codes.view(torch.float8_e4m3fn) if kind is Kind.FP8 else codes).float()


@dataclass(frozen=True)
class Quantized:
    """A packed matrix, as the kernels read it. Its columns are in groups of equal size, which share a scale."""

    kind: Kind
    codes: Tensor  # uint8 [outputs, columns * bits / 8]; the earlier of two nibbles is the low one
    scales: Tensor  # float32 [outputs, groups]
    offsets: Tensor  # likewise
    table: Tensor | None  # float32 [16], for TABLE4
    order: Tensor | None  # int32 [columns]: each column's input, or -1 for padding. None: column i is input i

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * 8 // self.kind.bits

    @property
    def group(self) -> int:
        """The number of columns that share a scale."""
        return self.columns // self.scales.shape[1]

    @property
    def form(self) -> tuple[Kind, int, int, int]:
        """The kind and the sizes, for which a GPU compiles its kernels."""
        return self.kind, len(self), self.columns, self.group

    def to(self, device: torch.device) -> "Quantized":
        table = None if self.table is None else self.table.to(device)
        order = None if self.order is None else self.order.to(device)
        return Quantized(
            self.kind, self.codes.to(device), self.scales.to(device), self.offsets.to(device), table, order
        )

    def unpacked(self, outputs: slice | Tensor = slice(None)) -> Tensor:
        """Return the codes of these outputs, one to a byte."""
        codes = self.codes[outputs]
        return torch.stack([codes & 15, codes >> 4], -1).flatten(1) if self.kind.bits == 4 else codes

    def dequantize(self, outputs: slice | Tensor = slice(None)) -> Tensor:
        """Dequantize these outputs to float32 [outputs, columns]."""
        scales = self.scales[outputs]
        offsets = self.offsets[outputs]
        levels = _levels(self.unpacked(outputs), self.kind, self.table).view(*scales.shape, -1)
        return levels.mul_(scales[..., None]).add_(offsets[..., None]).flatten(1)


@dataclass(frozen=True)
class Codes:
    """An unpacked matrix, which can be sliced anywhere: each code has a byte, and each input names its group."""

    kind: Kind
    codes: Tensor  # uint8 [outputs, inputs], one to a byte
    scales: Tensor  # float32 [outputs, groups]
    offsets: Tensor  # likewise
    groups: Tensor  # int64 [inputs]: the group of each
    table: Tensor | None = None  # float32 [16], for TABLE4

    def __getitem__(self, part: tuple[slice | Tensor, slice | Tensor]) -> "Codes":
        outputs, inputs = part
        scales = self.scales[outputs]
        offsets = self.offsets[outputs]
        return Codes(self.kind, self.codes[outputs, inputs], scales, offsets, self.groups[inputs], self.table)

    def dequantize(self) -> Tensor:
        """Dequantize to float32 [outputs, inputs]."""
        return _levels(self.codes, self.kind, self.table) * self.scales[:, self.groups] + self.offsets[:, self.groups]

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
        if self.kind.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        codes = codes.clone(memory_format=torch.contiguous_format)  # a view would keep the other ranks' parts alive

        source_groups = group_ids.repeat_interleave(sizes // group_size)
        scales = self.scales[:, source_groups].contiguous()
        offsets = self.offsets[:, source_groups].contiguous()
        return Quantized(self.kind, codes, scales, offsets, self.table, order)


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


def permute_inputs(x: Tensor, order: Tensor | None) -> Tensor:
    """Return the inputs in the order of a matrix's columns, with zeros for its padding."""
    return x if order is None else x[:, order].masked_fill_(order < 0, 0)


def cat_outputs(matrices: Sequence[_Matrix]) -> _Matrix:
    """Concatenate matrices of one format along their outputs."""
    return replace(
        matrices[0],
        codes=torch.cat([matrix.codes for matrix in matrices]),
        scales=torch.cat([matrix.scales for matrix in matrices]),
        offsets=torch.cat([matrix.offsets for matrix in matrices]),
    )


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


def _can_fuse(one: Weight, other: Weight) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    same_format = one.kind is other.kind and one.group == other.group
    return same_format and _equal(one.table, other.table) and _equal(one.order, other.order)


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
