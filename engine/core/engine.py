"""The engine's logic: commands in, one step at a time (plan, forward, sample, commit), events out.

It is handed its model and its clock, and touches neither a tensor nor a socket. With overlap, a step is planned and
its forward pass launched while the step before is still in flight, so the device never waits for the host.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol

import structlog

from mainstay.engine.core.scheduler import GrammarMatcher, Priority, ScheduledChunk, Scheduler, Sequence
from mainstay.engine.core.starvation import Starvation
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import BatchMember, Heartbeat, Phase
from mainstay.engine.protocol.messages import (
    ActiveRequests,
    Cancel,
    Command,
    Event,
    Failure,
    PromptScores,
    Started,
    Submit,
    Token,
)

log = structlog.get_logger(target="engine")

ROLL_CALL_SECONDS = 1.0
STEPS_BEFORE_REGROWTH = 200

NAN_MESSAGE = "the model's logits for this request were not finite, twice; --dtype bfloat16 or float32 has more range"
POISON_MESSAGE = "this request hung or crashed the engine each time it ran, so it and its repeats are refused for now"


class SampledToken(NamedTuple):
    id: int
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class StepOutput:
    """What one row of a step gave: zero or more tokens."""

    picks: list[SampledToken] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[tuple[tuple[int, float], ...]] = field(default_factory=list)
    finite: bool = True
    error: str = ""  # why its grammar cannot be followed further


class StepReport(NamedTuple):
    rows: int
    prefill: bool
    seconds: float
    succeeded: bool


class Runner(Protocol):
    """A model. `forward` and `sample` raise `MemoryError` for a step that is too large."""

    token_ids: int
    on_progress: Callable[[], None]  # to call after each piece of a step's sampling

    def work(self, rows: list[ScheduledChunk]) -> int:
        """The size of a step in tokens, counting attention as the tokens that would cost as much."""

    def forward(self, rows: list[ScheduledChunk]) -> Any:
        """A row that ends past its sequence's tokens takes the one that the latest `sample` is choosing."""

    def sample(self, rows: list[ScheduledChunk], forwarded: Any) -> Callable[[], list[StepOutput]]:
        """The result waits until the device has finished the step."""

    def clear(self, pages: list[int]) -> None: ...


@dataclass(slots=True)
class _Client:
    sequences: dict[int, Sequence] = field(default_factory=dict)
    received: int = 0


class _Step(NamedTuple):
    rows: list[ScheduledChunk]
    members: list[BatchMember]
    work: int
    began: float


