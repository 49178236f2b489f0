"""The interface to memory that belongs to a file descriptor, and so to no process."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Segment(NamedTuple):
    """One allocation. It lasts for as long as any process has its descriptor open or has it mapped."""

    descriptor: int
    size: int


class Memory(Protocol):
    """One device's memory. Both methods raise `MemoryError` if it has run out, and `OSError` for any other failure."""

    def create(self, size: int) -> Segment:
        """Allocate at least this many bytes. The caller closes the descriptor."""

    def map(self, segment: Segment, writable: bool) -> Tensor:
        """Return the segment as a byte tensor. It is unmapped when the last view of that is gone."""
