"""The real watchdog, engine, scheduler and request tracker on one thread, with a fake clock, processes and model."""

import heapq
from collections import deque
from itertools import count

import msgspec

from mainstay.container.config.settings import Settings
from mainstay.container.watchdog.policy import Watchdog
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase
from mainstay.engine.protocol.messages import Capacity, Failure, Submit, Token
from mainstay.handler.errors import RequestError
from mainstay.handler.generation.request_tracker import RequestTracker, TrackedChoice
from tests.engine.fakes import PLAIN, FakeMemory, audit, fake_engine

TICK = 0.1
ROWS = 8
CAPACITY = Capacity("cpu", "cpu", "float32", "fake", 4, 40, 16, 159, 160)


class Interrupted(BaseException):
    """The engine will never come back from this step."""


class Process:
    """A fake `WatchedProcess`: a standby, or an engine with one rank."""

    def __init__(self, world, start_seconds, restart_state=None):
        self.world = world
        self.restart_state = restart_state  # None in a standby
        self.heartbeat = Heartbeat(Heartbeat.blank(ROWS))
        self.pid = next(world.numbers)
        self.start_left = start_seconds
        self.ended = self.core = None
        self.frozen = self.unkillable = self.faulted = self.killed_or_stopped = False

    @property
    def running(self):
        return not (self.ended or self.frozen)

    def crash(self):
        self.ended = self.ended or "killed by SIGKILL"

    def freeze(self):
        self.frozen = True

    def kill(self):
        dismissed = self.restart_state is None and not self.world.settings.standby
        dismissed |= self is self.world.spare and self.world.watchdog.state != "ready"
        assert not self.running or self.faulted or dismissed, "the watchdog killed a healthy process"
        if not self.unkillable:
            self.crash()

    def capacity(self):
        return msgspec.structs.replace(CAPACITY, keeps_memory=True, has_spare=bool(self.world.settings.spare_engine))

    def dump_stacks(self):
        pass

    def stacks(self):
        return ""

    def close(self):
        assert self.ended or not self.pid
        self.crash()


class Connection:
    def __init__(self, world, on_event):
        self.number = next(world.numbers)
        self.on_event = on_event
        self.commands = deque()
        self.engine = None
        world.connections.append(self)


class Probe(Connection):
    def __init__(self, world):
        super().__init__(world, self._on_event)
        self.world, self.result = world, None
        self.commands.append(Submit(1, 0, 0, [0], 1, 2, since=world.now))
        world.probes += 1

    def _on_event(self, event):
        if isinstance(event, Token | Failure):
            self.result = isinstance(event, Token)

    def passed(self):
        return self.result

    def close(self):
        self.world.hang_up(self)


class Worker:
    """An HTTP worker: a request tracker, and its connection to the engine."""

    def __init__(self, world):
        self.world = world
        self.tracker = RequestTracker(world.settings.max_resumes, clock=lambda: world.now)
        self.connection = Connection(world, self._on_event)

    def reconnect(self):
        self.world.hang_up(self.connection)
        self.tracker.disconnect()
        self.connection = Connection(self.world, self._on_event)

    def _on_event(self, event):
        if not self.tracker.connected:
            self.tracker.connect(self.connection.commands.append)
        self.tracker.receive(event)


class Caller:
    def __init__(self, worker, request):
        self.request, self.received, self.left = request, [], False
        self.worker = worker
        submitted = msgspec.structs.replace(request, tokens=request.tokens[:], since=worker.world.now)
        self.entry = TrackedChoice(str(request.key), submitted, self._take)
        worker.tracker.open(self.entry)

    def _take(self, item):
        assert not self.done, "a request went on after it had ended"
        self.received.append(item)

    def leave(self):
        self.left = self.left or not self.done
        self.worker.tracker.close(self.entry)

    @property
    def error(self):
        return self.received[-1] if self.received and isinstance(self.received[-1], RequestError) else None

    @property
    def done(self):
        return bool(self.left or self.error or (self.received and self.received[-1].last))


