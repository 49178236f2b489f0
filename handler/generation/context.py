"""One request's life in a worker: it takes its places, waits for its tokens, and ends exactly once.

Its own thread takes the first token, whose events may hold a whole echoed prompt, and then sleeps until the end. The
courier takes the others. They take turns under one lock, and only its own thread reports the outcome.
"""

import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

import structlog

from mainstay.engine.protocol.messages import Capacity, Token
from mainstay.handler.errors import STILL_LOADING, Dropped, Overloaded, RequestError, Unavailable
from mainstay.handler.generation import deadlines
from mainstay.handler.generation.request_tracker import TrackedRequest
from mainstay.handler.input import cache_scope
from mainstay.handler.input.request import GenerateRequest, ValidRequest
from mainstay.handler.input.validation import validate
from mainstay.handler.observability import request_log, timing
from mainstay.handler.observability.timing import Timings, milliseconds
from mainstay.handler.output.processor import OutputProcessor, TokenOutput
from mainstay.handler.protocol.run_dir import Status
from mainstay.handler.worker_state import WorkerState

log = structlog.get_logger(target="handler")

KEEP_ALIVE_SECONDS = 15.0
TOKENS_A_TURN = 64

# It goes into headers and into a `name=value;` list, so any other id is replaced by one of ours.
_PLAIN_ID = re.compile(r"[\w.:/@+-]{1,128}", re.ASCII)
_REFUSALS = {
    "starting": STILL_LOADING,
    "draining": "The server is shutting down; send the request again",
    "failed": "The engine could not be healed and the server is stopping; send the request again",
}
_ABANDONED = "The engine has failed, and the supervisor that would replace it is not running; send the request again"


def _refusal(status: Status) -> Unavailable:
    cause = f". The cause: {status.failure}" if status.failure else ""
    return Unavailable(_REFUSALS[status.state] + cause)


@dataclass(eq=False)
class Choice:
    """One of a request's answers. The engine takes each for a request of its own."""

    index: int
    job: ValidRequest
    answer: OutputProcessor
    entry: TrackedRequest

    @property
    def cached_tokens(self) -> int:
        return min(self.entry.started.cached_tokens, len(self.job.prompt_ids)) if self.entry.started else 0


class Listener(Protocol):
    """A stream. None of these blocks."""

    def add(self, run: Choice, piece: TokenOutput) -> None: ...

    def flush(self) -> None: ...

    def keep_alive(self) -> None: ...


