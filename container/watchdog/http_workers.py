"""The watchdog of the HTTP side: keeps the gunicorn workers alive, and the arbiter that forks them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import structlog

from mainstay.container.config.settings import Settings
from mainstay.container.watchdog.clock import MAX_TICK_SECONDS, RunningClock
from mainstay.container.watchdog.incidents import Incidents, new_incident, process_incident
from mainstay.container.watchdog.interfaces import HttpHost, WatchedProcess
from mainstay.container.watchdog.monitor import Fault
from mainstay.container.watchdog.timeouts import MIN_KILL_SECONDS, STACK_DUMP_SECONDS, backoff_seconds
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol.shared_files import Incident

log = structlog.get_logger(target="watchdog")

# How long a process may go without a heartbeat. One call that holds the GIL, such as the loading of a tokenizer,
# silences a sound worker. So one that is using a CPU gets longer.
IDLE_HANG_SECONDS = 4.0
BUSY_HANG_SECONDS = 20.0
BUSY_CPU_SECONDS = 0.05  # the least CPU time that counts as busy
RESTART_INTERVAL_SECONDS = 1.0  # the least time between two starts in one slot


class _HttpMonitor:
    """Detects a crash or a hang of one worker or arbiter, from its heartbeat and its CPU time."""

    def __init__(self, process: WatchedProcess, hang_seconds: float, start_seconds: float, now: float) -> None:
        self.process = process
        self.ready = False
        self._beats = 0
        self._idle_timeout = max(IDLE_HANG_SECONDS, hang_seconds)
        self._busy_timeout = max(BUSY_HANG_SECONDS, hang_seconds)
        self._start_timeout = start_seconds
        self._cpu_seconds = 0.0
        self._last_check_at = now
        self._last_beat_at = now
        self._last_active_at = now  # when it last beat or was busy

    def check(self, now: float) -> Fault | None:
        if ended := self.process.ended:
            return Fault("crash", ended, self._last_check_at)
        self._last_check_at = now
        progress = self.process.heartbeat.read()
        if progress.ready:
            self.ready = True
        if progress.beats != self._beats:
            self._beats = progress.beats
            self._last_beat_at = now
            self._last_active_at = now
        silent_seconds = now - self._last_beat_at
        if silent_seconds > MAX_TICK_SECONDS and self._was_busy():
            self._last_active_at = now
        timeout = self._busy_timeout if self.ready else self._start_timeout
        if silent_seconds > timeout or now - self._last_active_at > self._idle_timeout:
            return Fault("hang", f"no sign of life for {silent_seconds:.1f} s", self._last_beat_at)
        return None

    def _was_busy(self) -> bool:
        """Return whether it has been at work since the last time that this was so."""
        if self.process.killed_or_stopped:
            return False
        if not self.ready:  # its imports may be waiting for a slow disk
            return True
        if (cpu_seconds := self.process.cpu_seconds) < self._cpu_seconds + BUSY_CPU_SECONDS:
            return False
        self._cpu_seconds = cpu_seconds
        return True


@dataclass
class _FailedProcess:
    """A worker or arbiter that has failed, and has not been reaped yet."""

    process: WatchedProcess
    incident: Incident
    failed_at: float


class SupervisedProcess:
    """Keeps one worker, or the arbiter, running. A process that fails dumps its stacks, is killed, and is replaced."""

    def __init__(self, role: str, index: int, settings: Settings, host: HttpHost, incidents: Incidents) -> None:
        self.failure: str | None = None  # set while its processes keep failing to start
        self._role = role
        self._name = f"{role} {index}"
        self._settings = settings
        self._host = host
        self._incidents = incidents
        self._start: Callable[[], WatchedProcess]
        if role == "worker":
            self._start = partial(host.start_worker, index)
            self._start_seconds = BUSY_HANG_SECONDS
        else:
            self._start = host.start_arbiter
            self._start_seconds = settings.load_seconds
        # At most one of these two is set.
        self._monitor: _HttpMonitor | None = None
        self._failed: _FailedProcess | None = None
        self._failed_starts = 0
        self._next_start_at = 0.0

    @property
    def process(self) -> WatchedProcess | None:
        """The slot's process, even one that has failed and is not reaped yet."""
        holder = self._monitor or self._failed
        return holder.process if holder else None

    @property
    def pid(self) -> int:
        """The id of the slot's process, or 0 if there is none or it has failed."""
        return self._monitor.process.pid if self._monitor else 0

    @property
    def ready(self) -> bool:
        return self._monitor is not None and self._monitor.ready

    def tick(self, now: float, may_start: bool) -> None:
        if self._monitor:
            self._check(self._monitor, now)
        if self._failed:
            self._reap(self._failed, now)
        if self.process is None and may_start and now >= self._next_start_at:
            self._monitor = _HttpMonitor(self._start(), self._settings.hang_seconds, self._start_seconds, now)
            self._next_start_at = now + RESTART_INTERVAL_SECONDS

    def _check(self, monitor: _HttpMonitor, now: float) -> None:
        if fault := monitor.check(now):
            self._on_failure(monitor, fault, now)
        elif monitor.ready:
            self._failed_starts = 0
            self.failure = None
            self._incidents.close(self._name, now)

    def _on_failure(self, monitor: _HttpMonitor, fault: Fault, now: float) -> None:
        process = monitor.process
        self._monitor = None
        if not process.pid:  # it was never forked, so the incident is the arbiter's
            process.kill()
            process.close()
            return
        incident = process_incident(self._role, process, fault, now)
        self._incidents.open(self._name, incident, now)
        log.warning("Replacing gunicorn", reason=fault.detail, process=self._role, pid=process.pid)
        process.dump_stacks()
        self._failed = _FailedProcess(process, incident, failed_at=now)
        if not monitor.ready:
            self._failed_starts += 1
        if self._failed_starts >= self._settings.max_failures:
            self.failure = f"gunicorn failed to start {self._failed_starts} times; the last time, {fault.detail}"
            self._next_start_at = now + backoff_seconds(self._failed_starts)

    def _reap(self, failed: _FailedProcess, now: float) -> None:
        process = failed.process
        waited = now - failed.failed_at
        if process.ended:
            failed.incident.stacks = process.stacks()
            failed.incident.requests = self._host.log_lost_requests(process.pid)
            process.close()
            self._failed = None
        elif waited > MIN_KILL_SECONDS:  # its requests would count against the concurrency limit for ever
            raise StartError(f"Giving up: gunicorn (pid {process.pid}) is still there {waited:.0f} s after SIGKILL")
        elif waited >= STACK_DUMP_SECONDS:
            process.kill()


