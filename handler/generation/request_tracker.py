"""Tracks each open request's tokens, so that it can be resubmitted after an engine restart.

To resume is to submit the prompt and the tokens received so far. The engine is trusted for the next token and for
nothing else: positions and endings are checked here. This module has no socket or thread.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import structlog

from mainstay.engine.protocol.messages import (
    ActiveRequests,
    Cancel,
    Command,
    Event,
    Failure,
    Prefilled,
    PromptScores,
    Started,
    Submit,
    Token,
)
from mainstay.handler.errors import ConstraintMissed, GenerationFailed, Incomplete, RequestError

log = structlog.get_logger(target="handler")

# An engine that loses a request this often will go on losing it.
MAX_INCOMPLETE = 5


@dataclass(eq=False)
class TrackedChoice:
    """One request to the engine, over all the times that it is submitted."""

    request_id: str
    submit: Submit  # kept up to date, so that it can be sent again as it is
    deliver: Callable[[Token | RequestError], None]
    ticket: int | None = None  # names the current submission, so that an earlier one's events are ignored
    started: Started | None = None
    prompt_scores: PromptScores | None = None
    resumes: int = 0
    recomputed_tokens: int = 0
    incomplete: int = 0  # how often a living engine has dropped it
    resuming: bool = False  # no token has come since the last resume


class RequestTracker:
    """Submits a worker's open requests, checks the tokens that come back, and resumes what an engine drops."""

    def __init__(
        self,
        max_resumes: int,
        on_incomplete: Callable[[str], None] = lambda reason: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self._max_resumes = max_resumes
        self._on_incomplete = on_incomplete
        self._send: Callable[[Command], None] | None = None
        self._open: dict[TrackedChoice, None] = {}  # in order of arrival
        self._submitted: dict[int, TrackedChoice] = {}
        self._last_ticket = 0

    @property
    def connected(self) -> bool:
        return self._send is not None

    def open(self, tracked: TrackedChoice) -> None:
        self._open[tracked] = None
        self._submit(tracked)

    def extend(self, tracked: TrackedChoice, forced_ids: list[int], max_length: int) -> None:
        """Reopen a request that has reached its length, with a greater one. `forced_ids` count as its next tokens."""
        request = tracked.submit
        request.max_length = max_length
        for id in forced_ids:
            token = Token(ticket=0, position=len(request.tokens), id=id)
            self._accept_token(tracked, token)
            if token.last:
                return
        request.computed = 0  # no failure is to blame for what is computed again
        self.open(tracked)

    def close(self, tracked: TrackedChoice) -> None:
        self._open.pop(tracked, None)
        self._cancel(tracked)

    def connect(self, send: Callable[[Command], None]) -> None:
        """Submit every open request to a new engine. After a heal, this is the resume."""
        self._send = send
        for tracked in self._open:
            self._submit(tracked)

    def disconnect(self) -> None:
        """Count a resume for each request that the lost engine had. `connect` resubmits them."""
        self._send = None
        for tracked in list(self._submitted.values()):
            self._resume(tracked)

    def receive(self, event: Event) -> None:
        if isinstance(event, ActiveRequests):
            self._check_active(event)
        elif (tracked := self._submitted.get(event.ticket)) is None:
            return
        elif isinstance(event, Token):
            self._accept_token(tracked, event)
        elif isinstance(event, Started):
            self._on_started(tracked, event)
        elif isinstance(event, Prefilled):
            tracked.submit.computed = event.computed
            tracked.submit.prompt_logprobs += event.logprobs
            tracked.submit.prompt_top += event.top
        elif isinstance(event, PromptScores):
            tracked.prompt_scores = event
        elif isinstance(event, Failure):
            error_class = ConstraintMissed if event.of_constraint else GenerationFailed
            self._fail(tracked, error_class(event.message))

    def _on_started(self, tracked: TrackedChoice, started: Started) -> None:
        request = tracked.submit
        tracked.started = tracked.started or started
        tracked.recomputed_tokens += max(request.computed - started.cached_tokens, 0)
        request.computed = started.cached_tokens
        request.salts = started.salts

    def _accept_token(self, tracked: TrackedChoice, token: Token) -> None:
        request = tracked.submit
        if token.position < len(request.tokens):
            return
        if token.position > len(request.tokens):
            self._resume_incomplete(tracked, "gap")
            return
        request.tokens.append(token.id)
        request.computed = token.position
        request.last_token_at = self._clock()
        tracked.resuming = False
        engine_ended = token.last
        token.last = token.id in request.stop_ids or len(request.tokens) == request.max_length
        tracked.deliver(token)
        if token.last:
            self.close(tracked)
        elif engine_ended:
            self._resume_incomplete(tracked, "unfinished")

    def _check_active(self, active: ActiveRequests) -> None:
        """Resume each request that the engine has received and no longer holds."""
        held = set(active.held)
        for ticket, tracked in list(self._submitted.items()):
            if ticket <= active.received and ticket not in held:
                self._resume_incomplete(tracked, "starved" if ticket in active.starved else "lost")

    def _resume_incomplete(self, tracked: TrackedChoice, reason: str) -> None:
        tracked.incomplete += 1
        generated = len(tracked.submit.tokens) - tracked.submit.prompt_length
        log.error("Incomplete generation", request_id=tracked.request_id, reason=reason, generated_tokens=generated)
        self._on_incomplete(reason)
        if tracked.incomplete >= MAX_INCOMPLETE:
            self._fail(tracked, Incomplete(f"the engine left this request unfinished {tracked.incomplete} times"))
        else:
            self._resume(tracked)

    def _resume(self, tracked: TrackedChoice) -> None:
        if tracked.resumes >= self._max_resumes:
            self._fail(tracked, Incomplete(f"interrupted again after {tracked.resumes} resumes (MAINSTAY_MAX_RESUMES)"))
            return
        self._cancel(tracked)
        tracked.resumes += 1
        tracked.resuming = True
        self._submit(tracked)

    def _submit(self, tracked: TrackedChoice) -> None:
        if self._send is None:
            return
        self._last_ticket += 1
        tracked.ticket = self._last_ticket
        self._submitted[tracked.ticket] = tracked
        request = tracked.submit
        unscored = request.score_prompt and tracked.prompt_scores is None
        submission = msgspec.structs.replace(
            request,
            ticket=tracked.ticket,
            tokens=request.tokens[:],
            score_prompt=unscored,
            prompt_logprobs=request.prompt_logprobs[:] if unscored else [],
            prompt_top=request.prompt_top[:] if unscored else [],
        )
        self._send(submission)

    def _cancel(self, tracked: TrackedChoice) -> None:
        if tracked.ticket is None:
            return
        if self._send:
            self._send(Cancel(tracked.ticket))
        del self._submitted[tracked.ticket]
        tracked.ticket = None

    def _fail(self, tracked: TrackedChoice, error: RequestError) -> None:
        self.close(tracked)
        tracked.deliver(error)
