"""A worker and its supervisor watch each other."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Protocol

from handler.status import UNSUPERVISED_ROUNDS, read


class Supervision(Protocol):
    """What a worker tells its supervisor."""

    def beat(self) -> None:
        """Show a sign of life."""

    def show_serving(self, serving: bool) -> None: ...

    def open_request(self, key: str, fields: dict[str, Any]) -> None:
        """Have the supervisor log this line if the worker dies before the request ends."""

    def ending_request(self, key: str) -> AbstractContextManager[None]:
        """The line that is logged inside this is the request's own, and takes the place of that one."""

    def log_directly(self, message: str) -> None:
        """Write an error to standard output without the supervisor's help."""


class Pulse:
    """Notices a frozen supervisor. It counts the worker's rounds and reads no clock, so a paused machine is none."""

    def __init__(self, path: Path, supervision: Supervision) -> None:
        self._path = path
        self._supervision = supervision
        self._last = -1
        self._still_rounds = 0

    @property
    def stopped(self) -> bool:
        return self._still_rounds >= UNSUPERVISED_ROUNDS and read(self._path, int) == self._last

    def take(self) -> None:
        """Call it once in each of the courier's rounds."""
        last = self._last
        with suppress(OSError):  # no descriptor is free just now
            self._last = read(self._path, int)
        self._still_rounds = self._still_rounds + 1 if self._last == last else 0
        if self._still_rounds == UNSUPERVISED_ROUNDS:
            self._supervision.log_directly("The supervisor is not running: nothing heals, and /ping answers 503")
