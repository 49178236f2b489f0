"""One record of a batch, from its line to the line that answers it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from mainstay.handler.api.base import Dialect
from mainstay.handler.api.body import parse
from mainstay.handler.api.invocations import INVOCATIONS
from mainstay.handler.api.respond import as_request_error, recognize
from mainstay.handler.api.routes import PATH_VARIABLE, GenerationRoute, default_dialect, route_table
from mainstay.handler.errors import Dropped, NotFound, RequestError, Unavailable
from mainstay.handler.generation.context import RequestContext, callers_request_id
from mainstay.handler.protocol import batch_lines
from mainstay.handler.protocol.batch_lines import Record
from mainstay.handler.worker_state import WorkerState


class Call(NamedTuple):
    """The HTTP request that a body of records came in."""

    state: WorkerState
    id: str
    headers: Mapping[str, str]
    address: str
    is_disconnected: Callable[[], bool]

    def new_context(self, request_id: str, wake: Callable[[], None] | None = None) -> RequestContext:
        headers = {**self.headers, "x-request-id": request_id}
        return RequestContext(self.state, INVOCATIONS.path, headers, self.address, self.is_disconnected, wake)


class RecordRequest:
    """A record as a generation request of its own, with its own log line, that has no thread of its own.

    `start` and `advance` return its line once it has one. They raise only what ends the whole call.
    """

    def __init__(self, call: Call, index: int, data: bytes, wake: Callable[["RecordRequest"], None]) -> None:
        self.index = index
        self._record = Record({})
        self._unreadable: RequestError | None = None
        try:
            self._record = batch_lines.read(parse(data))
        except RequestError as error:
            self._unreadable = error
        custom_id = self._record.custom_id
        own_id = callers_request_id({"x-request-id": custom_id}) if isinstance(custom_id, str) else None
        self._context = call.new_context(own_id or f"{call.id}.{index + 1}", wake=partial(wake, self))
        self._dialect_class = default_dialect(call.state.settings)
        self._dialect: Dialect

    def start(self, slot: int) -> bytes | None:
        """Submit it in a concurrency slot, which it then owns."""
        context = self._context
        body = self._record.body
        try:
            context.admit(slot)
            if self._unreadable:
                raise self._unreadable
            self._dialect_class = _dialect_at(self._record.path) or recognize(context, body)
            self._dialect = self._dialect_class(context, body)
            self._dialect.stream = False
            context.describe(self._dialect.span_name, stream=False)
            context.choose_adapter(body)
            context.submit(self._dialect.requests())
            context.watch(listener=None)
        except Exception as caught:
            return self._failed(caught)
        return None

    def advance(self) -> bytes | None:
        """Do the work that it has woken its thread for."""
        context = self._context
        try:
            if not context.advance():
                return None
            line = self._record.line(self._dialect.reply(), 200, context.id)
        except Exception as caught:
            return self._failed(caught)
        context.end()
        return line

    def abort(self, error: RequestError) -> None:
        self._context.end(error)

    def _failed(self, caught: Exception) -> bytes:
        error = as_request_error(self._context, caught)
        reply, error.status = self._dialect_class.error(error)
        self._context.end(error)
        if isinstance(error, Unavailable | Dropped):  # no fault of the record's, so SageMaker is to send it again
            raise error
        return self._record.line(reply, error.status, self._context.id, str(error))


def _dialect_at(path: str | None) -> type[Dialect] | None:
    """Return the dialect of the route that a record names, or None if its body is to choose."""
    if path is None:
        return None
    generating = (route for route in route_table() if isinstance(route, GenerationRoute))
    routes = (route for route in generating if not PATH_VARIABLE.search(route.path))
    unstreamed = {route.path: route.dialect for route in routes if not route.dialect or route.dialect.reply_type}
    if path not in unstreamed:
        raise NotFound(f"`url` must be one of {', '.join(sorted(unstreamed))}")
    return unstreamed[path]
