"""A download's progress."""

import io
import time
from typing import Any

import structlog
from tqdm.auto import tqdm

log = structlog.get_logger(target="fetch")


class Meter(tqdm):  # type: ignore[type-arg]
    """Reports bytes to the log, which draws the bar where there is a terminal."""

    _next_report = 0.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        kwargs.update(disable=False, file=io.StringIO())
        super().__init__(*args, **kwargs)

    def display(self, *args: Any, **kwargs: Any) -> None:
        total = int(self.total or 0) >> 20
        if self.unit == "B" and total >= 16 and time.monotonic() >= Meter._next_report:
            Meter._next_report = time.monotonic() + 0.2
            log.info("Downloading", done=int(self.n) >> 20, total=total, unit="MiB")
