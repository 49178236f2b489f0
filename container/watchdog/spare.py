"""Keeps a spare engine behind the serving one, where the first engine has made room for it."""

import structlog

from mainstay.container.watchdog.incidents import Incidents, process_incident
from mainstay.container.watchdog.interfaces import EngineHost, WatchedProcess
from mainstay.container.watchdog.monitor import Fault, ProcessMonitor
from mainstay.container.watchdog.timeouts import Timeouts, backoff_seconds
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Phase

log = structlog.get_logger(target="watchdog")

# A spare that has yet to be forked can only be killed with the standby, so it gets this long to appear.
FORK_SECONDS = 5.0


class SpareEngine:
    """A spare is an engine whose start pauses before its last stage. Its failures cost callers nothing."""

    def __init__(self, host: EngineHost, timeouts: Timeouts, incidents: Incidents, max_failures: int) -> None:
        self.monitor: ProcessMonitor | None = None
        self.dying: list[WatchedProcess] = []  # dismissed, and not reaped yet
        self.killed_at = 0.0
        self._host = host
        self._timeouts = timeouts
        self._incidents = incidents
        self._max_failures = max_failures
        self._is_ready = False
        self._failures = 0  # in a row
        self._next_at = 0.0

    @property
    def ready(self) -> bool:
        return self.monitor is not None and self._is_ready

    @property
    def is_in_between(self) -> bool:
        """Whether a spare is being forked or reaped. Then it can neither be promoted nor be left out of account."""
        return bool(self.dying) or (self.monitor is not None and self.monitor.not_forked)

    def check(self, now: float) -> None:
        self._kill_and_reap(now)
        if (monitor := self.monitor) is None:
            return
        if fault := monitor.check(now, after_pause=True):
            self._on_failure(monitor, fault, now)
        elif monitor.progress.phase == Phase.SPARE and not self._is_ready:
            self._is_ready = True
            self._failures = 0
            self._incidents.close("spare", now)

    def start_if_due(self, restart_state: RestartState, now: float) -> None:
        if self.monitor is None and not self.dying and now >= self._next_at and self._failures < self._max_failures:
            self.monitor = ProcessMonitor("engine", self._host.start_spare(restart_state), self._timeouts, now)
            self._is_ready = False

    def promote(self, restart_state: RestartState, now: float) -> ProcessMonitor | None:
        """Make the spare the engine, and return its monitor. One that is still starting has a head start."""
        monitor = self.monitor
        self.monitor = None
        self._failures = 0
        if monitor:
            self._host.promote(monitor.ranks, restart_state)
            monitor.started_at = now
        return monitor

    def dismiss(self, now: float) -> None:
        """Kill the spare, if there is one, so that it holds no kept memory."""
        if self.monitor:
            self.dying += self.monitor.ranks
            self.killed_at = now
            self.monitor = None
            self._kill_and_reap(now)

    def _kill_and_reap(self, now: float) -> None:
        for process in self.dying[:]:
            if process.ended:
                process.close()
                self.dying.remove(process)
            elif process.pid or now - self.killed_at > FORK_SECONDS:
                process.kill()

    def _on_failure(self, monitor: ProcessMonitor, fault: Fault, now: float) -> None:
        if not monitor.not_forked:  # or it is the standby that has failed
            incident = process_incident("spare", monitor.rank_at_fault(fault), fault, now)
            self._incidents.open("spare", incident, now)
        self._failures = self._max_failures if monitor.refused else self._failures + 1
        self._next_at = now + backoff_seconds(self._failures)
        if self._failures < self._max_failures:
            log.warning("Replacing the spare engine", reason=fault.detail)
        else:
            log.warning("There is no spare engine until after the next heal", reason=fault.detail)
            self._incidents.close("spare", recovered_at=None)
        self.dismiss(now)
