"""Decides when a heal takes the cold path: it drops the kept memory, and recomputes every request.

Checksums show whether a page has changed. They cannot show a GPU's bad memory, a page that was computed wrongly, or
that the kept memory is itself what the host has no room for.
"""

from collections.abc import Callable

from mainstay.container.watchdog.monitor import Fault
from mainstay.engine.protocol.heartbeat import Progress

RECENT_STEPS = 32
RECENT_SECONDS = 30.0  # a large process may take this long to end, once the kernel has killed it
POLL_SECONDS = 1.0


class ColdPath:
    """`oom_kills` counts the processes that the kernel has killed for lack of memory."""

    def __init__(self, oom_kills: Callable[[], int]) -> None:
        self._read_oom_kills = oom_kills
        self._oom_kills = oom_kills()
        self._last_oom_kill_at = float("-inf")
        self._next_poll_at = 0.0

    def tick(self, now: float) -> None:
        if now >= self._next_poll_at:
            self._poll(now)

    def reason(
        self, fault: Fault, progress: Progress, *, from_outside: bool, explained: bool, failures: int, now: float
    ) -> str | None:
        """Return why this failure calls for the cold path, or None. `failures` counts the unexplained ones in a row."""
        self._poll(now)
        if fault.cause == "crash" and from_outside and now - self._last_oom_kill_at < RECENT_SECONDS:
            return "the container ran out of memory"
        if explained:
            return None
        if fault.cause == "device":
            return "the GPU reported a fault"
        if progress.nan_step and progress.steps - progress.nan_step < RECENT_STEPS:
            return "logits were not finite shortly before"
        return "engines keep failing" if failures > 1 else None

    def _poll(self, now: float) -> None:
        self._next_poll_at = now + POLL_SECONDS
        oom_kills = self._read_oom_kills()
        if oom_kills > self._oom_kills:
            self._last_oom_kill_at = now
        self._oom_kills = oom_kills
