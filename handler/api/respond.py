"""Carries a generation request from its HTTP body to its HTTP reply. Every error becomes HTTP here."""

from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
import structlog
from flask import Response, request
from gunicorn.http.errors import ParseException

from mainstay.handler.api.base import Dialect, Json, parse, sse
from mainstay.handler.api.openai.chat import Chat
from mainstay.handler.api.openai.completion import Completion
from mainstay.handler.api.tgi import Compatible
from mainstay.handler.errors import Dropped, Invalid, Malformed, RequestError, SchemaError, TooLarge, Unsupported
from mainstay.handler.generation.context import Choice, RequestContext
from mainstay.handler.http.auth import require_key
from mainstay.handler.observability.timing import CUSTOM_ATTRIBUTES
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.worker_state import WorkerState

log = structlog.get_logger(target="handler")

_BY_KEY: dict[str, type[Dialect]] = {"inputs": Compatible, "messages": Chat, "prompt": Completion}
_ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "x-accel-buffering": "no"}


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, mimetype="application/json")


def read_body(limit: int) -> Json:
    """Whatever the content type says: SageMaker's SDK and LangChain both send JSON under other names."""
    rule = f"the body must be <= {limit} bytes (PAYLOAD_LIMIT)"
    if (request.content_length or 0) > limit:
        raise TooLarge(f"{rule}. Given: {request.content_length}")
    try:
        data = request.stream.read(limit + 1)
    except (OSError, ParseException) as error:
        raise Malformed("the body's chunks are malformed, or so small that they double its size") from error
    if len(data) > limit:
        raise TooLarge(rule)
    return parse(data)


def generate(service: WorkerState, kind: type[Dialect] | None) -> Response:
    """With no `kind`, the body's keys choose the dialect."""
    headers = {name.lower(): value for name, value in request.headers}
    call = RequestContext(
        service, request.path, headers, request.remote_addr or "", request.environ["gunicorn.socket"].has_left
    )
    dialect = None
    try:
        require_key(service.settings.api_key)
        body = read_body(service.settings.payload_limit)
        kind = kind or _choose(body)
        if request.headers.get(_ADAPTER_HEADER):
            raise Unsupported(_ADAPTER_HEADER, "no adapter is loaded, so merge it into the model")
        dialect = kind(call, body)
        call.describe(dialect.span, dialect.stream)
        call.admit()
        call.submit(dialect.asks())
        response = _Stream(call, dialect) if dialect.stream else _whole(call, dialect)
    except Exception as caught:
        details, status = _fail(call, kind or Compatible, caught)
        broke_a_rule = isinstance(caught, Invalid) and not isinstance(caught, SchemaError)
        if dialect and dialect.stream and dialect.refuses_inside_stream and broke_a_rule:
            response = Response(sse(details), headers=_STREAM_HEADERS)
        else:
            response = json_response(details, status)
        response.headers[CUSTOM_ATTRIBUTES] = f"request_id={call.id}"
    response.headers["x-request-id"] = call.id
    return response


def _choose(body: Json) -> type[Dialect]:
    for key, kind in _BY_KEY.items():
        if body.get(key) is not None:
            return kind
    raise Invalid("the body must have `inputs`, `messages` or `prompt`")


def _whole(call: RequestContext, dialect: Dialect) -> Response:
    call.follow(None)
    # Read as a stream, a body with no last line break makes SageMaker's and LangChain's iterators spin forever.
    body = msgspec.json.encode(dialect.reply()) + b"\n"
    response = Response(body, headers=call.headers(), content_type="application/json")
    call.end()
    return response


class _Stream(Response):
    """Uses WSGI's `write` and no iterator, so that events can be written by whichever thread has the tokens."""

    _write: Callable[[bytes], object]

    def __init__(self, call: RequestContext, dialect: Dialect) -> None:
        super().__init__(headers=call.headers() | _STREAM_HEADERS)
        self._call = call
        self._dialect = dialect
        self._events: list[bytes] = []

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        call, dialect = self._call, self._dialect
        try:
            self._write = start_response(self.status, self.headers.to_wsgi_list())
            call.follow(self)
            call.end()
        except Exception as caught:  # left to gunicorn, it would only cut the body short
            details, _ = _fail(call, type(dialect), caught)
            self._events.append(sse(details | {"timings": call.timings()}))
        return [b"".join([*self._events, dialect.terminator])]

    def add(self, run: Choice, piece: TokenOutput) -> None:
        self._events += map(sse, self._dialect.events(run, piece))

    def keep_alive(self) -> None:
        self._events.append(self._dialect.keep_alive)
        self.flush()

    def flush(self) -> None:
        events, self._events = self._events, []
        try:
            self._write(b"".join(events))
        except OSError:
            raise Dropped from None


def _fail(call: RequestContext, kind: type[Dialect], caught: Exception) -> tuple[Json, int]:
    if not isinstance(caught, RequestError):
        log.error("Unexpected error", request_id=call.id, exc_info=caught)
        caught = RequestError(f"Internal error; the log has it under the request id {call.id}")
    details, caught.status = kind.error(caught)  # the log has the dialect's status too
    call.end(caught)
    return details, caught.status
