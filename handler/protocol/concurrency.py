"""Concurrency slots: the requests allowed by `--max-concurrent-requests`, counted across workers.

A slot is a lock on one byte of a file. So it outlasts an engine, and the kernel gives it back when its worker dies.
The byte's value is only a hint that it is taken, which spares a busy server a system call for every slot.

A request needs one slot. For its further choices it may take extra ones, but only from the lower half: so however many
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
    """Hands out slots. Make one per process: record locks are the process's, and closing any copy drops them all."""

    def __init__(self, path: Path, count: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._file, count)
        self._hints = mmap.mmap(self._file, count)
        self._held: set[int] = set()
        self._next_audit = 0.0
        self._lock = threading.Lock()

    def acquire(self) -> int | None:
        """Return a free slot, or None. It never waits."""
        return self._acquire_below(len(self._hints))

    def acquire_extra(self) -> int | None:
        """Return a free slot from the lower half, or None."""
        return self._acquire_below((len(self._hints) - 1) // 2)

    def release(self, slot: int) -> None:
        with self._lock:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, slot)
            self._hints[slot] = 0
            self._held.remove(slot)

    def taken(self) -> int:
        """Count the slots that are held, in all processes."""
        with self._lock:
            return self._audit()

    def _acquire_below(self, end: int) -> int | None:
        with self._lock:
            if (slot := self._acquire_hinted(end)) is None and time.monotonic() >= self._next_audit:
                self._audit()
                slot = self._acquire_hinted(end)
            return slot

    def _acquire_hinted(self, end: int) -> int | None:
        while (slot := self._hints.rfind(b"\0", 0, end)) >= 0:
            self._hints[slot] = 1
            if slot not in self._held and self._try_lock(slot, os.F_TLOCK):
                self._held.add(slot)
                return slot
        return None

    def _audit(self) -> int:
        """Clear the hints of slots that nobody holds, and count the others."""
        free = [slot for slot in range(len(self._hints)) if slot not in self._held and self._try_lock(slot, os.F_TEST)]
        for slot in free:
            self._hints[slot] = 0
        self._next_audit = time.monotonic() + AUDIT_SECONDS
        return len(self._hints) - len(free)

    def _try_lock(self, slot: int, command: int) -> bool:
        os.lseek(self._file, slot, os.SEEK_SET)
        try:
            os.lockf(self._file, command, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True
