"""A worker and its supervisor watch each other."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Protocol

from mainstay.handler.protocol.shared_files import read

UNSUPERVISED_CHECKS = 16  # four seconds of periodic checks: with no beat in so many, the supervisor is frozen


class Supervision(Protocol):
    """What a worker tells its supervisor."""

    def beat(self) -> None:
        """Send a heartbeat."""

    def show_serving(self, serving: bool) -> None: ...

    def open_request(self, key: str, fields: dict[str, Any]) -> None:
        """Have the supervisor log this line if the worker dies before the request ends."""

    def ending_request(self, key: str) -> AbstractContextManager[None]:
        """Return a context in which the request logs its own line, which replaces that of `open_request`."""

    def log_directly(self) -> None:
        """Write to standard output from now on, since a frozen supervisor may be killed with what it was sent."""

    def log_through_supervisor(self) -> None: ...


class SupervisorHeartbeat:
    """Detects a frozen supervisor. It counts checks and not seconds, so a paused machine is not taken for a freeze."""

    def __init__(self, path: Path, on_stop: Callable[[], None], on_resume: Callable[[], None]) -> None:
        self.seen_at = time.monotonic()
        self._path = path
        self._on_stop = on_stop
        self._on_resume = on_resume
        self._last = -1
        self._missed_checks = 0

    @property
    def stopped(self) -> bool:
        return self._missed_checks >= UNSUPERVISED_CHECKS and read(self._path, int) == self._last

    def check(self) -> None:
        """Check the supervisor's heartbeat. Call it four times a second."""
        last = self._last
        with suppress(OSError):  # no descriptor is free just now
            self._last = read(self._path, int)
        if self._last == last:
            self._missed_checks += 1
            if self._missed_checks == UNSUPERVISED_CHECKS:
                self._on_stop()
            return
        if self._missed_checks >= UNSUPERVISED_CHECKS:
            self._on_resume()
        self._missed_checks = 0
        self.seen_at = time.monotonic()
