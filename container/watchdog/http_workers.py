"""Keeps the workers and their arbiter alive, and finds out afterwards when the supervisor itself was frozen."""

import os
from collections.abc import Callable
from functools import partial

import structlog

from mainstay.container.config.settings import Settings
from mainstay.container.watchdog.incidents import Incidents, of_process, outside_engine
from mainstay.container.watchdog.monitor import Fault
from mainstay.container.watchdog.policy import MAX_TICK_SECONDS, MIN_KILL_SECONDS, STACKS_SECONDS, backoff_seconds
from mainstay.container.watchdog.ports import WebHost, WebProcess
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol.run_dir import UNSUPERVISED_ROUNDS, Incident

log = structlog.get_logger(target="watchdog")

# How long a process may show no sign of life. One call that holds the interpreter, such as the loading of a tokenizer,
# silences a sound worker. So one that is using a processor gets longer.
STILL_SECONDS = 4.0
BUSY_SECONDS = 20.0
BUSY_CPU_SECONDS = 0.05
RESTART_SECONDS = 1.0  # the least time between two starts for one post


class _Vigil:
    """Follows one worker or arbiter from look to look."""

    def __init__(self, process: WebProcess, settings: Settings, start_seconds: float, now: float) -> None:
        self.process = process
        self.beats = 0
        self.ready = False
        self._still_seconds = max(STILL_SECONDS, settings.hang_seconds)
        self._start_seconds = start_seconds
        self._cpu_seconds = 0.0
        self._last_look = self._last_beat = self._last_stir = now

    def look(self, now: float) -> Fault | None:
        last_look, self._last_look = self._last_look, now
        if how := self.process.ended:
            return Fault("crash", how, last_look)
        progress = self.process.heartbeat.read()
        self.ready = self.ready or bool(progress.ready)
        if progress.beats != self.beats:
            self.beats = progress.beats
            self._last_beat = self._last_stir = now
        silent = now - self._last_beat
        if silent > MAX_TICK_SECONDS and self._stirs():
            self._last_stir = now
        limit = max(BUSY_SECONDS, self._still_seconds) if self.ready else self._start_seconds
        if silent > limit or now - self._last_stir > self._still_seconds:
            return Fault("hang", f"no sign of life for {silent:.1f} s", self._last_beat)
        return None

    def _stirs(self) -> bool:
        if self.process.halted:
            return False
        if not self.ready:  # its imports may be waiting for a slow disk
            return True
        if (cpu_seconds := self.process.cpu_seconds) < self._cpu_seconds + BUSY_CPU_SECONDS:
            return False
        self._cpu_seconds = cpu_seconds
        return True


