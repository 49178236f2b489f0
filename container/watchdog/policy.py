"""Keeps one engine serving and one standby behind it. Each tick moves what exists toward that.

An engine in trouble is asked for its stacks, killed, and waited for: its replacement may need its GPU memory.
"""

from dataclasses import dataclass

import structlog

from mainstay.container.config.settings import Settings
from mainstay.container.logs.json_logs import timestamp
from mainstay.container.watchdog import gpu_health
from mainstay.container.watchdog.health_probe import HealthProbe
from mainstay.container.watchdog.incidents import Incidents, of_process
from mainstay.container.watchdog.monitor import Fault, ProcessMonitor
from mainstay.container.watchdog.ports import Host, Watched
from mainstay.container.watchdog.quarantine import Quarantine
from mainstay.container.watchdog.timeouts import Timeouts
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Phase
from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.protocol.run_dir import Gpu, Incident, State

log = structlog.get_logger(target="watchdog")

# A longer gap between ticks means that we were not running either, so the rest of it is held against nobody.
MAX_TICK_SECONDS = 0.5
STACKS_SECONDS = 0.15
MIN_KILL_SECONDS = 10.0
KILL_FLOORS = 4
# An engine that did either has served, even if no request ended on it.
SOUND_STEPS = 32
SOUND_SECONDS = 60.0
MAX_BACKOFF_SECONDS = 30.0
ALL_BLAMED_SECONDS = 600.0


def backoff_seconds(failures: int) -> float:
    return 0.0 if failures < 3 else min(2.0 ** min(failures - 3, 16), MAX_BACKOFF_SECONDS)


@dataclass
class _Dying:
    engine: ProcessMonitor
    incident: Incident
    since: float


