"""The one form that every quantized format is read into: `weight = level(code) * scale + offset`.

A reader makes `Codes`, which are easy to cut and last only while a layer loads. `Quantized` is what stays in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import gcd

import torch
from torch import Tensor

from mainstay.engine.checkpoint.footprint import LEAST_GROUP, MOST_GROUP, SCATTERED_GROUP

_PADDED_WIDTHS = 512  # are multiples of this, since a GPU compiles its kernels for each width


class Kind(Enum):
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
    """Inputs are columns here, in runs of equal length that share a scale."""

    kind: Kind
    codes: Tensor  # uint8 [outputs, columns * bits / 8]; the earlier of two nibbles is the low one
    scales: Tensor  # float32 [outputs, groups]
    offsets: Tensor  # likewise
    table: Tensor | None
    order: Tensor | None  # int32 [columns]: each column's input, or -1 for padding. None: column i is input i

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * 8 // self.kind.bits

    @property
    def group(self) -> int:
        return self.columns // self.scales.shape[1]

    @property
    def form(self) -> tuple[Kind, int, int, int]:
        return self.kind, len(self), self.columns, self.group

    def to(self, device: torch.device) -> "Quantized":
        table, order = (None if each is None else each.to(device) for each in (self.table, self.order))
        return Quantized(
            self.kind, self.codes.to(device), self.scales.to(device), self.offsets.to(device), table, order
        )

    def unpacked(self, outputs: slice | Tensor = slice(None)) -> Tensor:
        codes = self.codes[outputs]
        return torch.stack([codes & 15, codes >> 4], -1).flatten(1) if self.kind.bits == 4 else codes

    def widen(self, outputs: slice | Tensor = slice(None)) -> Tensor:
        """float32 [outputs, columns]."""
        scales, offsets = self.scales[outputs], self.offsets[outputs]
        levels = _levels(self.unpacked(outputs), self.kind, self.table).view(*scales.shape, -1)
        return levels.mul_(scales[..., None]).add_(offsets[..., None]).flatten(1)


@dataclass(frozen=True)
class Codes:
    kind: Kind
    codes: Tensor  # uint8 [outputs, inputs], one to a byte
    scales: Tensor  # float32 [outputs, groups]
    offsets: Tensor  # likewise
    groups: Tensor  # int64 [inputs]: the group of each
    table: Tensor | None = None  # float32 [16], for TABLE4

    def __getitem__(self, part: tuple[slice | Tensor, slice | Tensor]) -> "Codes":
        outputs, inputs = part
        scales, offsets = self.scales[outputs], self.offsets[outputs]
        return Codes(self.kind, self.codes[outputs, inputs], scales, offsets, self.groups[inputs], self.table)

    def widen(self) -> Tensor:
        return _levels(self.codes, self.kind, self.table) * self.scales[:, self.groups] + self.offsets[:, self.groups]

    def compact(self) -> Quantized:
        """Groups that a rank's cut has left unequal are divided. Scattered or ragged ones are sorted and padded."""
        codes, order = self.codes, None
        present, counts = self.groups.unique(return_counts=True)
        group = gcd(MOST_GROUP, *counts.tolist())
        if group < LEAST_GROUP or (self.groups.diff() < 0).any():
            group = group if group >= LEAST_GROUP else SCATTERED_GROUP
            padding = -counts % group
            if padding.any() and len(self.groups) > _PADDED_WIDTHS:
                padding[-1] += -(counts + padding).sum() % _PADDED_WIDTHS
            places = torch.arange(len(self.groups)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
            counts = counts + padding
            order = torch.full((int(counts.sum()),), -1, dtype=torch.int32)
            order[places] = self.groups.argsort(stable=True).int()
            codes = codes[:, order]
        if self.kind.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        sources = present.repeat_interleave(counts // group)
        scales, offsets = (each[:, sources].contiguous() for each in (self.scales, self.offsets))
        codes = codes.clone(memory_format=torch.contiguous_format)  # a view would keep the other ranks' parts alive
        return Quantized(self.kind, codes, scales, offsets, self.table, order)


Weight = Tensor | Quantized


def arranged(x: Tensor, order: Tensor | None) -> Tensor:
    """Inputs in the order of a matrix's columns."""
    return x if order is None else x[:, order].masked_fill_(order < 0, 0)


def joined(weights: Sequence[Tensor | Codes]) -> list[Weight]:
    """Matrices that share an input, in as few parts as their formats allow."""
    runs: list[list[Weight]] = []
    for each in weights:
        weight = each.compact() if isinstance(each, Codes) else each
        if runs and _alike(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_stacked(run) for run in runs]


def _alike(one: Weight, other: Weight) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    pairs = (one.table, other.table), (one.order, other.order)
    same = all(a is b or (a is not None and b is not None and a.equal(b)) for a, b in pairs)
    return same and (one.kind, one.group) == (other.kind, other.group)


def _stacked(run: list[Weight]) -> Weight:
    if len(run) == 1:
        return run[0]
    if isinstance(run[0], Tensor):
        return torch.cat([each for each in run if isinstance(each, Tensor)])
    codes, scales, offsets = (
        torch.cat([getattr(each, name) for each in run]) for name in ("codes", "scales", "offsets")
    )
    return replace(run[0], codes=codes, scales=scales, offsets=offsets)
