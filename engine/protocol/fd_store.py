"""File descriptor stores, through which the supervisor keeps an engine's memory alive without ever touching it.

A store is a Unix socket with at most one message waiting in it. The descriptors in that message stay open for as long
as the supervisor holds the socket, and any later process gets copies by peeking. A message arrives whole or not at all.
"""

import ctypes
import os
import socket
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

MAX_DESCRIPTORS = 253  # Linux's limit for one message
_MAX_DATA_BYTES = 1 << 16
_MFD_CLOEXEC = 1


def create_memfd(name: str) -> int:
    """Return the descriptor of an empty file that is only in memory. It counts against no disk and no /dev/shm."""
    # Not `os.memfd_create`, which a Python built for an old glibc lacks.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Stored(NamedTuple):
    """What a store holds."""

    data: bytes
    descriptors: list[int]


class FdStore(NamedTuple):
    """The two ends of one store's socket. They have the same numbers in every process that inherits them."""

    reader: int
    writer: int

    @classmethod
    def create(cls) -> Self:
        reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        return cls(reader.detach(), writer.detach())

    def put(self, data: bytes, descriptors: Sequence[int]) -> None:
        """Replace what the store holds. The caller's own descriptors stay open."""
        self.clear()
        with _as_socket(self.writer) as writer:
            socket.send_fds(writer, [data], descriptors)

    @contextmanager
    def peek(self) -> Iterator[Stored | None]:
        """Yield what the store holds, or None. The copies of its descriptors are closed afterwards."""
        descriptors = array("i")
        room = socket.CMSG_SPACE(MAX_DESCRIPTORS * descriptors.itemsize)
        try:
            with _as_socket(self.reader) as reader:  # not `socket.recv_fds`, which ignores its flags
                data, parts, flags, _ = reader.recvmsg(_MAX_DATA_BYTES, room, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            data = None
        if data is None:
            yield None
            return
        for _, _, numbers in parts:
            descriptors.frombytes(numbers)
        try:
            if flags & socket.MSG_CTRUNC:
                raise OSError("too many files are open to map the kept memory: raise `ulimit -n`")
            yield Stored(data, list(descriptors))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def clear(self) -> None:
        """Close what the store holds. Memory is freed once no process maps it either."""
        with suppress(BlockingIOError), _as_socket(self.reader) as reader:
            reader.recv(1, socket.MSG_DONTWAIT)


class RankStores(NamedTuple):
    """Where one rank's memory is kept."""

    weights: FdStore
    kv_cache: FdStore

    @classmethod
    def create(cls) -> Self:
        return cls(FdStore.create(), FdStore.create())


def _as_socket(descriptor: int) -> socket.socket:
    return socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_DGRAM)
