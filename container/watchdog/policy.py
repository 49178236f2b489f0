"""The watchdog: keeps one engine serving, with a standby behind it, and a spare engine where there is room for one.

Each tick moves what exists toward that. A heal takes several ticks, and the methods stand in its order:

1. `_check_engine` finds a fault: a crash, no heartbeat within the hang timeout, or a failed health probe.
2. `_on_failure` opens an incident, quarantines the requests of the failing step, counts the failure, and decides
   whether the kept memory is still to be trusted.
3. `_reap_engine` kills the engine and waits until it is gone, since its replacement takes over its memory.
4. `_start_engine` promotes the spare engine, or has the standby fork the replacement.
5. `_on_ready` closes the incident. Each HTTP worker reconnects and resumes its own requests.
6. `_check_resumption` logs the incident, once those run again.
"""

from dataclasses import dataclass

import structlog

from mainstay.container.config.settings import Settings
from mainstay.container.watchdog import gpu_health
from mainstay.container.watchdog.clock import RunningClock
from mainstay.container.watchdog.cold_path import ColdPath
from mainstay.container.watchdog.health_probe import HealthProbe
from mainstay.container.watchdog.incidents import Incidents, engine_incident, process_incident
from mainstay.container.watchdog.interfaces import EngineHost, WatchedProcess
from mainstay.container.watchdog.monitor import Fault, ProcessMonitor
from mainstay.container.watchdog.quarantine import Quarantine
from mainstay.container.watchdog.spare import SpareEngine
from mainstay.container.watchdog.timeouts import STACK_DUMP_SECONDS, Timeouts, backoff_seconds
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.protocol.shared_files import Incident, State

log = structlog.get_logger(target="watchdog")

# An engine that ran this many steps, or stayed ready this long, has served, even if no request ended on it.
SERVED_STEPS = 32
SERVED_SECONDS = 60.0
# If requests are blamed for this long and none is served, the fault is taken to be the engine's.
ALL_BLAMED_SECONDS = 600.0
# An incident is logged after this long even if a resumed request is still waiting for its turn.
MAX_RESUMPTION_SECONDS = 60.0


@dataclass
class _FailedEngine:
    """An engine that has failed, and has not been reaped yet."""

    monitor: ProcessMonitor
    incident: Incident
    failed_at: float

    def collect_stacks(self) -> None:
        self.incident.stacks = self.monitor.stacks(self.incident.rank)