def _member(row: ScheduledChunk) -> BatchMember:
    sequence, request = row.sequence, row.sequence.request
    ahead = len(sequence.guesses)
    return BatchMember(request.key, request.fingerprint, sequence.length + ahead, row.end + ahead, sequence.suspicion)


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        heartbeat: Heartbeat,
        orders: RestartState,
        clock: Callable[[], float],
        overlap: bool = False,
        compile_grammar: Callable[[Submit], Future[GrammarMatcher]] | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        runner.on_progress = heartbeat.beat
        self.heartbeat = heartbeat
        self.on_step: Callable[[StepReport], None] = lambda report: None
        self.busy = False
        self._overlap = overlap
        self._in_flight: tuple[_Step, Callable[[], list[StepOutput]]] | None = None
        self._landed_at = clock()
        self.compiling: dict[Sequence, Future[GrammarMatcher]] = {}  # these join the scheduler once they have a guide
        self._compile_grammar = compile_grammar
        self._refused = orders.refused
        self._suspects = dict(orders.suspects)
        self._clock = clock
        self._clients: dict[int, _Client] = {}
        self._outbox: defaultdict[int, list[Event]] = defaultdict(list)
        self._arrivals = count()
        self._starvation = Starvation(scheduler.pool)
        self._next_roll_call = clock() + ROLL_CALL_SECONDS
        self._full_step_tokens = scheduler.step_tokens
        self._steps_since_resize = 0

    def connect(self, client: int) -> None:
        self._clients[client] = _Client()
        self._outbox[client].append(ActiveRequests(0, [], []))

    def disconnect(self, client: int) -> None:
        for sequence in self._clients.pop(client).sequences.values():
            self._withdraw(sequence)
        self._outbox.pop(client, None)

    def receive(self, client: int, commands: list[Command]) -> None:
        for command in commands:
            if not isinstance(command, Cancel):
                self.submit(client, command)
            elif sequence := self._clients[client].sequences.get(command.ticket):
                self._drop(sequence)

    def submit(self, client: int, request: Submit) -> None:
        self._clients[client].received = request.ticket
        self.heartbeat.add("arrivals")
        self.heartbeat.beat()  # many long prompts may come in one message
        if objection := self._objection(request):
            self._outbox[client].append(Failure(request.ticket, objection))
            return
        sequence = Sequence(request, list(request.tokens), client, Priority(0, request.since, next(self._arrivals)))
        # A caller who gave up during a long heal sends the same request again, under a new key.
        alike = [key for key, suspect in self._suspects.items() if suspect.fingerprint == request.fingerprint]
        if alike:
            sequence.suspicion = request.key if request.key in alike else alike[0]
            sequence.alone_until = self._suspects[sequence.suspicion].length
            self._clear_if_past(sequence)
        self._clients[client].sequences[request.ticket] = sequence
        if request.grammar and self._compile_grammar:
            self.compiling[sequence] = self._compile_grammar(request)
        else:
            self.scheduler.add(sequence)

    def step(self) -> dict[int, list[Event]]:
        """Launch at most one step, and hand over what each client is to be told."""
        self.heartbeat.set(phase=Phase.PLAN)
        for sequence in [each for each, guide in self.compiling.items() if guide.done()]:
            sequence.guide = self.compiling.pop(sequence).result()
            self.scheduler.add(sequence)
        if self._in_flight and self.scheduler.may_guess():
            self._land()
        rows = self.scheduler.plan()
        self.busy = bool(rows or self._in_flight)
        if rows:
            self._show_load()
            self._launch(rows)
        else:
            self._land()
        if self._clock() >= self._next_roll_call:
            self._call_roll()
        self._show_load()
        if self._in_flight is None:
            self.heartbeat.set(phase=Phase.IDLE, members=0, work=0)
        outbox, self._outbox = self._outbox, defaultdict(list)
        return outbox

    def _objection(self, request: Submit) -> str | None:
        """The handler has checked all but the first of these. What slips through must still fail alone."""
        pool = self.scheduler.pool
        if self._refused.get(request.fingerprint, float("-inf")) > self._clock():
            return POISON_MESSAGE
        if not 0 < request.prompt_length <= len(request.tokens) < request.max_length:
            return "the request leaves nothing to generate from, or nothing to generate"
        if pool.pages_for(request.max_length) > pool.pages:
            return f"{request.max_length} tokens cannot fit a KV pool of {pool.pages * pool.page_tokens}"
        if request.grammar and not self._compile_grammar:
            return "this engine cannot follow a grammar"
        ids = [*request.tokens, *request.bias]
        if not 0 <= min(ids) <= max(ids) < self.runner.token_ids:
            return f"token ids must be >= 0 and < {self.runner.token_ids}"
        return None

    def _launch(self, rows: list[ScheduledChunk]) -> None:
        alone = rows[0].sequence.suspect
        if alone:  # so that a failure now can be nobody else's
            self._land()
            if not rows[0].sequence.pages:
                return
        step = _Step(rows, [_member(row) for row in rows], self.runner.work(rows), self._clock())
        self._starvation.saw(rows)
        for sequence, start, _ in rows:
            if not sequence.started:
                sequence.started = True
                self._tell(sequence, Started(sequence.request.ticket, step.began, start))
        self._show_steps(step)
        try:
            forwarded = self.runner.forward(rows)
            # Sampling comes after the step before has landed, so that penalties see every token.
            if self._in_flight:
                self._land()
                self._show_steps(step)
            self.heartbeat.set(phase=Phase.SAMPLE)
            self._in_flight = (step, self.runner.sample(rows, forwarded))
        except MemoryError:
            self._report(step, succeeded=False)
            if (tokens := sum(row.size + len(row.sequence.guesses) for row in rows)) == 1:
                raise
            self._resize_step(tokens // 2)
            log.warning("Out of memory: shrinking the step", step_tokens=self.scheduler.step_tokens)
            return
        self.scheduler.launch(rows)
        if alone or not self._overlap or any(row.sequence.guesses for row in rows):
            self._land()

    def _land(self) -> None:
        if self._in_flight is None:
            return
        (step, wait), self._in_flight = self._in_flight, None
        self.heartbeat.set(phase=Phase.DEVICE)
        outcomes = wait()
        seconds = self._report(step, succeeded=True)
        self.heartbeat.set(phase=Phase.COMMIT, last_work=step.work, last_microseconds=int(seconds * 1e6))
        self._commit([each for each in zip(step.rows, outcomes, strict=True) if self.scheduler.land(each[0])])
        self.heartbeat.add("steps")
        self._steps_since_resize += 1
        if self._steps_since_resize >= STEPS_BEFORE_REGROWTH:
            self._resize_step(min(self.scheduler.step_tokens * 2, self._full_step_tokens))

    def _show_steps(self, newest: _Step) -> None:
        """A device may report a fault of either step while we wait for the older."""
        if self._in_flight is None:
            self.heartbeat.set_batch(newest.members, newest.work)
            return
        older = self._in_flight[0]
        members = {member.key: member for member in older.members + newest.members}
        self.heartbeat.set_batch(list(members.values()), older.work + newest.work)

    def _report(self, step: _Step, succeeded: bool) -> float:
        """A step's time starts when the one before it has ended."""
        began, self._landed_at = max(step.began, self._landed_at), self._clock()
        seconds = self._landed_at - began
        self.on_step(StepReport(len(step.rows), any(row.size > 1 for row in step.rows), seconds, succeeded))
        return seconds

    def _resize_step(self, tokens: int) -> None:
        self.scheduler.step_tokens, self._steps_since_resize = tokens, 0

    def _commit(self, landed: list[tuple[ScheduledChunk, StepOutput]]) -> None:
        # Sound rows first: the remedy for the others preempts whoever shares their pages.
        for row, outcome in landed:
            if outcome.finite:
                self.scheduler.commit(row, len(outcome.picks))
                self._extend(row.sequence, outcome)
        if spoilt := [row.sequence for row, outcome in landed if not outcome.finite]:
            # Zeroed, because 0 x NaN is NaN: a mask would not keep it from the page's next holder.
            self.runner.clear(self.scheduler.evict(spoilt))
            for sequence in spoilt:
                self._retry_after_nan(sequence)

    def _extend(self, sequence: Sequence, outcome: StepOutput) -> None:
        request = sequence.request
        if outcome.error:
            self._tell(sequence, Failure(request.ticket, outcome.error, of_constraint=True))
            self._drop(sequence)
            return
        sequence.prompt_logprobs += outcome.prompt_logprobs
        sequence.prompt_top += outcome.prompt_top
        if outcome.prompt_logprobs and not sequence.unscored:
            self._tell(sequence, PromptScores(request.ticket, sequence.prompt_logprobs, list(sequence.prompt_top)))
        for pick in outcome.picks:
            position = len(sequence.tokens)
            sequence.tokens.append(pick.id)
            self._clear_if_past(sequence)
            last = pick.id in request.stop_ids or position + 1 == request.max_length
            self._tell(sequence, Token(request.ticket, position, pick.id, pick.logprob, pick.top, last))
            if request.key:  # a probe has none, and is no caller served
                self.heartbeat.add("finished" if last else "tokens")
            if last:
                self.scheduler.remember(sequence)
                self._drop(sequence)
                return

    def _clear_if_past(self, sequence: Sequence) -> None:
        if sequence.suspicion and not sequence.suspect:
            if self._suspects.pop(sequence.suspicion, None):
                self.heartbeat.add_cleared(sequence.suspicion)
            sequence.suspicion = 0

    def _retry_after_nan(self, sequence: Sequence) -> None:
        log.warning("Logits are not finite", key=f"{sequence.request.key:016x}", retrying=not sequence.had_nan)
        if sequence.had_nan:
            self._tell(sequence, Failure(sequence.request.ticket, NAN_MESSAGE))
            self._drop(sequence)
        sequence.had_nan = True

    def _call_roll(self) -> None:
        self._next_roll_call = self._clock() + ROLL_CALL_SECONDS
        held = (each for client in self._clients.values() for each in client.sequences.values())
        starved = self._starvation.find(each for each in held if each not in self.compiling)
        for sequence in starved:
            self._drop(sequence)
        for number, client in self._clients.items():
            tickets = [each.request.ticket for each in starved if each.client == number]
            self._outbox[number].append(ActiveRequests(client.received, list(client.sequences), tickets))

    def _drop(self, sequence: Sequence) -> None:
        del self._clients[sequence.client].sequences[sequence.request.ticket]
        self._withdraw(sequence)

    def _withdraw(self, sequence: Sequence) -> None:
        if compiling := self.compiling.pop(sequence, None):
            compiling.cancel()
        self.scheduler.remove(sequence)

    def _tell(self, sequence: Sequence, event: Event) -> None:
        self._outbox[sequence.client].append(event)

    def _show_load(self) -> None:
        pool = self.scheduler.pool
        self.heartbeat.set(running=len(self.scheduler.running), pages_used=pool.pages - pool.free)
