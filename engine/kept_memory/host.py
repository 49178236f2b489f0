"""Kept memory on a CPU: memfds, in huge pages where the kernel allows."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from mainstay.engine.kept_memory.base import Segment
from mainstay.engine.kernels.cpu.memory import SLACK_BYTES
from mainstay.engine.protocol.fd_store import create_memfd

HUGE_PAGE_BYTES = 2 << 20
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_COLLAPSE = 25

# Python's mmap cannot choose an address, and only an aligned mapping gets huge pages.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class HostMemory:
    """A segment takes no memory until it is touched."""

    def create(self, size: int) -> Segment:
        size += SLACK_BYTES
        size += -size % HUGE_PAGE_BYTES
        descriptor = create_memfd("kept")
        try:
            os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        return Segment(descriptor, size)

    def map(self, segment: Segment, writable: bool) -> Tensor:
        reserved_bytes = segment.size + HUGE_PAGE_BYTES
        reserved = _mmap(None, reserved_bytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        address = reserved + -reserved % HUGE_PAGE_BYTES
        buffer = (ctypes.c_uint8 * segment.size).from_address(address)
        weakref.finalize(buffer, _libc.munmap, reserved, reserved_bytes).atexit = False
        protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
        _mmap(address, segment.size, protection, mmap.MAP_SHARED | _MAP_FIXED, segment.descriptor)
        _libc.madvise(address, segment.size, mmap.MADV_HUGEPAGE)
        return torch.frombuffer(buffer, dtype=torch.uint8)


def _mmap(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


class HugePages:
    """Has the kernel back parts of a mapped segment with huge pages, each just before its first use.

    Most hosts give a memfd none by themselves. From Linux 6.1 one can ask, and every later mapping then has them too.
    That keeps the TLB from slowing each step, and makes the memory quick to unmap and to map again in a heal.
    """

    def __init__(self) -> None:
        self._asked: set[int] = set()

    def cover(self, address: int, size: int) -> None:
        for start in range(address - address % HUGE_PAGE_BYTES, address + size, HUGE_PAGE_BYTES):
            if start not in self._asked:
                self._asked.add(start)
                ctypes.string_at(max(start, address), 1)  # the kernel leaves alone a range that has no page at all
                _libc.madvise(start, HUGE_PAGE_BYTES, _MADV_COLLAPSE)


class CacheHugePages:
    """Does that for the pages of a KV cache, so that a cache which is never filled never takes its whole size."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._extents = [(tensor.data_ptr(), tensor[0].nbytes) for tensor in tensors]
        self._huge_pages = HugePages()
        self._covered: set[int] = set()

    def cover(self, pages: Iterable[int]) -> None:
        for page in set(pages) - self._covered:
            self._covered.add(page)
            for address, page_bytes in self._extents:
                self._huge_pages.cover(address + page * page_bytes, page_bytes)
