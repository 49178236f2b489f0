"""Carries a request from its HTTP body to its HTTP reply. All that goes on the wire is the dialect's."""

import secrets
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
import structlog
from flask import Response, request
from msgspec import Struct

from mainstay.handler.api.base import Dialect
from mainstay.handler.api.body import Json, json_response, read_body
from mainstay.handler.api.routes import Route, default_dialect, invocation_dialects, prompt_keys
from mainstay.handler.errors import Dropped, Invalid, RequestError, SchemaError
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext, callers_request_id
from mainstay.handler.http.auth import require_key
from mainstay.handler.http.connection import Connection
from mainstay.handler.observability.timing import CUSTOM_ATTRIBUTES
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.worker_state import WorkerState

log = structlog.get_logger(target="handler")

_LARGE_BYTES = 1 << 20


def generate(state: WorkerState, dialect_class: type[Dialect] | None) -> Response:
    """Serve one generation request. With no `dialect_class`, the body chooses one."""
    context = RequestContext(
        state,
        route=request.path,
        headers=request_headers(),
        address=request.remote_addr or "",
        is_disconnected=request.environ["gunicorn.socket"].is_disconnected,
    )
    dialect = None
    try:
        require_key(state.settings.api_key)
        body = read_body(state.settings.payload_limit)
        dialect_class = dialect_class or recognize(context, body)
        dialect = dialect_class(context, body)
        context.describe(dialect.span_name, dialect.stream)
        context.admit()
        context.choose_adapter(body)
        context.submit(dialect.requests())
        response = _StreamResponse(context, dialect) if dialect.stream else _whole_response(context, dialect)
    except Exception as caught:
        error = as_request_error(context, caught)
        dialect_class = dialect_class or default_dialect(state.settings)
        error_reply, error.status = dialect_class.error(error)  # the log has the dialect's status too
        context.end(error)
        response = _error_response(dialect, error, error_reply)
        response.headers[CUSTOM_ATTRIBUTES] = f"request_id={context.id}"
    return _with_request_id(response, context.id, dialect_class)


def answer(state: WorkerState, route: Route, /, **variables: str) -> Response:
    """Serve one request that generates nothing."""
    try:
        if route.needs_key:
            require_key(state.settings.api_key)
        response = route.view(state, **variables)
    except RequestError as error:
        response = json_response(*(route.dialect or Dialect).error(error))
    if route.dialect is None:
        return response
    request_id = callers_request_id(request_headers()) or secrets.token_hex(8)
    return _with_request_id(response, request_id, route.dialect)


def request_headers() -> dict[str, str]:
    return {name.lower(): value for name, value in request.headers}


def _with_request_id(response: Response, request_id: str, dialect_class: type[Dialect]) -> Response:
    response.headers["x-request-id"] = request_id
    response.headers[dialect_class.request_id_header] = request_id
    return response


def recognize(context: RequestContext, body: Json) -> type[Dialect]:
    for dialect_class in invocation_dialects(context.state.settings.lmi_format):
        if dialect_class.recognizes(context, body):
            return dialect_class
    *others, last = (f"`{key}`" for key in prompt_keys())
    raise Invalid(f"the body must have {', '.join(others)} or {last}")


def _whole_response(context: RequestContext, dialect: Dialect) -> Response:
    context.wait(listener=None)
    body = msgspec.json.encode(dialect.reply()) + dialect.end_of_reply()
    response = Response(body, headers=context.response_headers(), content_type="application/json")
    context.end()
    return response


class _StreamResponse(Response):
    """A streamed reply. It uses WSGI's `write` and no iterator, so that whichever thread has the tokens can write.

    Each event is a write and so an HTTP chunk of its own, since many clients parse whatever one read gives them.
    """

    _write: Callable[[bytes], object]
    _connection: Connection

    def __init__(self, context: RequestContext, dialect: Dialect) -> None:
        super().__init__(headers=context.response_headers() | _stream_headers(dialect))
        self._context = context
        self._dialect = dialect
        self._unsent: list[bytes] = []
        self._is_relayed = request.path == "/invocations"  # by SageMaker, which may make one part of what comes at once

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        self._connection = environ["gunicorn.socket"]
        try:
            self._write = start_response(self.status, self.headers.to_wsgi_list())
            self._context.wait(listener=self)
            self._context.end()
        except Exception as caught:  # left to gunicorn, it would only cut the body short
            error = as_request_error(self._context, caught)
            self._context.stop()  # which makes the timings final
            _, error.status = self._dialect.error(error)
            self._context.end(error)
            self._unsent += map(self._dialect.frame, self._dialect.failure_events(error, self._context.timings()))
        return [*self._unsent, self._dialect.end_of_stream]

    def add(self, choice: Choice, output: TokenOutput) -> None:
        self._unsent += map(self._dialect.frame, self._dialect.events(choice, output))

    def keep_alive(self) -> None:
        self._unsent.append(self._dialect.keep_alive)
        self.flush()

    def flush(self) -> None:
        events = self._unsent
        self._unsent = []
        # One send lets a worker that is behind catch up. Sent apart, large events would look like a caller's backlog.
        share_a_send = len(events) > 1 and (not self._is_relayed or sum(map(len, events)) > _LARGE_BYTES)
        try:
            with self._connection.corked() if share_a_send else nullcontext():
                for event in events:
                    self._write(event)
        except OSError:
            raise Dropped from None


def _stream_headers(dialect: Dialect) -> dict[str, str]:
    return {"Content-Type": dialect.stream_content_type, "Cache-Control": "no-cache", "x-accel-buffering": "no"}


def as_request_error(context: RequestContext, caught: Exception) -> RequestError:
    if isinstance(caught, RequestError):
        return caught
    log.error("Unexpected error", request_id=context.id, exc_info=caught)
    return RequestError(f"Internal error; the log has it under the request id {context.id}")


def _error_response(dialect: Dialect | None, error: RequestError, error_reply: Struct) -> Response:
    """Return the response to a request that failed before any of its reply was sent."""
    invalid_parameter = isinstance(error, Invalid) and not isinstance(error, SchemaError)
    if dialect and dialect.stream and dialect.refuses_inside_stream and invalid_parameter:
        return Response(dialect.frame(error_reply) + dialect.end_of_stream, headers=_stream_headers(dialect))
    return json_response(error_reply, error.status)
