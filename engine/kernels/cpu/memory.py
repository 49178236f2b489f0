"""Memory in huge pages. A step reads every weight, and with small pages it would miss the TLB every 4 KB."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_LEAST_REGION_BYTES = 64 << 20
_LINE_BYTES = 64
SLACK_BYTES = 128  # a kernel may read one panel past the end


def region(size: int) -> Tensor:
    """Return a byte tensor that takes no memory until it is touched."""
    try:
        memory = mmap.mmap(-1, size + SLACK_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(str(error)) from error
    with suppress(AttributeError, OSError):  # not Linux, or a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)[:size]


class Arena:
    """Allocates matrices end to end, since many are smaller than a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= _LEAST_REGION_BYTES // 4:
            return region(size).view(dtype).view(*shape)
        if size > len(self._free):
            self._free = region(_LEAST_REGION_BYTES)
        taken = self._free[:size]
        self._free = self._free[size + -size % _LINE_BYTES :]
        return taken.view(dtype).view(*shape)