class Post:
    """A place for one worker or arbiter. A process in trouble is asked for its stacks, killed, and then replaced."""

    def __init__(self, role: str, seat: int, settings: Settings, host: WebHost, incidents: Incidents) -> None:
        self.vigil: _Vigil | None = None
        self.failure: str | None = None  # set while its processes keep failing to start
        self._role = role
        self._name = f"{role} {seat}"
        self._settings = settings
        self._host = host
        self._incidents = incidents
        self._start: Callable[[], WebProcess] = host.start_arbiter
        self._start_seconds = settings.load_seconds
        if role == "worker":
            self._start = partial(host.start_worker, seat)
            self._start_seconds = BUSY_SECONDS
        self._condemned_at: float | None = None
        self._incident: Incident | None = None
        self._failed_starts = 0
        self._next_start = 0.0

    @property
    def pid(self) -> int:
        """0 while the post is empty."""
        return self.vigil.process.pid if self.vigil and self._condemned_at is None else 0

    @property
    def ready(self) -> bool:
        return self.vigil is not None and self.vigil.ready and self._condemned_at is None

    @property
    def went_on_alone(self) -> bool:
        """Whether it made so many rounds since our last look that it took us for frozen. It beats once in each."""
        vigil = self.vigil
        return bool(vigil and self.ready and vigil.process.heartbeat.read().beats - vigil.beats > UNSUPERVISED_ROUNDS)

    def tick(self, now: float, may_start: bool) -> None:
        if self.vigil and self._condemned_at is None:
            self._watch(self.vigil, now)
        if self.vigil and self._condemned_at is not None:
            self._bury(self.vigil.process, now - self._condemned_at)
        if self.vigil is None and may_start and now >= self._next_start:
            self.vigil = _Vigil(self._start(), self._settings, self._start_seconds, now)
            self._next_start = now + RESTART_SECONDS

    def _watch(self, vigil: _Vigil, now: float) -> None:
        process = vigil.process
        if (trouble := vigil.look(now)) is None:
            if vigil.ready:
                self._failed_starts, self.failure = 0, None
                self._incidents.close(self._name, now)
            return
        if not process.pid:  # it was never forked, and that is the arbiter's trouble
            process.kill()
            process.discard()
            self.vigil = None
            return
        self._incident = of_process(self._role, process, trouble, now)
        self._incidents.open(self._name, self._incident, now)
        log.warning("Replacing gunicorn", reason=trouble.detail, process=self._role, pid=process.pid)
        process.ask_for_stacks()
        self._condemned_at = now
        if not vigil.ready:
            self._failed_starts += 1
        if self._failed_starts >= self._settings.max_failures:
            self.failure = f"gunicorn failed to start {self._failed_starts} times; the last time, {trouble.detail}"
            self._next_start = now + backoff_seconds(self._failed_starts)

    def _bury(self, process: WebProcess, waited: float) -> None:
        if process.ended:
            assert self._incident
            self._incident.stacks = process.stacks()
            self._incident.requests = self._host.log_lost_requests(process.pid)
            process.discard()
            self.vigil = self._condemned_at = None
        elif waited > MIN_KILL_SECONDS:  # it keeps its places
            raise StartError(f"Giving up: gunicorn (pid {process.pid}) is still there {waited:.0f} s after SIGKILL")
        elif waited >= STACKS_SECONDS:
            process.kill()


class HttpWatchdog:
    def __init__(self, settings: Settings, workers: int, host: WebHost, incidents: Incidents, now: float) -> None:
        self.arbiter = Post("arbiter", 0, settings, host, incidents)
        self.workers = [Post("worker", seat, settings, host, incidents) for seat in range(workers)]
        self._incidents = incidents
        self._was_ready = False
        self._monotonic = now
        self._now = 0.0  # time in which the supervisor itself was running, so a paused machine is no hang

    @property
    def ready(self) -> bool:
        return all(post.ready for post in self.workers)

    def tick(self, now: float) -> None:
        """Raises `StartError` when there is no use in going on."""
        gap, self._monotonic = now - self._monotonic, now
        self._now += min(gap, MAX_TICK_SECONDS)
        if gap > MAX_TICK_SECONDS and any(post.went_on_alone for post in self.workers):
            self._report_own_freeze(gap)
        self.arbiter.tick(self._now, may_start=True)
        for post in self.workers:
            post.tick(self._now, may_start=self.arbiter.ready)
        self._was_ready = self._was_ready or self.ready
        serving = self._was_ready and any(post.ready for post in self.workers)
        for post in (self.arbiter, *self.workers):
            if post.failure and not serving:
                raise StartError(f"Giving up: {post.failure}")

    def _report_own_freeze(self, seconds: float) -> None:
        trouble = Fault("hang", f"it did not run for {seconds:.1f} s, while the workers did", self._now - seconds)
        self._incidents.open("supervisor", outside_engine("supervisor", os.getpid(), trouble, self._now), self._now)
        self._incidents.close("supervisor", self._now, is_logged=self.arbiter.went_on_alone)
        log.warning("The supervisor is running again", frozen_seconds=round(seconds, 1))
