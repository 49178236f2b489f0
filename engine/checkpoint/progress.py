"""Logs a download's progress."""

import io
import time
from typing import Any

import structlog
from tqdm.auto import tqdm

log = structlog.get_logger(target="fetch")

_LEAST_LOGGED_MIB = 16
_INTERVAL_SECONDS = 0.2


class Meter(tqdm):  # type: ignore[type-arg]
    """A tqdm that writes to the log, which draws the bar where there is a terminal."""

    _next_report = 0.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)  # the Hub's library may pass one, which tqdm refuses
        kwargs.update(disable=False, file=io.StringIO())
        super().__init__(*args, **kwargs)

    def display(self, *args: Any, **kwargs: Any) -> None:
        total_mib = int(self.total or 0) >> 20
        if self.unit == "B" and total_mib >= _LEAST_LOGGED_MIB and time.monotonic() >= Meter._next_report:
            Meter._next_report = time.monotonic() + _INTERVAL_SECONDS
            log.info("Downloading", done=int(self.n) >> 20, total=total_mib, unit="MiB")