class Watchdog:
    def __init__(self, settings: Settings, host: Host, now: float, incidents: Incidents | None = None) -> None:
        self.patience = Timeouts(settings.hang_seconds, settings.load_seconds)
        self.incidents = incidents or Incidents()
        self.capacity: Capacity | None = None
        self.degraded: tuple[str, ...] = ()  # of the latest engine that was ready
        self.engine: ProcessMonitor | None = None
        self.standby: ProcessMonitor | None = None
        self.engines_started = 0
        self.gave_up = False
        self.failure: str | None = None
        self._settings = settings
        self._host = host
        self._suspects = Quarantine()
        self._prover: HealthProbe | None = None
        self._dying: _Dying | None = None
        self._unforked: Fault | None = None
        self._dismissed: list[Watched] = []
        self._monotonic = now
        self._now = 0.0  # time in which the watchdog itself was running
        self._paused_at = float("-inf")
        self._down_since = 0.0
        self._first_start_seconds = 0.0
        self._standby_seconds = 0.0
        self._failures = 0
        self._unserved_blames: list[float] = []
        self._standby_failures = 0
        self._next_engine = 0.0
        self._next_standby = 0.0

    @property
    def state(self) -> State:
        if self.gave_up:
            return "failed"
        if self._prover:
            return "ready"
        return "healing" if self.capacity else "starting"

    @property
    def standby_ready(self) -> bool:
        return self._settings.standby and self.standby is not None and self.standby.ready_at is not None

    def healthy(self, startup_seconds: float = 0.0) -> bool:
        """A short heal is better waited for than the container replaced. `startup_seconds` passed before we began."""
        if self.state != "healing":
            return self.state == "ready"
        allowed = 2 * (startup_seconds + self._first_start_seconds)
        return not backoff_seconds(self._failures) and self._now - self._down_since <= allowed

    def tick(self, now: float) -> None:
        gap, self._monotonic = now - self._monotonic, now
        self._now += min(gap, MAX_TICK_SECONDS)
        if gap > MAX_TICK_SECONDS:
            self._paused_at = self._now
        for step in (self._watch_engine, self._bury_engine, self._watch_cards, self._watch_standby, self._replace):
            if not self.gave_up:
                step()

    def _watch_engine(self) -> None:
        if (engine := self.engine) is None:
            return
        # A step that spans a pause measures the pause.
        trouble = engine.look(self._now, after_pause=self._now - self._paused_at < self.patience.floor)
        if trouble is None and engine.ready_at is not None:
            prover = self._prover or self._welcome(engine)
            trouble = prover.look(engine.progress, self._now, self.patience.floor)
        if engine.refused and self.capacity is None:
            self._give_up(None)
        elif trouble and engine.unborn:  # until it is forked, any trouble is the standby's
            self._unforked = trouble._replace(detail="it did not fork the engine that was ordered")
        elif trouble:
            self._condemn(engine, trouble)

    def _welcome(self, engine: ProcessMonitor) -> HealthProbe:
        capacity = engine.first.capacity()
        self.degraded = capacity.degraded
        if self.capacity is None:
            self.capacity = capacity
            self._first_start_seconds = self._now
        cold_seconds = 0.0 if self._settings.standby else self._standby_seconds
        own_seconds = max(self._now - engine.born - engine.progress.once_ms / 1000, 0.0)
        self.patience.restart_seconds = cold_seconds + own_seconds
        self.incidents.close("engine", self._now)
        self._prover = HealthProbe(self._host, self._settings.probe_seconds, self._now)
        return self._prover

    def _condemn(self, engine: ProcessMonitor, trouble: Fault) -> None:
        progress, from_outside = engine.progress, engine.ranks[trouble.rank or 0].halted
        members = [member for member in engine.first.heartbeat.members() if member.key]
        verdict = self._suspects.judge(members, engine.first.heartbeat.cleared(), self._monotonic, from_outside)
        pid = engine.ranks[trouble.rank or 0].pid
        incident = Incident(
            timestamp=timestamp(),
            cause=trouble.cause,
            detail=trouble.detail,
            engine_pid=pid,
            pid=pid,
            phase=Phase(progress.phase).name.lower(),
            requests=[f"{member.key:016x}" for member in members],
            blamed=[f"{verdict.blamed:016x}"] if verdict.blamed else [],
            stacks="",
            detect_ms=round((self._now - trouble.since) * 1000),
            rank=trouble.rank,
            gpus=[Gpu(rank, each.gpu) for rank, each in enumerate(engine.readings) if each.gpu],
        )
        if incident.gpus:
            self._host.inspect(incident.gpus)
        self.incidents.open("engine", incident, self._now)
        log.warning("Replacing the engine", reason=trouble.detail)
        for rank in engine.ranks:
            rank.ask_for_stacks()
        if self._prover:
            self._prover.close()
            self._down_since = self._now
        self.engine, self._prover, self._dying = None, None, _Dying(engine, incident, self._now)

        lasted = engine.ready_at is not None and self._now - engine.ready_at >= SOUND_SECONDS
        # One that was halted had no chance to do more, so any token shows that it worked.
        if progress.finished or progress.steps >= SOUND_STEPS or lasted or (from_outside and progress.tokens):
            self._failures, self._unserved_blames = 0, []
        if verdict.blamed:
            self._count_blame()
        elif not verdict.failed_alone:
            self._count_failure(trouble)

    def _count_blame(self) -> None:
        """One client's batch may hold many bad requests. Only if it goes on and on is the engine at fault."""
        blames, self._failures = self._unserved_blames, 0
        blames.append(self._now)
        if len(blames) >= self._settings.max_failures and self._now - blames[0] >= ALL_BLAMED_SECONDS:
            self._give_up(f"{len(blames)} requests in a row broke the engine, and none was served between")

    def _count_failure(self, trouble: Fault) -> None:
        self._failures += 1
        self._next_engine = self._now + backoff_seconds(self._failures)
        if self._failures >= self._settings.max_failures:
            self._give_up(f"the engine failed {self._failures} times in a row; the last time, {trouble.detail}")

    def _bury_engine(self) -> None:
        if (dying := self._dying) is None:
            return
        waited = self._now - dying.since
        dying.incident.stacks = dying.engine.stacks(dying.incident.rank)
        left = [rank for rank in dying.engine.ranks if not rank.ended]
        if not left:
            dying.engine.discard()
            self._dying = None
        elif waited > max(MIN_KILL_SECONDS, KILL_FLOORS * self.patience.floor):
            self._give_up(f"the engine (pid {left[0].pid}) is still there {waited:.0f} s after SIGKILL")
        elif waited >= STACKS_SECONDS or (waited and all(rank.stacks() for rank in left)):
            for rank in left:  # a stopped process cannot answer
                rank.kill()

    def _watch_cards(self) -> None:
        """NVML answers in its own time, so each tick of a heal looks again."""
        if reason := gpu_health.beyond_healing(self.incidents.unhealed("engine")):
            self._give_up(reason)

    def _watch_standby(self) -> None:
        for process in [each for each in self._dismissed if each.ended]:
            process.discard()
            self._dismissed.remove(process)
        if (standby := self.standby) is None:
            return
        trouble = standby.look(self._now, after_pause=False)
        if not trouble and self._unforked:
            trouble = self._unforked
            self._count_failure(trouble)
        self._unforked = None
        if standby.ready_at is not None:
            self._standby_seconds = standby.ready_at - standby.born
            self.incidents.close("standby", self._now)
        if standby.refused and self.capacity is None:
            self._give_up(None)
        elif trouble:
            self.incidents.open("standby", of_process("standby", standby.first, trouble, self._now), self._now)
            log.warning("Replacing the standby", reason=trouble.detail)
            self._dismiss_standby(standby)
            if self.engine and self.engine.unborn:
                self.engine.discard()
                self.engine, self.engines_started = None, self.engines_started - 1
            self._standby_failures = 1 if standby.ready_at is not None else self._standby_failures + 1
            self._next_standby = self._now + backoff_seconds(self._standby_failures)
            if self.engine is None and standby.ready_at is None:
                self._count_failure(trouble)
        elif not self._settings.standby and self._prover:
            self._dismiss_standby(standby)

    def _dismiss_standby(self, standby: ProcessMonitor) -> None:
        standby.first.kill()
        self._dismissed.append(standby.first)
        self.standby = None

    def _replace(self) -> None:
        if self.standby is None:
            due = self._now >= (self._next_standby if self.engine else self._next_engine)
            if due and (self._settings.standby or self.engine is None):
                process = self._host.start_standby(spare=self.engine is not None)
                self.standby = ProcessMonitor("standby", [process], self.patience, self._now)
        elif self.standby.ready_at is not None and not (self.engine or self._dying) and self._now >= self._next_engine:
            orders = RestartState(self.capacity, self._suspects.current, self._suspects.refused)
            self.engine = ProcessMonitor("engine", self._host.start_engine(orders), self.patience, self._now)
            self.engines_started += 1

    def _give_up(self, reason: str | None) -> None:
        """With no reason, a child has already given it."""
        self.gave_up, self.failure = True, reason
        if self._dying:
            self._dying.incident.stacks = self._dying.engine.stacks(self._dying.incident.rank)
        self.incidents.close_all()
        if reason:
            log.error(f"Giving up: {reason}")