class HttpWatchdog:
    """Keeps a slot for the arbiter, and one for each worker."""

    def __init__(self, settings: Settings, workers: int, host: HttpHost, incidents: Incidents, now: float) -> None:
        self.arbiter = SupervisedProcess("arbiter", 0, settings, host, incidents)
        self.workers = [SupervisedProcess("worker", index, settings, host, incidents) for index in range(workers)]
        self._host = host
        self._incidents = incidents
        self._clock = RunningClock(now)
        self._was_ready = False

    @property
    def ready(self) -> bool:
        return all(slot.ready for slot in self.workers)

    def tick(self, now: float) -> None:
        """Check every process once, and act on what is found. Raises `StartError` to give up."""
        self._clock.advance(now)
        if (frozen_since := self._host.new_supervisor_freeze()) is not None:
            self._record_own_freeze(frozen_since, now)
        self.arbiter.tick(self._clock.now, may_start=True)
        for slot in self.workers:
            slot.tick(self._clock.now, may_start=self.arbiter.ready)
        self._was_ready = self._was_ready or self.ready
        serving = self._was_ready and any(slot.ready for slot in self.workers)
        for slot in (self.arbiter, *self.workers):
            if slot.failure and not serving:
                raise StartError(f"Giving up: {slot.failure}")

    def _record_own_freeze(self, frozen_since: float, now: float) -> None:
        """Add to `/status` a freeze of the supervisor, which the arbiter has detected and logged."""
        seconds = now - frozen_since
        fault = Fault("hang", f"it did not run for {seconds:.1f} s, while the workers did", frozen_since)
        incident = new_incident("supervisor", os.getpid(), fault, now)
        incident.recover_ms = 0
        incident.duration_ms = incident.detect_ms
        self._incidents.add(incident)
        log.warning("The supervisor is running again", frozen_seconds=round(seconds, 1))
