"""Vector quantization, as in GGUF's IQ1 to IQ3 types: a run of weights is one of a few hundred that can occur."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mainstay.engine.quantization.bit_fields import pack_fields, unpack_fields


@dataclass(frozen=True)
class Codebook:
    """The runs of 4-bit codes that a matrix is made of, without each code's top bit, which is free."""

    entries: Tensor  # int32 [a power of two]: each is a run's codes, packed into 16 bits
    field_bits: int  # the room of a code in an entry: 2 in runs of eight, and 4 in runs of four

    @staticmethod
    def of(runs: Tensor) -> "Codebook":
        """Return the codebook of uint8 [entries, 8 or 4]."""
        field_bits = 16 // runs.shape[1]
        shifts = torch.arange(0, 16, field_bits, dtype=torch.int32)
        return Codebook((runs.int() << shifts).sum(1, dtype=torch.int32), field_bits)

    @property
    def index_bits(self) -> int:
        return (len(self.entries) - 1).bit_length()

    def to(self, device: torch.device) -> "Codebook":
        return Codebook(self.entries.to(device), self.field_bits)

    def compress(self, codes: Tensor) -> Tensor | None:
        """Return the packed index of each run of the codes, or None if one of them is not in the codebook."""
        missing = len(self.entries)
        index_of = torch.full((1 << 16,), missing, dtype=torch.int32)
        index_of[self.entries] = torch.arange(len(self.entries), dtype=torch.int32)
        runs = pack_fields(codes, self.field_bits).view(torch.uint16).int()
        indices = index_of[runs]
        return None if indices.max() == missing else pack_fields(indices, self.index_bits)

    def expand(self, packed_indices: Tensor, columns: int) -> Tensor:
        """Return the codes that `compress` was given."""
        indices = unpack_fields(packed_indices, self.index_bits, columns * self.field_bits // 16)
        runs = self.entries[indices.int()].short().contiguous()
        return unpack_fields(runs.view(torch.uint8), self.field_bits, columns)