class RequestContext:
    capacity: Capacity  # set once it is admitted

    def __init__(
        self, service: WorkerState, route: str, headers: Mapping[str, str], address: str, has_left: Callable[[], bool]
    ) -> None:
        self.service = service
        self.key = secrets.randbits(63) + 1  # callers may reuse an id, and the engine must tell requests apart
        given_id = headers.get("x-request-id") or headers.get("x-amzn-sagemaker-inference-id", "")
        self.id = given_id if _PLAIN_ID.fullmatch(given_id) else f"{self.key:016x}"
        self.runs: list[Choice] = []
        self._names = {"request_id": self.id, "key": f"{self.key:016x}", "route": route}
        self._span = ""
        self._stream = False
        self._route = route
        self._headers = headers
        self._caller = cache_scope.identify(route, headers, address, service.settings)
        self._caller_left = has_left
        self._inbox: deque[tuple[Choice, Token | RequestError]] = deque()
        self._listener: Listener | None = None
        self._turn = threading.Lock()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._flowing = False
        self._failure: Exception | None = None
        self._places: list[int] = []  # one for each answer that the engine has
        self._waiting: deque[Choice] = deque()  # the answers that have no place yet
        self._arrived = self._last_token = self._last_sign = time.monotonic()
        self._submitted: float | None = None
        self._first_token: float | None = None
        self._stopped: float | None = None
        service.metrics.arrived.inc()
        self.describe("generate", stream=False)

    @property
    def stopped(self) -> bool:
        """No further token will be taken, and the timings are final."""
        return self._stopped is not None

    def describe(self, span: str, stream: bool) -> None:
        """Say what kind of request it is. From the first time on, it is logged even if this worker dies."""
        if span != self._span:
            self.service.supervision.open_request(self._names["key"], request_log.if_lost(span, **self._names))
        self._span, self._stream = span, stream

    def admit(self) -> None:
        status = self.service.status()
        if status.state in _REFUSALS or status.capacity is None:
            raise _refusal(status)
        self.capacity = status.capacity
        if (place := self.service.places.take()) is None:
            raise Overloaded("Model is overloaded")
        self._places.append(place)

    def has_left(self) -> bool:
        """For whatever waits before the request is submitted. It raises if the request must end for another reason."""
        self._check_limits()
        return self._caller_left()

    def submit(self, asks: list[GenerateRequest]) -> None:
        service = self.service
        jobs = validate(asks, service.vocabulary, self.capacity, service.settings, self.has_left)
        self._submitted = now = time.monotonic()
        self.runs = [self._run(index, job, now) for index, job in enumerate(jobs)]
        self._waiting.extend(self.runs)
        self._begin_next()
        self._borrow_places()

    def follow(self, listener: Listener | None) -> None:
        """Returns when every answer is whole, or raises what prevented that."""
        self._listener = listener
        self.service.courier.rounds.add(self._look_in)
        while not self.stopped:
            self._wake.get()
            self._take_tokens()
        self.service.courier.rounds.remove(self._look_in)
        with self._turn:  # the courier may still be writing the last piece
            if self._failure:
                raise self._failure

    def end(self, error: RequestError | None = None) -> None:
        """Call it once the reply has been made, so that `Success` is never logged for one that could not be."""
        with self._turn:
            self._stop()
        self._report(error, time.monotonic() - self._arrived)

    def timings(self) -> Timings:
        """Of a call that was submitted. A stage that it never reached takes no time, and a prompt counts once."""
        now, runs = self._stopped or time.monotonic(), self.runs
        submitted, generated = self._submitted or now, sum(len(run.answer.pieces) for run in runs)
        began = min([now, *(run.entry.started.at for run in runs if run.entry.started)])
        prompts = self._one_run_a_prompt()
        return Timings(
            total_ms=milliseconds(self._arrived, now),
            validation_ms=milliseconds(self._arrived, submitted),
            queue_ms=milliseconds(submitted, began),
            inference_ms=milliseconds(began, now),
            time_per_token_ms=round(milliseconds(began, now) / max(generated, 1), 3),
            first_token_ms=milliseconds(self._arrived, self._first_token or now),
            prompt_tokens=sum(len(run.job.prompt_ids) for run in prompts),
            generated_tokens=generated,
            cached_tokens=sum(run.cached_tokens for run in prompts),
            resumes=max(run.entry.resumes for run in runs),
            loop_period=max(run.answer.loop_period for run in runs),
        )

    def headers(self) -> dict[str, str]:
        prompts = [run.job.ask.prompt for run in self._one_run_a_prompt()]
        characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))
        timings = self.timings() if self.stopped else None
        return timing.headers(self.id, self.service.compute_type(self.capacity), characters, timings)

    def _one_run_a_prompt(self) -> list[Choice]:
        return self.runs[:: self.runs[0].job.ask.samples]

    def _begin_next(self) -> None:
        self.service.link.open(self._waiting.popleft().entry)

    def _borrow_places(self) -> None:
        while self._waiting and (place := self.service.places.borrow()) is not None:
            self._places.append(place)
            self._begin_next()

    def _run(self, index: int, job: ValidRequest, now: float) -> Choice:
        scope = cache_scope.scope(self._caller, job, self.key, self.service.settings.single_tenant)
        entry = TrackedRequest(
            self.id, job.submission(self.key + index, now, scope, self.key), lambda item: self._post(run, item)
        )
        run = Choice(index, job, OutputProcessor(job, self.service.vocabulary, self.service.settings.end_loops), entry)
        return run

    def _post(self, run: Choice, item: Token | RequestError) -> None:
        self._inbox.append((run, item))
        if self._flowing:
            self.service.courier.errands.put(self._take_tokens)
        else:
            self._wake.put(None)

    def _take_tokens(self) -> None:
        if self._inbox:
            self._in_turn(self._read_inbox)

    def _look_in(self) -> None:
        if not self._turn.locked():  # or the courier would wait for a long echo
            self._in_turn(self._check)

    def _in_turn(self, work: Callable[[], None]) -> None:
        with self._turn:
            try:
                if not self.stopped:
                    work()
            except Exception as caught:
                self._failure = caught
                self._stop()

    def _read_inbox(self) -> None:
        self._last_token = self._last_sign = time.monotonic()
        for _ in range(min(len(self._inbox), TOKENS_A_TURN)):  # each of the rest has a turn coming
            run, item = self._inbox.popleft()
            if run.answer.finish:  # it was on its way when a stop string ended the run
                continue
            if isinstance(item, RequestError):
                raise item
            self._first_token = self._first_token or self._last_token
            piece = run.answer.add(item)
            if piece.finish:
                self._finish(run)
            if self._listener:
                self._listener.add(run, piece)
        if self._listener:
            self._listener.flush()
        self._flowing = self._flowing or all(run.answer.pieces or run.answer.finish for run in self.runs)

    def _finish(self, run: Choice) -> None:
        self.service.link.close(run.entry)
        if self._waiting:
            self._begin_next()
            return
        self.service.places.give_back(self._places.pop())  # before the write, so that a next request finds it
        if not self._places:
            self._stop()

    def _stop(self) -> None:
        self._stopped = self._stopped or time.monotonic()
        for run in self.runs:
            self.service.link.close(run.entry)
        while self._places:
            self.service.places.give_back(self._places.pop())
        self._wake.put(None)

    def _check(self) -> None:
        if self._caller_left():
            raise Dropped
        self._check_limits()
        self._borrow_places()
        if self._listener and (now := time.monotonic()) - self._last_sign >= KEEP_ALIVE_SECONDS:
            self._last_sign = now
            self._listener.keep_alive()

    def _check_limits(self) -> None:
        now, status = time.monotonic(), self.service.recent_status()
        if status.closing:
            raise _refusal(status)
        if self._route == "/invocations":
            deadlines.check(
                self.service.settings,
                stream=self._stream,
                age=now - self._arrived,
                silence=0 if self._inbox else now - self._last_token,
                tokens=sum(len(run.answer.pieces) for run in self.runs),
                healing=status.state == "healing" or any(run.entry.resuming for run in self.runs),
            )
        if not status.healthy and self.service.abandoned():
            raise Unavailable(_ABANDONED)

    def _report(self, error: RequestError | None, seconds: float) -> None:
        service = self.service
        first, timings = (self.runs[0], self.timings()) if self.runs else (None, None)
        fields: dict[str, object] = dict(self._names)
        service.metrics.ended(timings, error)
        if first and timings:
            fields["answers"] = len(self.runs)
            if timings.loop_period:
                log.warning("Output repeats one cycle", request_id=self.id, loop_period=timings.loop_period)
            if error is None:
                service.metrics.succeeded(timings, first.job.max_new_tokens, self.capacity)
                fields["finish_reason"] = first.answer.finish
            if service.settings.log_text:
                fields |= {"prompt": first.job.ask.prompt, "output": first.answer.text}
        with service.supervision.ending_request(self._names["key"]):
            request_log.write(self._span, first.job if first else None, timings, error, **fields)
        if service.traces:
            service.traces.record(self._span, self._headers, seconds, timings, error, self._names)
