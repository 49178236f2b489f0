"""The OpenAPI description, built from the route table and from the types that read bodies and build replies."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from flask import Response

from mainstay import VERSION
from mainstay.handler.api.body import Json, json_response
from mainstay.handler.api.routes import PATH_VARIABLE, GenerationRoute, Route, invocation_dialects, route_table
from mainstay.handler.errors import ErrorReply
from mainstay.handler.worker_state import WorkerState

_KEY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class _Operation(NamedTuple):
    """A route of either kind, with all the types that it may take and give."""

    method: str
    path: str
    summary: str
    needs_key: bool
    bodies: list[Any]
    replies: list[Any]
    errors: list[Any]
    streams: dict[str, list[Any]]  # the events, by the stream's content type
    takes_query: bool = False

    @property
    def types(self) -> list[Any]:
        events = [event for events in self.streams.values() for event in events]
        return [*self.bodies, *self.replies, *self.errors, *events]


def _distinct(types: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(filter(None, types)))


def _alternatives(types: Any) -> list[Any]:
    return _distinct(types if isinstance(types, tuple) else [types])


def _operation(route: Route | GenerationRoute, lmi_format: str | None) -> _Operation:
    if isinstance(route, Route):
        return _Operation(
            route.method,
            route.path,
            route.summary,
            route.needs_key,
            bodies=_alternatives(route.body_type),
            replies=_alternatives(route.reply_type),
            errors=_distinct([route.dialect and route.dialect.error_reply_type, ErrorReply]),
            streams={},
            takes_query=route.takes_query,
        )
    dialects = [route.dialect] if route.dialect else invocation_dialects(lmi_format)
    streams: dict[str, list[Any]] = {}
    for dialect in dialects:
        if dialect.event_types:
            streams.setdefault(dialect.stream_content_type, []).extend([*dialect.event_types, dialect.error_reply_type])
    return _Operation(
        "POST",
        route.path,
        route.summary,
        needs_key=True,
        bodies=_distinct(dialect.body_type for dialect in dialects),
        replies=_distinct(dialect.reply_type for dialect in dialects),
        # What is refused before it reaches a dialect, such as broken HTTP, gets an `ErrorReply` on any route.
        errors=_distinct([*(dialect.error_reply_type for dialect in dialects), ErrorReply]),
        streams={content_type: _distinct(events) for content_type, events in streams.items()},
    )


def _describe_operation(operation: _Operation, schemas: dict[Any, Json], has_key: bool) -> Json:
    def any_of(types: list[Any]) -> Json:
        options = [schemas[option] for option in types]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def as_json(types: list[Any]) -> Json:
        return {"application/json": {"schema": any_of(types)}} if types else {}

    content = {"text/plain": {}} if operation.replies == [str] else as_json(operation.replies)
    for content_type, events in operation.streams.items():
        content[content_type] = {"x-event-data": any_of(events)}  # OpenAPI 3.1 has no word for what an event holds
    responses = {
        "200": {"description": "Success", "content": content},
        "default": {"description": "An error", "content": as_json(operation.errors)},
    }
    description: Json = {"summary": operation.summary, "responses": responses}
    if operation.bodies:
        description["requestBody"] = {"required": not operation.takes_query, "content": as_json(operation.bodies)}
    if parameters := _parameters(operation, schemas):
        description["parameters"] = parameters
    if has_key and operation.needs_key:
        description["security"] = [{name: []} for name in _KEY_SCHEMES]
    return description


def _parameters(operation: _Operation, schemas: dict[Any, Json]) -> list[Json]:
    """Describe the path's variables, and the fields that may come in the query string."""
    names = PATH_VARIABLE.findall(operation.path)
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
    if operation.takes_query:  # OpenAPI spreads an object's fields over the query string
        parameters += [{"name": "fields", "in": "query", "schema": schemas[body]} for body in operation.bodies]
    return parameters


def _describe(state: WorkerState) -> Response:
    routes = [route for route in route_table() if route.is_on(state.settings)]
    operations = [_operation(route, state.settings.lmi_format) for route in routes]
    types = _distinct(used for operation in operations for used in operation.types)
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    has_key = state.settings.api_key is not None
    paths: dict[str, Json] = {}
    for operation in operations:
        methods = paths.setdefault(operation.path, {})
        methods[operation.method.lower()] = _describe_operation(operation, schemas, has_key)
    return json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": "Mainstay", "version": VERSION},
            "paths": paths,
            "components": {"schemas": components, "securitySchemes": _KEY_SCHEMES},
        }
    )


ROUTES = [Route("GET", "/openapi.json", "This description", _describe, reply_type=Json)]
