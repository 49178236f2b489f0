"""The places under `--max-concurrent-requests`, counted across workers.

A place is a lock on one byte of a file. So it outlasts an engine, and the kernel gives it back when its worker dies.
The byte's value is only a hint that it is taken, which spares a busy server a system call for every place.

A request needs one place. For its further answers it may borrow more, but only from the lower half: so however many
such requests there are, they leave the other half alone.
"""

import fcntl
import mmap
import os
import threading
import time
from pathlib import Path

AUDIT_SECONDS = 0.1  # the longest that a dead worker's hints keep a request out


class ConcurrencyLimiter:
    """One for each process: record locks belong to the process, and closing any copy of the file drops them all."""

    def __init__(self, path: Path, count: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._file, count)
        self._hints = mmap.mmap(self._file, count)
        self._mine: set[int] = set()
        self._next_audit = 0.0
        self._lock = threading.Lock()

    def take(self) -> int | None:
        return self._take_below(len(self._hints))

    def borrow(self) -> int | None:
        return self._take_below((len(self._hints) - 1) // 2)

    def give_back(self, place: int) -> None:
        with self._lock:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, place)
            self._hints[place] = 0
            self._mine.remove(place)

    def taken(self) -> int:
        with self._lock:
            return self._audit()

    def _take_below(self, end: int) -> int | None:
        with self._lock:
            if (place := self._take_hinted(end)) is None and time.monotonic() >= self._next_audit:
                self._audit()
                place = self._take_hinted(end)
            return place

    def _take_hinted(self, end: int) -> int | None:
        while (place := self._hints.rfind(b"\0", 0, end)) >= 0:
            self._hints[place] = 1
            if place not in self._mine and self._try(place, os.F_TLOCK):
                self._mine.add(place)
                return place
        return None

    def _audit(self) -> int:
        """Clears the hints of places that nobody holds, and counts the others."""
        free = [each for each in range(len(self._hints)) if each not in self._mine and self._try(each, os.F_TEST)]
        for place in free:
            self._hints[place] = 0
        self._next_audit = time.monotonic() + AUDIT_SECONDS
        return len(self._hints) - len(free)

    def _try(self, place: int, command: int) -> bool:
        os.lseek(self._file, place, os.SEEK_SET)
        try:
            os.lockf(self._file, command, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True