class World:
    """One server. It is also its watchdog's `EngineHost`."""

    def __init__(
        self, standby_seconds=3.0, engine_seconds=0.3, token_seconds=0.002, layers=PLAIN, step_growth=1, **settings
    ):
        self.layers, self.step_growth = layers, step_growth
        self.settings = Settings(**settings)
        self.standby_seconds, self.engine_seconds, self.token_seconds = standby_seconds, engine_seconds, token_seconds
        self.now = 1000.0
        self.numbers = count(1)
        self.standby = self.engine = self.spare = None
        self.memory = None
        self.killed_for_memory = 0
        self.connections, self.callers, self.probes = [], [], 0
        self.workers = [Worker(self), Worker(self)]
        self.on_engine = lambda engine: None
        self.on_step = lambda rows: None
        self.on_interrupted = lambda runner, rows: None
        self.on_stepped = lambda engine: None
        self.in_transit = lambda events: events
        self._timers = []
        self._next_tick = self.now
        self.watchdog = Watchdog(self.settings, self, self.now)

    def start_standby(self, beside_engine):
        assert self.standby is None or self.standby.ended, "two standbys at once"
        self.standby = Process(self, self.standby_seconds)
        return self.standby

    def start_engine(self, restart_state):
        assert self.engine is None or self.engine.ended, "two engines at once"
        assert self.spare is None or self.spare.ended or not self.spare.pid, "a spare still holds the memory"
        self.engine = self._fork(restart_state)
        self.on_engine(self.engine)
        return [self.engine]

    def start_spare(self, restart_state):
        assert self.spare is None or self.spare.ended, "two spares at once"
        assert restart_state.trusts_memory, "a spare would drop the memory of the serving engine"
        self.spare = self._fork(restart_state)
        self.spare.heartbeat.set(is_spare=True)
        return [self.spare]

    def promote(self, spare, restart_state):
        assert self.engine.ended, "two engines at once"
        assert restart_state.trusts_memory, "a spare cannot take the cold path"
        [self.engine], self.spare = spare, None
        self.engine.restart_state = restart_state
        self.engine.heartbeat.set(is_spare=False)
        self.on_engine(self.engine)

    def _fork(self, restart_state):
        process = Process(self, self.engine_seconds, restart_state)
        if not self.standby.running:
            process.pid = 0  # never forked
            process.freeze()
        return process

    def oom_kills(self):
        return self.killed_for_memory

    def send_probe(self):
        return Probe(self)

    def call(self, request, worker=0):
        self.callers.append(Caller(self.workers[worker], request))
        return self.callers[-1]

    def after(self, seconds, action):
        heapq.heappush(self._timers, (self.now + seconds, next(self.numbers), action))

    def pause(self, seconds):
        """Nothing on the machine runs, but the clock does."""
        self.now += seconds

    def hang_up(self, connection):
        self.connections.remove(connection)
        if connection.engine and connection.engine.running:
            connection.engine.leaving.append(connection.number)

    def run(self, seconds=600.0, until=None):
        end = self.now + seconds
        while self.now < end and not self.watchdog.gave_up:
            if until and until():
                return
            if not self._step_engine():
                self._wait(TICK)
        assert until is None or until(), "it never happened"

    def settle(self):
        self.run(3600, lambda: not self._timers and self.ready and all(caller.done for caller in self.callers))

    @property
    def ready(self):
        return self.watchdog.state == "ready" and self.engine.running

    def _wait(self, seconds):
        """All that goes on while the engine is in a step, or idle."""
        while seconds > 0:
            spent = min(seconds, TICK)
            self.now, seconds = self.now + spent, seconds - spent
            for process in filter(None, (self.standby, self.engine, self.spare)):
                if process.running and (process is self.standby or process.core is None):
                    self._start(process, spent)
            while self._timers and self._timers[0][0] <= self.now:
                heapq.heappop(self._timers)[2]()
            for worker in self.workers:
                if worker.connection.engine and worker.connection.engine.ended:
                    worker.reconnect()
            if self.now >= self._next_tick:
                self._next_tick = self.now + TICK / 2
                self.watchdog.tick(self.now)

    def _start(self, process, spent):
        process.start_left -= spent
        if process.start_left > 0:
            return
        if process.heartbeat.read().is_spare:
            process.heartbeat.set(phase=Phase.SPARE)
            return
        process.heartbeat.set(phase=Phase.IDLE, ready=True)
        if process.restart_state:
            process.heartbeat.set(kept_cache=process.restart_state.trusts_memory)
            if not process.restart_state.trusts_memory:
                self.memory = FakeMemory(CAPACITY.pages, CAPACITY.page_tokens, self.layers)
            process.core = fake_engine(
                *(CAPACITY.pages, CAPACITY.page_tokens, CAPACITY.step_tokens, ROWS),
                process.restart_state,
                process.heartbeat,
                clock=lambda: self.now,
                overlap=self.settings.overlap,
                speculate=self.settings.speculate,
                memory=self.memory,
                prefix_caching=self.settings.prefix_caching,
                layers=self.layers,
                grown_step_tokens=self.step_growth * CAPACITY.step_tokens,
            )
            process.core.runner.before_step = lambda rows: self._step(process, rows)
            process.leaving = []

    def _step(self, engine, rows):
        self.on_step(rows)
        self._wait(self.token_seconds * (10 + sum(row.size for row in rows)))
        if not engine.running:
            self.on_interrupted(engine.core.runner, rows)
            raise Interrupted

    def _step_engine(self):
        engine = self.engine
        if not (engine and engine.running and engine.core):
            return False
        while engine.leaving:
            engine.core.disconnect(engine.leaving.pop())
        for connection in self.connections:
            if connection.engine is None:
                connection.engine = engine
                engine.core.connect(connection.number)
            while connection.commands and connection.engine is engine:
                engine.core.receive(connection.number, [connection.commands.popleft()])
        self._deliver(engine.core.take_events())
        try:
            outbox = engine.core.step()
        except Interrupted:
            return True
        audit(engine.core)
        self.on_stepped(engine)
        if not engine.running:
            return True
        self._deliver(outbox)
        return engine.core.busy

    def _deliver(self, outbox):
        for connection in self.connections[:]:
            for event in self.in_transit(outbox.get(connection.number, [])):
                connection.on_event(event)
