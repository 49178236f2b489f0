"""What the formats' readers share: access to a module's tensors, unpacking of int32 words, and making `Codes`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.checkpoint.saved_matrices import part_name
from mainstay.engine.loader.safetensors import FLOATS, WHOLE, Part, SafetensorsReader
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.scales import as_stored
from mainstay.engine.quantization.weight import Codes, Kind

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
SCALE_DTYPES = (*FLOATS, *EXPONENTS)


class InStack(NamedTuple):
    """Where a matrix lies among the experts that are saved in one tensor."""

    expert: int
    experts: int
    transposed: bool = False  # the matrices, and their scales, have the inputs first


class MatrixPart(NamedTuple):
    """The rows and columns that are wanted of a matrix, and access to its tensors, as if it were a module's `weight`.

    Only this part is unpacked, so a fused module or one that ranks share costs no more than any other.
    """

    reader: SafetensorsReader
    name: str  # that of the plain matrix, or of the plain stack
    outputs: int  # of the whole matrix
    inputs: int
    rows: slice  # these two always have a start and a stop
    columns: slice
    stack: InStack | None = None

    @property
    def is_transposed(self) -> bool:
        return self.stack is not None and self.stack.transposed

    def name_of(self, name: str) -> str:
        return part_name(self.name, name)

    def has(self, name: str) -> bool:
        return self.name_of(name) in self.reader.headers

    def shape(self, name: str) -> list[int]:
        shape = self.reader.saved_shape(self.name_of(name))[1 if self.stack else 0 :]
        return shape[::-1] if self.is_transposed else shape

    def shape_2d(self, name: str) -> tuple[int, int]:
        shape = self.shape(name)
        if len(shape) != 2 or 0 in shape:
            raise self.shape_error(name)
        return shape[0], shape[1]

    def shape_error(self, name: str) -> StartError:
        matrix = f"{self.outputs} outputs and {self.inputs} inputs"
        name = self.name_of(name)
        return StartError(f"{name} has shape {self.reader.saved_shape(name)}, which does not suit {matrix}")

    def require_shape(self, saved: list[int]) -> None:
        """Check the shape that a format notes beside a packed matrix."""
        expected = [self.outputs, self.inputs]
        if saved != expected:
            raise StartError(f"{self.name} has shape {saved}, but config.json calls for {expected}")

    def take(self, name: str, *shape: int, part: Part = WHOLE, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        name = self.name_of(name)
        if self.stack is None or not self.reader.saved_shape(name):  # a stack's experts may share one number
            return self.reader.take_saved(name, *shape, part=part, dtypes=dtypes)
        expert, experts, transposed = self.stack
        saved_shape = shape[::-1] if transposed else shape
        own = self.reader.take_saved(name, experts, *saved_shape, part=slice(expert, expert + 1), dtypes=dtypes)[0]
        own = own.permute(*reversed(range(own.dim()))) if transposed and shape else own
        return own[part].contiguous() if shape else own

    def take_words(self, name: str, *shape: int, part: Part = WHOLE) -> Tensor:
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
                    f"{self.name_of(index_name)} names groups that are not among the {count} of its scales"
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
    return Codes(Kind(f"uint{bits}"), codes, scales, -scales * zeros, groups)


def from_int8(values: Tensor, scales: Tensor, groups: Tensor, zeros: Tensor | int = 0) -> Codes:
    """Return the `Codes` of `weight = (value - zero) * scale`."""
    return from_unsigned(8, values.view(torch.uint8) ^ 128, scales, zeros + 128, groups)


def from_levels(kind: Kind, codes: Tensor, scales: Tensor, groups: Tensor, table: Tensor | None = None) -> Codes:
    """Return the `Codes` of `weight = level * scale`. The scales stay as narrow as they were saved."""
    scale_kind, scales = as_stored(scales)
    return Codes(kind, codes.view(torch.uint8), scales, None, groups, table, scale_kind=scale_kind)
