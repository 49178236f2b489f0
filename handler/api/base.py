"""`Dialect`: what one wire format for generation provides, from its request body to its stream's framing."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from msgspec import UNSET, Struct, UnsetType

from mainstay.handler.api.body import Json
from mainstay.handler.errors import ErrorReply, RequestError
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.protocol.json_lines import one_line_json


class Reply(Struct, forbid_unknown_fields=True):
    """The base of reply bodies and their parts. Keys go out in the fields' order, and an `UNSET` one is left out."""


class Dialect(ABC):
    """One wire format. An instance serves one request: it maps the body in, and the output back out.

    By default it streams server-sent events (SSE), has TGI's error bodies, and serves only its own routes.
    """

    # The key of the body that holds the prompt. Setting it puts the dialect on `/invocations`: see `recognizes`.
    prompt_key: ClassVar[str] = ""
    priority: ClassVar[int] = 0  # where two dialects recognize a body, the higher takes it
    lmi_format: ClassVar[str | None] = None  # if set, it is on `/invocations` only where `--lmi-format` is that

    # The types that it reads and builds, for the OpenAPI description.
    body_type: ClassVar[Any]
    reply_type: ClassVar[Any] = None  # None if it always streams
    event_types: ClassVar[tuple[Any, ...]] = ()
    error_reply_type: ClassVar[Any] = ErrorReply

    # A stream's framing, together with `frame`.
    stream_content_type: ClassVar[str] = "text/event-stream"
    keep_alive: ClassVar[bytes] = b""  # sent while no token comes
    end_of_stream: ClassVar[bytes] = b""  # sent last, after an error too
    refuses_inside_stream: ClassVar[bool] = False  # an invalid parameter gives status 200 and an error event

    request_id_header: ClassVar[str] = "x-request-id"  # where its clients look; `x-request-id` is sent in any case

    span_name: str  # the request's name in the log and in traces

    def __init__(self, context: RequestContext, body: Json) -> None:
        self.context = context
        self.body = body
        self.stream = self.wants_stream()

    @classmethod
    def recognizes(cls, context: RequestContext, body: Json) -> bool:
        """Tell whether a body that was sent to `/invocations` is in this dialect."""
        return body.get(cls.prompt_key) is not None

    def wants_stream(self) -> bool:
        """Tell whether the body asks for a stream. It has not been validated yet."""
        return self.body.get("stream") is True

    @abstractmethod
    def requests(self) -> list[GenerateRequest]:
        """Validate the body, and return a request for each of its prompts."""

    @abstractmethod
    def reply(self) -> object:
        """Return the unstreamed reply, once all of `context.choices` have finished."""

    def end_of_reply(self) -> bytes:
        """Return what follows an unstreamed reply. With no line break, line iterators that stream it spin forever."""
        return b"\n"

    @abstractmethod
    def events(self, choice: Choice, output: TokenOutput) -> list[Any]:
        """Return the stream's events for one token. For the request's last token, `context.stopped` is true."""

    def failure_events(self, error: RequestError, timings: Timings) -> list[Struct]:
        """Return the events that end a stream which has failed, perhaps before its first token."""
        error_reply, _ = self.error(error, timings)
        return [error_reply]

    def frame(self, event: Struct) -> bytes:
        """Return the bytes that carry one event, or one error, in a stream."""
        return b"data: " + one_line_json(event) + b"\n\n"

    @staticmethod
    def error(error: RequestError, timings: Timings | UnsetType = UNSET) -> tuple[Struct, int]:
        """Return an error's body and HTTP status. `timings` is given where the error ends a stream."""
        return ErrorReply(str(error), error.error_type, timings), error.status
