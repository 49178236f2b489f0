"""What the formats' readers share: access to a module's tensors, unpacking of int32 words, and making `Codes`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.loader.safetensors import FLOATS, WHOLE, SafetensorsReader
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.weight import Codes, Kind

SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu)


class MatrixPart(NamedTuple):
    """The rows and columns that are wanted of a module's matrix, and access to that module's tensors.

    Only this part is unpacked, so a fused module or one that ranks share costs no more than any other.
    """

    reader: SafetensorsReader
    module: str
    outputs: int  # of the whole matrix
    inputs: int
    rows: slice  # these two always have a start and a stop
    columns: slice

    def has(self, name: str) -> bool:
        return f"{self.module}.{name}" in self.reader

    def shape(self, name: str) -> list[int]:
        return self.reader.shape(f"{self.module}.{name}")

    def shape_2d(self, name: str) -> tuple[int, int]:
        shape = self.shape(name)
        if len(shape) != 2 or 0 in shape:
            raise self.shape_error(name)
        return shape[0], shape[1]

    def shape_error(self, name: str) -> StartError:
        matrix = f"{self.outputs} outputs and {self.inputs} inputs"
        return StartError(f"{self.module}.{name} has shape {self.shape(name)}, which does not suit {matrix}")

    def take(
        self,
        name: str,
        *shape: int,
        part: slice | tuple[slice, slice] = WHOLE,
        dtypes: tuple[torch.dtype, ...] = SCALE_DTYPES,
    ) -> Tensor:
        return self.reader.take(f"{self.module}.{name}", *shape, part=part, dtypes=dtypes)

    def take_words(self, name: str, *shape: int, part: slice | tuple[slice, slice] = WHOLE) -> Tensor:
        return self.take(name, *shape, part=part, dtypes=(torch.int32,))

    def groups_of_size(self, size: int) -> Tensor:
        """Return each column's group, where a group is `size` consecutive inputs."""
        return torch.arange(self.columns.start, self.columns.stop) // size

    def groups(self, scales_name: str, count: int, index_name: str = "") -> Tensor:
        """Return each column's group among `count`: as the module's index (g_idx) has it, or else in equal runs."""
        if index_name and self.has(index_name):
            groups = self.take(index_name, self.inputs, dtypes=(torch.int32, torch.int64)).long()
            if (groups == -1).all():  # compressed-tensors' mark for an index that was never filled
                return self.groups(scales_name, count)
            if groups.min() < 0 or groups.max() >= count:
                raise StartError(
                    f"{self.module}.{index_name} names groups that are not among the {count} of its scales"
                )
            return groups[self.columns]
        if self.inputs % count:
            raise self.shape_error(scales_name)
        return self.groups_of_size(self.inputs // count)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def count_words(values: int, bits: int) -> int:
    """Return how many int32 words hold this many values."""
    return ceil_div(values * bits, 32)


def infer_bits(values: int, words: int, candidates: tuple[int, ...]) -> int | None:
    """Return the first of the bit widths at which the values take this many words."""
    return next((bits for bits in candidates if count_words(values, bits) == words), None)


def covering_words(values: slice, bits: int) -> tuple[slice, slice]:
    """Return the words that hold a range of values, and where that range lies once they are unpacked."""
    block, skipped = divmod(values.start, 32)  # a block of 32 values takes exactly `bits` words
    words = slice(block * bits, count_words(values.stop, bits))
    return words, slice(skipped, values.stop - block * 32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Return a byte for each packed value, and perhaps some padding. Each row is one stream of bits, lowest first."""
    stream = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 3:  # three bytes hold eight values
        low, middle, high = functional.pad(stream, (0, -stream.shape[1] % 3)).int().unflatten(1, (-1, 3)).unbind(2)
        stream = low | middle << 8 | high << 16
    shifts = range(0, 24 if bits == 3 else 8, bits)
    mask = (1 << bits) - 1
    return torch.stack([((stream >> shift) & mask).byte() for shift in shifts], -1).flatten(1)


def from_unsigned(bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | int, groups: Tensor) -> Codes:
    """Return the `Codes` of `weight = (code - zero) * scale`."""
    scales = scales.float()
    return Codes(Kind.UINT4 if bits <= 4 else Kind.UINT8, codes, scales, -scales * zeros, groups)


def from_int8(values: Tensor, scales: Tensor, groups: Tensor, zeros: Tensor | int = 0) -> Codes:
    """Return the `Codes` of `weight = (value - zero) * scale`."""
    return from_unsigned(8, values.view(torch.uint8) ^ 128, scales, zeros + 128, groups)


def from_levels(codes: Tensor, scales: Tensor, groups: Tensor, table: Tensor | None = None) -> Codes:
    """Return the `Codes` of `weight = level * scale`. A level is looked up in the table, or with none is FP8."""
    scales = scales.float()
    kind = Kind.FP8 if table is None else Kind.TABLE4
    return Codes(kind, codes.view(torch.uint8), scales, torch.zeros_like(scales), groups, table)
