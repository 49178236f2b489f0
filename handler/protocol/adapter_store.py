"""The adapters' store: copies of their files, and a log of the registry's events. The supervisor holds both in memory.

No process ever waits for another, so one that freezes or dies stops nobody. A change is one line, appended in one
system call. Whoever writes or uses a copy holds it, by a shared lock on one byte of the log, which the kernel drops
when that process dies. A copy that has no name and no holder is freed.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
import struct
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

import msgspec

from mainstay.engine.protocol.adapter import Adapter, digest_of
from mainstay.handler.protocol.adapter_registry import (
    MAX_ADAPTERS,
    Event,
    Free,
    Register,
    Registry,
    Reserve,
    SetLimit,
    Unregister,
    Update,
)
from mainstay.handler.protocol.shared_files import SharedFiles

_FLOCK = struct.Struct("hhqqi4x")  # the lock's type, whence, start, length and pid
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE with FALLOC_FL_KEEP_SIZE
_PIECE_BYTES = 1 << 20
_decode = msgspec.json.Decoder(Event).decode


class StoreFull(Exception):
    """A copy would pass one of the store's limits."""


class HeldCopy(NamedTuple):
    """A copy that stays in memory for as long as the `with` block that gave it lasts."""

    id: int
    adapter: Adapter


def set_limit(shared_files: SharedFiles, size_bytes: int) -> None:
    """Begin the log of a new store, with the memory that its copies may take."""
    shared_files.adapter_log.write_bytes(_line(SetLimit(size_bytes)))


def _line(event: Event) -> bytes:
    # The first line break ends what a process left that was killed in the middle of its write.
    return b"\n" + msgspec.json.encode(event) + b"\n"


class AdapterStore:
    """One process's view of the store. Make one per process: record locks are the process's."""

    def __init__(self, shared_files: SharedFiles) -> None:
        self._copies_path = shared_files.adapter_copies
        self._log = os.open(shared_files.adapter_log, os.O_RDWR | os.O_APPEND)
        self._read_bytes = 0
        self._registry = Registry()
        self._holds: Counter[int] = Counter()
        self._lock = threading.Lock()  # among this process's threads
        self._free_unused()  # a worker that this one replaces may have held some

    def find(self, name: str) -> Register | None:
        with self._current() as registry:
            return registry.registrations.get(name)

    def registrations(self) -> list[Register]:
        with self._current() as registry:
            return list(registry.registrations.values())

    @contextmanager
    def use(self, name: str) -> Iterator[Adapter | None]:
        """Hold the adapter of this name, or yield None if there is none."""
        while registration := self.find(name):
            with self._holding(registration.copy_id):
                with self._current() as registry:  # it may have been freed before the hold began
                    is_registered = registry.names(name, registration.copy_id)
                if is_registered:
                    yield registration.adapter
                    return
        yield None

    @contextmanager
    def copy(self, files: Mapping[str, BinaryIO]) -> Iterator[HeldCopy]:
        """Copy these files into the store. The copy is freed after the block, unless it has been registered."""
        sizes = {name: os.fstat(file.fileno()).st_size for name, file in files.items()}
        copy_id = secrets.randbits(62)
        with self._holding(copy_id):
            offset = self._reserve(copy_id, sum(map(_whole_pages, sizes.values())))
            ranges = {}
            for name in files:
                ranges[name] = (offset, sizes[name])
                offset += _whole_pages(sizes[name])
            digest = digest_of({name: self._copy_file(name, file, *ranges[name]) for name, file in files.items()})
            yield HeldCopy(copy_id, Adapter(digest, str(self._copies_path), ranges))

    def register(self, registration: Register) -> bool:
        """Give a held copy its name, and return whether that name was free."""
        with self._current(after=registration) as registry:
            return registry.copies[registration.copy_id].stage != "reserved"

    def update(self, registration: Register) -> None:
        os.write(self._log, _line(Update(registration)))

    def unregister(self, registration: Register) -> None:
        os.write(self._log, _line(Unregister(registration.name, registration.copy_id)))
        self._free_unused()

    @contextmanager
    def _current(self, after: Event | None = None) -> Iterator[Registry]:
        """Yield the registry with every event so far applied, which includes `after`."""
        if after:
            os.write(self._log, _line(after))
        with self._lock:
            unread = os.pread(self._log, os.fstat(self._log).st_size - self._read_bytes, self._read_bytes)
            *lines, unfinished = unread.split(b"\n")
            self._read_bytes += len(unread) - len(unfinished)
            for line in filter(None, lines):
                with suppress(msgspec.DecodeError, UnicodeError):  # its writer was killed
                    self._registry.apply(_decode(line))
            yield self._registry

    def _reserve(self, copy_id: int, size_bytes: int) -> int:
        """Return the offset of a new copy, or raise `StoreFull`."""
        self._free_unused()
        with self._current(after=Reserve(copy_id, size_bytes)) as registry:
            if copy := registry.copies.get(copy_id):
                return copy.offset
            if len(registry.copies) >= MAX_ADAPTERS:
                raise StoreFull(f"the server holds {MAX_ADAPTERS} adapters, which is its limit")
            raise StoreFull(
                f"it takes {size_bytes / 2**20:.1f} MiB, and the other adapters take {registry.used_bytes / 2**20:.1f}"
                f" of {registry.limit_bytes >> 20} (MAINSTAY_ADAPTER_STORE_MIB)"
            )

    def _copy_file(self, name: str, source: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
        """Copy a file into its range, and yield each piece on the way."""
        modified = os.fstat(source.fileno()).st_mtime_ns
        left = size
        with self._copies_path.open("r+b") as copies:
            copies.seek(offset)
            while piece := source.read(min(left, _PIECE_BYTES)):
                left -= copies.write(piece)
                yield piece
        after = os.fstat(source.fileno())
        if left or (after.st_size, after.st_mtime_ns) != (size, modified):
            raise OSError(f"its {name} changed while it was being read")

    @contextmanager
    def _holding(self, copy_id: int) -> Iterator[None]:
        with self._lock:
            fcntl.lockf(self._log, fcntl.LOCK_SH, 1, copy_id)  # nobody takes an exclusive one, so it never waits
            self._holds[copy_id] += 1
        try:
            yield
        finally:
            with self._lock:
                self._holds[copy_id] -= 1
                if not self._holds[copy_id]:
                    del self._holds[copy_id]
                    fcntl.lockf(self._log, fcntl.LOCK_UN, 1, copy_id)
            self._free_unused()

    def _is_held(self, copy_id: int) -> bool:
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, copy_id, 1, 0)
        lock_type, *_ = _FLOCK.unpack(fcntl.fcntl(self._log, fcntl.F_GETLK, question))
        return copy_id in self._holds or bool(lock_type != fcntl.F_UNLCK)

    def _free_unused(self) -> None:
        """Free each copy that has no name and no holder. It does no harm if two processes free the same one."""
        with self._current() as registry:
            stages = {id: registry.copies[id].stage for id in registry.unnamed if not self._is_held(id)}
        for copy_id, stage in stages.items():
            with self._current() as registry:
                copy = registry.copies.get(copy_id)
                if not copy or copy.stage != stage:  # its writer registered it, and only then let go
                    continue
            with self._copies_path.open("r+b", buffering=0) as copies:
                extent = map(ctypes.c_int64, (copy.offset, copy.size_bytes))
                ctypes.CDLL(None).fallocate(copies.fileno(), _PUNCH_HOLE, *extent)
            os.write(self._log, _line(Free(copy_id)))


def _whole_pages(size_bytes: int) -> int:
    return -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