class Watchdog:
    """Decides when the engine or the standby is restarted, and when to give up. `host` carries that out."""

    def __init__(self, settings: Settings, host: EngineHost, now: float, incidents: Incidents | None = None) -> None:
        self.incidents = incidents or Incidents()
        self.engine: ProcessMonitor | None = None
        self.standby: ProcessMonitor | None = None
        self.capacity: Capacity | None = None  # set when the first engine is ready
        self.degraded: tuple[str, ...] = ()  # of the latest engine that was ready
        self.engines_started = 0
        self.gave_up = False
        self.failure: str | None = None  # why it gave up

        self._settings = settings
        self._host = host
        self._clock = RunningClock(now)
        self._timeouts = Timeouts(settings.hang_seconds, settings.load_seconds)
        self._quarantine = Quarantine()
        self._cold_path = ColdPath(host.oom_kills)
        self.spare = SpareEngine(host, self._timeouts, self.incidents, settings.max_failures)

        self._health_probe: HealthProbe | None = None  # there is one exactly while the engine is ready
        self._failed_engine: _FailedEngine | None = None
        self._engine_failures = 0  # in a row, with nothing served between
        self._blame_times: list[float] = []  # since an engine last served
        self._next_engine_at = 0.0
        self._down_since = 0.0
        self._first_start_seconds = 0.0
        self._was_spare = False  # the latest engine
        self._trusts_memory = False  # from when an engine is ready on it, until a failure calls for the cold path

        self._killed_standbys: list[WatchedProcess] = []  # until they are reaped
        self._fork_fault: Fault | None = None
        self._standby_failures = 0
        self._next_standby_at = 0.0
        self._standby_start_seconds = 0.0

    @property
    def state(self) -> State:
        if self.gave_up:
            return "failed"
        if self._health_probe:
            return "ready"
        return "healing" if self.capacity else "starting"

    @property
    def standby_ready(self) -> bool:
        return self._settings.standby and self.standby is not None and self.standby.ready

    def healthy(self, fetch_seconds: float = 0.0) -> bool:
        """Return what `/ping` is to say. `fetch_seconds` is the part of the first start before the watchdog began.

        A heal counts as healthy while waiting for it is likely to be quicker than replacing the container.
        """
        if self.state != "healing":
            return self.state == "ready"
        if backoff_seconds(self._engine_failures):
            return False
        return self._now - self._down_since <= 2 * (fetch_seconds + self._first_start_seconds)

    def tick(self, now: float) -> None:
        """Check every process once, and act on what is found. `now` is from the monotonic clock."""
        self._clock.advance(now)
        self._cold_path.tick(self._now)
        for step in (
            self._check_engine,
            self._reap_engine,
            self._check_gpus,
            self._check_standby,
            self._check_spare,
            self._start_missing,
        ):
            if not self.gave_up:
                step()

    @property
    def _now(self) -> float:
        return self._clock.now

    # A heal

    def _check_engine(self) -> None:
        if (engine := self.engine) is None:
            return
        fault = engine.check(self._now, after_pause=self._clock.seconds_since_pause < self._timeouts.minimum)
        if fault is None and engine.ready:
            health_probe = self._health_probe or self._on_ready(engine)
            fault = health_probe.check(engine.progress, self._now, self._timeouts.minimum)
        self._check_resumption(engine, has_failed=fault is not None)
        if self._refused_first_start(engine):
            self._give_up(None)
        elif fault and engine.not_forked:  # then it is the standby that has failed
            self._fork_fault = fault._replace(detail="it did not fork the engine that was ordered")
        elif fault:
            self._on_failure(engine, fault)

    def _on_failure(self, engine: ProcessMonitor, fault: Fault) -> None:
        heartbeat = engine.leader.heartbeat
        requests = [member for member in heartbeat.members() if member.key]  # a health probe has no key
        from_outside = engine.rank_at_fault(fault).killed_or_stopped
        verdict = self._quarantine.record_failure(requests, heartbeat.cleared(), self._clock.monotonic, from_outside)

        incident = engine_incident(engine, fault, requests, verdict.blamed, self._now)
        if incident.gpus:
            self._host.query_nvml(incident.gpus)
        self.incidents.open("engine", incident, self._now)
        log.warning("Replacing the engine", reason=fault.detail)

        for rank in engine.ranks:
            rank.dump_stacks()
        if self._health_probe:
            self._health_probe.close()
            self._health_probe = None
            self._down_since = self._now
        self.engine = None
        self._failed_engine = _FailedEngine(engine, incident, failed_at=self._now)

        if self._has_served(engine, from_outside):
            self._engine_failures = 0
            self._blame_times = []
        if verdict.blamed:
            self._count_blame()
        elif not verdict.explained:
            self._count_failure(fault)
        if reason := self._cold_path.reason(
            fault,
            engine.progress,
            from_outside=from_outside,
            explained=verdict.explained,
            failures=self._engine_failures,
            now=self._now,
        ):
            self._distrust_memory(reason)

    def _distrust_memory(self, reason: str) -> None:
        if self._trusts_memory and self.capacity and self.capacity.keeps_memory:
            log.warning("Dropping the kept memory", reason=reason)
        self._trusts_memory = False
        self.spare.dismiss(self._now)

    def _reap_engine(self) -> None:
        if (failed := self._failed_engine) is None:
            return
        failed.collect_stacks()
        waited = self._now - failed.failed_at
        alive = [rank for rank in failed.monitor.ranks if not rank.ended]
        if not alive:
            failed.monitor.close()
            self._failed_engine = None
        elif waited > self._timeouts.for_kill():
            self._give_up(f"the engine (pid {alive[0].pid}) is still there {waited:.0f} s after SIGKILL")
        # The wait for stacks has a limit, since a stopped process dumps none.
        elif waited >= STACK_DUMP_SECONDS or (waited > 0 and all(rank.stacks() for rank in alive)):
            for rank in alive:
                rank.kill()

    def _start_missing(self) -> None:
        can_fork = self.standby is not None and self.standby.ready
        if self._engine_is_due() and (can_fork or self.spare.monitor):
            self._start_engine()
        elif can_fork and self._spare_is_wanted():
            self.spare.start_if_due(self._restart_state(), self._now)
        if self.standby is None and self._standby_is_due():
            self._start_standby()

    def _engine_is_due(self) -> bool:
        if self.engine or self._failed_engine or self.spare.is_in_between:
            return False
        return self._now >= self._next_engine_at

    def _start_engine(self) -> None:
        restart_state = self._restart_state()
        promoted = self.spare.promote(restart_state, self._now)
        self._was_spare = promoted is not None
        self.engine = promoted or ProcessMonitor(
            "engine", self._host.start_engine(restart_state), self._timeouts, self._now
        )
        self.engines_started += 1

    def _restart_state(self) -> RestartState:
        return RestartState(
            capacity=self.capacity,
            suspects=self._quarantine.suspects,
            poison_until=self._quarantine.poison_until,
            trusts_memory=self._trusts_memory,
            newest_cohort_first=self._quarantine.newest_cohort_first,
        )

    def _on_ready(self, engine: ProcessMonitor) -> HealthProbe:
        """Put an engine into service, and return its health probe."""
        capacity = engine.leader.capacity()
        self.degraded = capacity.degraded
        if self.capacity is None:
            self.capacity = capacity
            self._first_start_seconds = self._now
        if not self._was_spare:
            # A restart repeats this start, less what only the first engine does. With no standby it starts one, too.
            engine_seconds = max(self._now - engine.started_at - engine.progress.once_ms / 1000, 0.0)
            standby_seconds = 0.0 if self._settings.standby else self._standby_start_seconds
            self._timeouts.restart_seconds = standby_seconds + engine_seconds
        self._trusts_memory = True
        self.incidents.close("engine", self._now)
        self._health_probe = HealthProbe(self._host, self._settings.probe_seconds, self._now)
        return self._health_probe

    def _check_resumption(self, engine: ProcessMonitor, has_failed: bool) -> None:
        if not self.incidents.resuming or engine.ready_at is None:
            return
        if engine.progress.resumed or has_failed or self._now - engine.ready_at >= MAX_RESUMPTION_SECONDS:
            self.incidents.end_resumption(engine.progress, self._was_spare)

    # The spare engine

    def _check_spare(self) -> None:
        self.spare.check(self._now)
        self._timeouts.has_ready_spare = self.spare.ready
        waited = self._now - self.spare.killed_at
        if self.engine is None and self.spare.dying and waited > self._timeouts.for_kill():
            pid = self.spare.dying[0].pid
            self._give_up(f"the spare engine (pid {pid}) is still there {waited:.0f} s after SIGKILL")

    def _spare_is_wanted(self) -> bool:
        """Return whether to have a spare now. Its start would slow the requests that are being resumed."""
        return (
            self.state == "ready"
            and self.capacity is not None
            and self.capacity.has_spare
            and not self.incidents.resuming
        )

    # The standby

    def _check_standby(self) -> None:
        for process in [process for process in self._killed_standbys if process.ended]:
            process.close()
            self._killed_standbys.remove(process)
        if (standby := self.standby) is None:
            return
        fault = standby.check(self._now, after_pause=False)
        if fault is None and self._fork_fault:
            fault = self._fork_fault
            self._count_failure(fault)
        self._fork_fault = None
        if standby.ready:
            self._standby_start_seconds = standby.start_seconds
            self.incidents.close("standby", self._now)
        if self._refused_first_start(standby):
            self._give_up(None)
        elif fault:
            self._on_standby_failure(standby, fault)
        elif not self._settings.standby and self._health_probe:  # it was needed only to fork the engine
            self._kill_standby(standby)

    def _on_standby_failure(self, standby: ProcessMonitor, fault: Fault) -> None:
        self.incidents.open("standby", process_incident("standby", standby.leader, fault, self._now), self._now)
        log.warning("Replacing the standby", reason=fault.detail)
        self._kill_standby(standby)
        if self.engine and self.engine.not_forked:  # now it never will be
            self.engine.close()
            self.engine = None
            self.engines_started -= 1
        self._standby_failures = 1 if standby.ready else self._standby_failures + 1
        self._next_standby_at = self._now + backoff_seconds(self._standby_failures)
        if self.engine is None and not standby.ready:  # an engine's start has failed with it
            self._count_failure(fault)

    def _kill_standby(self, standby: ProcessMonitor) -> None:
        standby.leader.kill()
        self._killed_standbys.append(standby.leader)
        self.standby = None

    def _standby_is_due(self) -> bool:
        if self.engine is None:  # only a standby can fork one
            return self._now >= self._next_engine_at
        return self._settings.standby and self._now >= self._next_standby_at

    def _start_standby(self) -> None:
        process = self._host.start_standby(beside_engine=self.engine is not None)
        self.standby = ProcessMonitor("standby", [process], self._timeouts, self._now)

    # Backing off, and giving up

    def _has_served(self, engine: ProcessMonitor, from_outside: bool) -> bool:
        """Return whether an engine worked before it failed, which ends a run of failures."""
        progress = engine.progress
        if progress.finished or progress.steps >= SERVED_STEPS:
            return True
        if from_outside and progress.tokens:  # it had no chance to do more
            return True
        return engine.ready_at is not None and self._now - engine.ready_at >= SERVED_SECONDS

    def _count_failure(self, fault: Fault) -> None:
        self._engine_failures += 1
        self._next_engine_at = self._now + backoff_seconds(self._engine_failures)
        if self._engine_failures >= self._settings.max_failures:
            self._give_up(f"the engine failed {self._engine_failures} times in a row; the last time, {fault.detail}")

    def _count_blame(self) -> None:
        """Count a failure that a request was blamed for. The limit is looser: one client may send many such."""
        self._engine_failures = 0
        self._blame_times.append(self._now)
        blames = len(self._blame_times)
        if blames >= self._settings.max_failures and self._now - self._blame_times[0] >= ALL_BLAMED_SECONDS:
            self._give_up(f"{blames} requests in a row broke the engine, and none was served between")

    def _check_gpus(self) -> None:
        """Give up if a GPU needs a reset. NVML answers in its own time, so each tick of a heal checks again."""
        if reason := gpu_health.reason_to_give_up(self.incidents.unhealed("engine")):
            self._give_up(reason)

    def _refused_first_start(self, monitor: ProcessMonitor) -> bool:
        """Return whether it refused the model or the settings before any engine was ready. A retry would, too."""
        return monitor.refused and self.capacity is None

    def _give_up(self, reason: str | None) -> None:
        """Stop healing, so that the server exits. `reason` is None if a child process has logged it already."""
        self.gave_up = True
        self.failure = reason
        if self._failed_engine:
            self._failed_engine.collect_stacks()
        self.incidents.close_all()
        if reason:
            log.error(f"Giving up: {reason}")
