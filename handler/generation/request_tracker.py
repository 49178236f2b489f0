"""A worker's books on its requests, from which any of them can be resumed on any engine.

To resume is to submit the prompt and the tokens received so far. The engine is trusted for the next token and for
nothing else: positions and endings are checked here. This module has no socket, thread or clock.
"""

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
class TrackedRequest:
    request_id: str
    request: Submit  # its tokens grow as they arrive
    deliver: Callable[[Token | RequestError], None]
    ticket: int | None = None
    started: Started | None = None
    prompt_scores: PromptScores | None = None
    resumes: int = 0
    incomplete: int = 0
    resuming: bool = False


class RequestTracker:
    def __init__(self, max_resumes: int, on_incomplete: Callable[[str], None] = lambda reason: None) -> None:
        self._max_resumes = max_resumes
        self._on_incomplete = on_incomplete
        self._send: Callable[[Command], None] | None = None
        self._open: dict[TrackedRequest, None] = {}  # in order of arrival
        self._submitted: dict[int, TrackedRequest] = {}
        self._last_ticket = 0

    @property
    def connected(self) -> bool:
        return self._send is not None

    def open(self, entry: TrackedRequest) -> None:
        self._open[entry] = None
        self._submit(entry)

    def close(self, entry: TrackedRequest) -> None:
        self._open.pop(entry, None)
        self._withdraw(entry)

    def connect(self, send: Callable[[Command], None]) -> None:
        self._send = send
        for entry in self._open:
            self._submit(entry)

    def disconnect(self) -> None:
        self._send = None
        for entry in list(self._submitted.values()):
            self._resume(entry)

    def receive(self, event: Event) -> None:
        if isinstance(event, ActiveRequests):
            self._check_roll(event)
        elif (entry := self._submitted.get(event.ticket)) is None:
            return
        elif isinstance(event, Token):
            self._accept(entry, event)
        elif isinstance(event, Started):
            entry.started = entry.started or event
        elif isinstance(event, PromptScores):
            entry.prompt_scores = event
        elif isinstance(event, Failure):
            kind = ConstraintMissed if event.of_constraint else GenerationFailed
            self._fail(entry, kind(event.message))

    def _accept(self, entry: TrackedRequest, token: Token) -> None:
        request = entry.request
        if token.position < len(request.tokens):
            return
        if token.position > len(request.tokens):
            self._resume_incomplete(entry, "gap")
            return
        request.tokens.append(token.id)
        entry.resuming = False
        engine_ended = token.last
        token.last = token.id in request.stop_ids or len(request.tokens) == request.max_length
        entry.deliver(token)
        if token.last:
            self.close(entry)
        elif engine_ended:
            self._resume_incomplete(entry, "unfinished")

    def _check_roll(self, roll: ActiveRequests) -> None:
        held = set(roll.held)
        for ticket, entry in list(self._submitted.items()):
            if ticket <= roll.received and ticket not in held:
                self._resume_incomplete(entry, "starved" if ticket in roll.starved else "lost")

    def _resume_incomplete(self, entry: TrackedRequest, reason: str) -> None:
        entry.incomplete += 1
        generated = len(entry.request.tokens) - entry.request.prompt_length
        log.error("Incomplete generation", request_id=entry.request_id, reason=reason, generated_tokens=generated)
        self._on_incomplete(reason)
        if entry.incomplete >= MAX_INCOMPLETE:
            self._fail(entry, Incomplete(f"the engine left this request unfinished {entry.incomplete} times"))
        else:
            self._resume(entry)

    def _resume(self, entry: TrackedRequest) -> None:
        if entry.resumes >= self._max_resumes:
            self._fail(entry, Incomplete(f"interrupted again after {entry.resumes} resumes (MAINSTAY_MAX_RESUMES)"))
            return
        self._withdraw(entry)
        entry.resumes += 1
        entry.resuming = True
        self._submit(entry)

    def _submit(self, entry: TrackedRequest) -> None:
        if self._send is None:
            return
        entry.ticket = self._last_ticket = self._last_ticket + 1
        self._submitted[entry.ticket] = entry
        request = entry.request
        unscored = request.score_prompt and entry.prompt_scores is None
        self._send(
            msgspec.structs.replace(request, ticket=entry.ticket, tokens=request.tokens[:], score_prompt=unscored)
        )

    def _withdraw(self, entry: TrackedRequest) -> None:
        if entry.ticket is None:
            return
        if self._send:
            self._send(Cancel(entry.ticket))
        del self._submitted[entry.ticket]
        entry.ticket = None

    def _fail(self, entry: TrackedRequest, error: RequestError) -> None:
        self.close(entry)
        entry.deliver(error)
