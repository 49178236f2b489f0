"""The health probe: a one-token request through the real queue of an engine that takes no steps.

A heartbeat is not enough, since the engine's loop may keep turning while it can no longer serve.
"""

from mainstay.container.watchdog.interfaces import EngineHost, ProbeRequest
from mainstay.container.watchdog.monitor import Fault
from mainstay.engine.protocol.heartbeat import Progress

# When requests have arrived and no step has followed, a probe is sent after this long, and not at the usual interval.
UNANSWERED_SECONDS = 1.0


class HealthProbe:
    """Probes one engine whenever it has been idle for `interval_seconds`."""

    def __init__(self, host: EngineHost, interval_seconds: float, now: float) -> None:
        self._host = host
        self._interval_seconds = interval_seconds
        self._request: ProbeRequest | None = None
        self._idle_since = now  # or since the request was sent
        self._at_last_step = Progress()

    def check(self, progress: Progress, now: float, timeout_seconds: float) -> Fault | None:
        """Send a probe if one is due, and return a fault if the one under way has failed or timed out."""
        if progress.members or progress.steps != self._at_last_step.steps:
            self._idle_since = now
            self._at_last_step = progress
        idle_seconds = now - self._idle_since
        if self._request is None:
            if self._is_due(progress, idle_seconds):
                self._request = self._host.send_probe()
                self._idle_since = now
            return None
        passed = self._request.passed()
        if passed is None and idle_seconds <= timeout_seconds:
            return None
        self.close()
        if passed:
            return None
        outcome = "was not answered" if passed is None else "failed"
        return Fault("probe", f"a one-token request {outcome}", self._idle_since)

    def close(self) -> None:
        if self._request:
            self._request.close()
        self._request = None

    def _is_due(self, progress: Progress, idle_seconds: float) -> bool:
        unanswered = progress.arrivals != self._at_last_step.arrivals
        return idle_seconds >= self._interval_seconds or (unanswered and idle_seconds >= UNANSWERED_SECONDS)
