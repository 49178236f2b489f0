"""One generation request in an HTTP worker, from its arrival to its log line.

`api/respond.py` calls the four stages in the order in which they stand here: `admit`, `submit`, `wait` and `end`.

Three threads have a part. The engine client's thread puts tokens in the inbox. The request's own thread processes
tokens until every choice has had one, since a first token's events may hold a whole echoed prompt. Then it sleeps, and
the worker's dispatcher processes the rest. Only a check against a schema goes back to the request's thread, since it
may take long. Those two work under one lock, and only the request's thread calls `end`.

The records of a batch share one thread, which calls `watch` and `advance` in place of `wait`.
"""

import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from msgspec import structs

from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.protocol.messages import Capacity, Token
from mainstay.handler.adapters import choosing
from mainstay.handler.errors import STILL_LOADING, Dropped, Overloaded, RequestError, Unavailable
from mainstay.handler.generation import deadlines, reasoning_budget
from mainstay.handler.generation.choice import Choice, Timestamps, measure, one_per_prompt
from mainstay.handler.generation.report import RequestReport
from mainstay.handler.generation.request_tracker import TrackedChoice
from mainstay.handler.input import cache_scope
from mainstay.handler.input.request import GenerateRequest, ValidChoice
from mainstay.handler.input.validation import validate
from mainstay.handler.observability import timing
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.processor import OutputProcessor, TokenOutput
from mainstay.handler.output.schema_check import check_output
from mainstay.handler.protocol.shared_files import Status
from mainstay.handler.worker_state import WorkerState

KEEP_ALIVE_SECONDS = 15.0
MAX_TOKENS_PER_TASK = 64  # so that one request's backlog does not hold up the dispatcher

# An id goes into headers and into a `name=value;` list, so any other is replaced by one of ours.
_SAFE_ID = re.compile(r"[\w.:/@+-]{1,128}", re.ASCII)
_UNAVAILABLE = {
    "starting": STILL_LOADING,
    "draining": "The server is shutting down; send the request again",
    "failed": "The engine could not be healed and the server is stopping; send the request again",
}
_ABANDONED = "The engine has failed, and the supervisor that would replace it is not running; send the request again"


class StreamListener(Protocol):
    """Takes a streamed request's tokens as they come. None of its methods blocks."""

    def add(self, choice: Choice, output: TokenOutput) -> None: ...

    def flush(self) -> None: ...

    def keep_alive(self) -> None: ...


