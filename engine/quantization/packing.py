"""What the readers share: the part of a matrix that is asked for, packed words, and scales."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.loader.safetensors import FLOATS, WHOLE, SafetensorsReader
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.weight import Codes, Kind

SCALES = (*FLOATS, torch.float8_e8m0fnu)


class MatrixPart(NamedTuple):
    """Only this much is unpacked, so a fused module or one that ranks share costs no more than any other."""

    weights: SafetensorsReader
    module: str
    outputs: int
    inputs: int
    rows: slice  # these two have their start and stop
    columns: slice

    def has(self, name: str) -> bool:
        return f"{self.module}.{name}" in self.weights

    def shape(self, name: str) -> list[int]:
        return self.weights.shape(f"{self.module}.{name}")

    def take(
        self,
        name: str,
        *shape: int,
        part: slice | tuple[slice, slice] = WHOLE,
        dtypes: tuple[torch.dtype, ...] = SCALES,
    ) -> Tensor:
        return self.weights.take(f"{self.module}.{name}", *shape, part=part, dtypes=dtypes)

    def words(self, name: str, *shape: int, part: slice | tuple[slice, slice] = WHOLE) -> Tensor:
        return self.take(name, *shape, part=part, dtypes=(torch.int32,))

    def misshapen(self, name: str) -> StartError:
        matrix = f"{self.outputs} outputs and {self.inputs} inputs"
        return StartError(f"{self.module}.{name} has shape {self.shape(name)}, which does not suit {matrix}")

    def sizes(self, name: str) -> tuple[int, int]:
        if len(shape := self.shape(name)) != 2 or 0 in shape:
            raise self.misshapen(name)
        return shape[0], shape[1]

    def runs(self, size: int) -> Tensor:
        """Each column's group, where groups are runs of this size."""
        return torch.arange(self.columns.start, self.columns.stop) // size

    def groups(self, scales: str, count: int, index: str = "") -> Tensor:
        """Each column's group: as the index has it, if there is one, or else in equal runs."""
        if index and self.has(index):
            groups = self.take(index, self.inputs, dtypes=(torch.int32, torch.int64)).long()
            if (groups == -1).all():  # compressed-tensors' mark for one that was never filled
                return self.groups(scales, count)
            if groups.min() < 0 or groups.max() >= count:
                raise StartError(f"{self.module}.{index} names groups that are not among the {count} of its scales")
            return groups[self.columns]
        if self.inputs % count:
            raise self.misshapen(scales)
        return self.runs(self.inputs // count)


def count_words(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def covering(values: slice, bits: int) -> tuple[slice, slice]:
    """The words to unpack for some values, and where those then lie. 32 values always end with a word."""
    first, skipped = divmod(values.start, 32)
    return slice(first * bits, count_words(values.stop, bits)), slice(skipped, values.stop - first * 32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Each row is one stream of bits, lowest first. Gives a byte for each value, and perhaps some padding."""
    stream = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 3:  # three bytes hold eight values
        low, middle, high = functional.pad(stream, (0, -stream.shape[1] % 3)).int().unflatten(1, (-1, 3)).unbind(2)
        stream = low | middle << 8 | high << 16
    shifts = range(0, 24 if bits == 3 else 8, bits)
    return torch.stack([(stream >> shift & (1 << bits) - 1).byte() for shift in shifts], -1).flatten(1)


def integers(bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | int, groups: Tensor) -> Codes:
    """For `weight = (code - zero) * scale`."""
    scales = scales.float()
    return Codes(Kind.UINT4 if bits <= 4 else Kind.UINT8, codes, scales, -scales * zeros, groups)


def signed(values: Tensor, scales: Tensor, zeros: Tensor | int, groups: Tensor) -> Codes:
    """The same, for int8."""
    return integers(8, values.view(torch.uint8) ^ 128, scales, zeros + 128, groups)


def levels(codes: Tensor, scales: Tensor, groups: Tensor, table: Tensor | None = None) -> Codes:
    """For `weight = level * scale`, where the level is the table's, or with no table an FP8 number."""
    scales, kind = scales.float(), Kind.FP8 if table is None else Kind.TABLE4
    return Codes(kind, codes.view(torch.uint8), scales, torch.zeros_like(scales), groups, table)
