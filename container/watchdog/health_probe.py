"""Proves an engine that takes no steps. Its loop may turn, and so look alive, while it can no longer serve."""

from mainstay.container.watchdog.monitor import Fault
from mainstay.container.watchdog.ports import Host, Probe
from mainstay.engine.protocol.heartbeat import Progress

# When requests have come and no step has followed, there is no waiting for the usual interval.
UNANSWERED_SECONDS = 1.0


class HealthProbe:
    def __init__(self, host: Host, interval_seconds: float, now: float) -> None:
        self._host = host
        self._interval_seconds = interval_seconds
        self._probe: Probe | None = None
        self._quiet_since = now
        self._at_last_step = Progress()

    def look(self, progress: Progress, now: float, limit_seconds: float) -> Fault | None:
        if progress.members or progress.steps != self._at_last_step.steps:
            self._quiet_since, self._at_last_step = now, progress
        quiet = now - self._quiet_since
        if self._probe is None:
            unanswered = progress.arrivals != self._at_last_step.arrivals
            if quiet >= self._interval_seconds or (unanswered and quiet >= UNANSWERED_SECONDS):
                self._probe, self._quiet_since = self._host.probe(), now
            return None
        passed = self._probe.passed()
        if passed is None and quiet <= limit_seconds:
            return None
        self.close()
        if passed:
            return None
        outcome = "was not answered" if passed is None else "failed"
        return Fault("probe", f"a one-token request {outcome}", self._quiet_since)

    def close(self) -> None:
        if self._probe:
            self._probe.close()
        self._probe = None