class RequestContext:
    """The state of one HTTP request: its choices, its concurrency slots and its timings. It ends exactly once."""

    capacity: Capacity  # set by `admit`

    def __init__(
        self,
        state: WorkerState,
        route: str,
        headers: Mapping[str, str],
        address: str,
        is_disconnected: Callable[[], bool],
        wake: Callable[[], None] | None = None,
    ) -> None:
        self.state = state
        self.headers = headers  # the request's, with names in lower case
        self.key = secrets.randbits(63) + 1  # callers may reuse an id, and the engine must tell requests apart
        self.id = callers_request_id(headers) or f"{self.key:016x}"
        self.choices: list[Choice] = []
        self.model = state.settings.model_names[0]  # what the reply calls the model: this, or its adapter's name

        self._route = route
        self._stream = False
        self._caller = cache_scope.identify(route, headers, address, state.settings)
        self._is_disconnected = is_disconnected

        self._adapter: Adapter | None = None
        self._adapter_hold = ExitStack()  # so that the request goes on, and resumes, if its adapter is removed

        self._slots: list[int] = []  # one for each choice that the engine has
        self._waiting: deque[Choice] = deque()  # the choices that have no slot yet

        self._inbox: deque[tuple[Choice, Token | RequestError]] = deque()
        self._unchecked: deque[tuple[Choice, TokenOutput]] = deque()  # last tokens, held until their output is valid
        self._listener: StreamListener | None = None
        self._lock = threading.Lock()
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # for the request's own thread
        self._wake = wake or partial(self._wakeups.put, None)
        self._on_dispatcher = False  # every choice has had its first token
        self._failure: Exception | None = None

        self._times = Timestamps(arrived=time.monotonic())
        self._last_token_time = self._times.arrived
        self._last_write_time = self._times.arrived
        self._report = RequestReport(state, self.id, self.key, route, headers)

    def describe(self, span: str, stream: bool) -> None:
        """Record what kind of request it is, once the dialect is known."""
        self._report.set_span(span)
        self._stream = stream

    # Stage 1: admit.

    def admit(self, slot: int | None = None) -> None:
        """Take one concurrency slot, or the given one that it has waited for. Or refuse the request with 503 or 429."""
        if slot is not None:
            self._slots.append(slot)
        status = self.state.status()
        if status.state in _UNAVAILABLE or status.capacity is None:
            raise _unavailable(status)
        self.capacity = status.capacity
        if slot is None:
            if (slot := self.state.limiter.acquire()) is None:
                raise Overloaded("Model is overloaded")
            self._slots.append(slot)

    # Stage 2: submit.

    def choose_adapter(self, body: Mapping[str, Any]) -> None:
        """Take the adapter that the headers or the body name, if any, for all of this request's prompts."""
        settings = self.state.settings
        base_names = (*settings.model_names, settings.model_id)
        if name := choosing.choose(self.headers, body, settings.adapter_names, *base_names):
            self._adapter = self._adapter_hold.enter_context(self.state.adapters.use(name))
            if not self._adapter:
                raise choosing.not_registered(self.headers.get(choosing.ALIAS_HEADER) or name)
            self.model = name
            self._report.set_adapter(name)

    def submit(self, requests: list[GenerateRequest]) -> None:
        """Validate and tokenize the prompts, and send the engine as many choices as there are slots for."""
        requests = [replace(request, adapter=self._adapter) for request in requests] if self._adapter else requests
        with self.state.images.loaded(requests, self.should_abort) as loaded:
            valid = validate(loaded, self.state.tokenizer, self.capacity, self.state.settings, self.should_abort)
        now = self._times.submitted = time.monotonic()
        self.choices = [self._new_choice(index, request, now) for index, request in enumerate(valid)]
        self._waiting.extend(self.choices)
        self._start_next_choice()
        self._start_choices_on_extra_slots()

    def should_abort(self) -> bool:
        """Return whether the caller has left while waiting to be tokenized. Raise at a deadline or a shutdown."""
        self._check_deadlines_and_server()
        return self._is_disconnected()

    def _new_choice(self, index: int, request: ValidChoice, now: float) -> Choice:
        settings = self.state.settings
        scope = cache_scope.scope(self._caller, request, self.key, settings.single_tenant)
        submit = request.to_submit(key=self.key + index, now=now, scope=scope, group=self.key)
        submit.max_length = reasoning_budget.first_max_length(request)
        tracked = TrackedChoice(self.id, submit, deliver=lambda item: self._deliver(choice, item))
        processor = OutputProcessor(request, self.state.tokenizer, settings.end_loops)
        choice = Choice(index, request, processor, tracked)
        return choice

    def _start_next_choice(self) -> None:
        self.state.engine.open(self._waiting.popleft().tracked)

    def _start_choices_on_extra_slots(self) -> None:
        while self._waiting and (slot := self.state.limiter.acquire_extra()) is not None:
            self._slots.append(slot)
            self._start_next_choice()

    # Stage 3: wait for the tokens.

    def wait(self, listener: StreamListener | None) -> None:
        """Block until every choice has finished, or raise what prevented that."""
        self.watch(listener)
        self._wakeups.get()
        while not self.advance():
            self._wakeups.get()

    def watch(self, listener: StreamListener | None) -> None:
        """Begin the periodic checks. From now on, each call of `wake` asks for one of `advance`."""
        self._listener = listener
        self.state.dispatcher.periodic.add(self._poll)

    def advance(self) -> bool:
        """Do the work of the request's own thread. Return whether every choice has finished, or raise what failed."""
        self._process_inbox()
        while self._unchecked and not self.stopped:
            self._check_and_pass_on(*self._unchecked.popleft())
        if not self.stopped:
            return False
        with self._lock:  # the dispatcher may still be writing the last token
            if self._failure:
                raise self._failure
        return True

    def _deliver(self, choice: Choice, item: Token | RequestError) -> None:
        """Take a token on the engine client's thread, and tell the thread that is to process it."""
        self._inbox.append((choice, item))
        if self._on_dispatcher:
            self.state.dispatcher.tasks.put(self._process_inbox)
        else:
            self._wake()

    def _process_inbox(self) -> None:
        if self._inbox:
            self._run_locked(self._process_tokens)

    def _process_tokens(self) -> None:
        """Detokenize what has arrived, and write it to the stream if there is one."""
        now = self._last_token_time = self._last_write_time = time.monotonic()
        for _ in range(min(len(self._inbox), MAX_TOKENS_PER_TASK)):  # each of the rest has a task coming
            choice, item = self._inbox.popleft()
            if choice.processor.finish_reason:  # the token was on its way when a stop string ended the choice
                continue
            if isinstance(item, RequestError):
                raise item
            self._times.first_token = self._times.first_token or now
            paused = reasoning_budget.is_pause(choice.request, item)
            output = choice.processor.add(structs.replace(item, last=False) if paused else item)
            if paused and not output.finish_reason:
                self.state.engine.extend(choice.tracked, *reasoning_budget.continuation(choice, self.state.tokenizer))
            if choice.processor.needs_check:
                self.state.engine.close(choice.tracked)
                self._unchecked.append((choice, output))
                self._wake()
            else:
                self._pass_on(choice, output)
        if self._listener:
            self._listener.flush()
        if not self._on_dispatcher:
            self._on_dispatcher = all(choice.outputs or choice.processor.finish_reason for choice in self.choices)

    def _pass_on(self, choice: Choice, output: TokenOutput) -> None:
        if output.finish_reason:
            self._finish_choice(choice)
        if self._listener:
            self._listener.add(choice, output)

    def _check_and_pass_on(self, choice: Choice, last: TokenOutput) -> None:
        """Check a finished output against its schemas, without the lock, for which the dispatcher would wait."""
        miss = None
        try:
            check_output(choice.request.schemas, choice.processor.parts, self.should_abort)
        except Exception as error:
            miss = error

        def conclude() -> None:
            if miss:
                raise miss
            self._pass_on(choice, last)
            if self._listener:
                self._listener.flush()

        self._run_locked(conclude)

    def _finish_choice(self, choice: Choice) -> None:
        """Pass the choice's slot on to one that waits, or release it. With the last slot, the request stops."""
        self.state.engine.close(choice.tracked)
        if self._waiting:
            self._start_next_choice()
            return
        self.state.limiter.release(self._slots.pop())  # before the write, so that the caller's next request finds it
        if not self._slots:
            self._stop()

    def _poll(self) -> None:
        """Run on the dispatcher four times a second, whether or not tokens come."""
        if not self._lock.locked():  # or the dispatcher would wait for a long echo
            self._run_locked(self._periodic_checks)

    def _periodic_checks(self) -> None:
        if self._is_disconnected():
            raise Dropped
        self._check_deadlines_and_server()
        self._start_choices_on_extra_slots()
        now = time.monotonic()
        if self._listener and now - self._last_write_time >= KEEP_ALIVE_SECONDS:
            self._last_write_time = now
            self._listener.keep_alive()

    def _check_deadlines_and_server(self) -> None:
        now = time.monotonic()
        status = self.state.recent_status()
        if status.closing:
            raise _unavailable(status)
        if self._route == "/invocations" and not self.state.settings.sagemaker_batch:
            deadlines.check(
                self.state.settings,
                stream=self._stream,
                age=now - self._times.arrived,
                silence=0 if self._inbox else now - self._last_token_time,
                tokens=sum(len(choice.outputs) for choice in self.choices),
                healing=status.state == "healing" or any(choice.tracked.resuming for choice in self.choices),
            )
        if not status.healthy and self.state.abandoned():
            raise Unavailable(_ABANDONED)

    def _run_locked(self, work: Callable[[], None]) -> None:
        """Do work unless the request has stopped. An error stops it, and `wait` raises that on its own thread."""
        with self._lock:
            try:
                if not self.stopped:
                    work()
            except Exception as error:
                self._failure = error
                self._stop()

    # Stage 4: end.

    def end(self, error: RequestError | None = None) -> None:
        """Stop the request and report it. Call it after making the reply, so that a failure there logs no `Success`."""
        self.stop()
        self._adapter_hold.close()
        for choice in self.choices:
            if choice.request.pixels:
                choice.request.pixels.close()
        seconds = time.monotonic() - self._times.arrived
        if self.choices:
            self._report.ended(self.choices, self.timings(), self.capacity, error, seconds)
        else:
            self._report.refused(error, seconds)

    def stop(self) -> None:
        """Abort whatever the engine still runs for this request, and release its slots."""
        self.state.dispatcher.periodic.discard(self._poll)
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        self._times.stopped = self._times.stopped or time.monotonic()
        for choice in self.choices:
            self.state.engine.close(choice.tracked)
        while self._slots:
            self.state.limiter.release(self._slots.pop())
        self._wake()

    # For the reply, at any time after `submit`.

    @property
    def stopped(self) -> bool:
        """Whether no further token will be processed, so that the timings are final."""
        return self._times.stopped is not None

    def timings(self) -> Timings:
        return measure(self.choices, self._times, time.monotonic())

    def response_headers(self) -> dict[str, str]:
        prompts = [choice.request.params.prompt for choice in one_per_prompt(self.choices)]
        characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))
        timings = self.timings() if self.stopped else None
        return timing.headers(self.id, self.state.compute_type(self.capacity), characters, timings)


def callers_request_id(headers: Mapping[str, str]) -> str | None:
    given = headers.get("x-request-id") or headers.get("x-amzn-sagemaker-inference-id", "")
    return given if _SAFE_ID.fullmatch(given) else None


def _unavailable(status: Status) -> Unavailable:
    cause = f". The cause: {status.failure}" if status.failure else ""
    return Unavailable(_UNAVAILABLE[status.state] + cause)
