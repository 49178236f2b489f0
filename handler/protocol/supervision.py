"""A worker and its supervisor watch each other."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Protocol

from mainstay.handler.protocol.run_dir import UNSUPERVISED_ROUNDS, read


class Supervision(Protocol):
    """What a worker tells its supervisor."""

    def beat(self) -> None:
        """Show a sign of life."""

    def show_serving(self, serving: bool) -> None: ...

    def open_request(self, key: str, fields: dict[str, Any]) -> None:
        """Have the supervisor log this line if the worker dies before the request ends."""

    def ending_request(self, key: str) -> AbstractContextManager[None]:
        """The line that is logged inside this is the request's own, and takes the place of that one."""

    def log_directly(self) -> None:
        """Write to standard output from now on, since a frozen supervisor may be killed with what it was sent."""

    def log_through_supervisor(self) -> None: ...


class Pulse:
    """Notices a frozen supervisor. It counts its owner's rounds and not seconds, so a paused machine is none."""

    def __init__(self, path: Path, on_stop: Callable[[], None], on_resume: Callable[[], None]) -> None:
        self.seen_at = time.monotonic()
        self._path = path
        self._on_stop = on_stop
        self._on_resume = on_resume
        self._last = -1
        self._still_rounds = 0

    @property
    def stopped(self) -> bool:
        return self._still_rounds >= UNSUPERVISED_ROUNDS and read(self._path, int) == self._last

    def take(self) -> None:
        """Call it once in each round, four times a second."""
        last = self._last
        with suppress(OSError):  # no descriptor is free just now
            self._last = read(self._path, int)
        if self._last == last:
            self._still_rounds += 1
            if self._still_rounds == UNSUPERVISED_ROUNDS:
                self._on_stop()
            return
        if self._still_rounds >= UNSUPERVISED_ROUNDS:
            self._on_resume()
        self._still_rounds, self.seen_at = 0, time.monotonic()
