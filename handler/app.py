"""Builds the Flask app from the route table of `api/routes.py`."""

from functools import partial

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException

from mainstay.handler.api import sessions
from mainstay.handler.api.body import json_response
from mainstay.handler.api.invocations import INVOCATIONS, chosen_route
from mainstay.handler.api.respond import answer, generate
from mainstay.handler.api.routes import PATH_VARIABLE, GenerationRoute, Route, route_table
from mainstay.handler.batch.respond import transform
from mainstay.handler.errors import ErrorReply, RequestError
from mainstay.handler.http import auth
from mainstay.handler.observability.timing import CUSTOM_ATTRIBUTES
from mainstay.handler.worker_state import WorkerState


def create_app(state: WorkerState) -> Flask:
    app = Flask(__name__, static_folder=None)
    for route in route_table():
        if isinstance(route, GenerationRoute) and not route.is_on(state.settings):
            continue
        method = route.method if isinstance(route, Route) else "POST"
        view = partial(_invoke, state) if route is INVOCATIONS else partial(_serve, state, route)
        rule = PATH_VARIABLE.sub(r"<path:\1>", route.path)
        app.add_url_rule(rule, f"{method} {route.path}", view, methods=[method])
    app.register_error_handler(RequestError, _request_error)
    app.register_error_handler(HTTPException, _http_error)
    auth.allow_origins(app, state.settings.cors_allow_origin)
    return app


def _serve(state: WorkerState, route: Route | GenerationRoute, /, **variables: str) -> Response:
    """Serve a route. Either kind checks the key itself, to refuse in its dialect."""
    if isinstance(route, GenerationRoute):
        return generate(state, route.dialect)
    return answer(state, route, **variables)


def _invoke(state: WorkerState) -> Response:
    try:
        route = chosen_route(request.headers.get(CUSTOM_ATTRIBUTES, ""))
    except RequestError:
        auth.require_key(state.settings.api_key)  # the refusal lists the routes
        raise
    if state.settings.sagemaker_batch and route is INVOCATIONS:
        return transform(state)
    if sessions.is_involved(state.settings):
        return sessions.serve(state.settings, generate=partial(_serve, state, route))
    return _serve(state, route)


def _request_error(error: RequestError) -> Response:
    return json_response(ErrorReply(str(error), error.error_type), error.status)


def _http_error(error: HTTPException) -> Response:
    message = f"{error.name}: {request.method} {request.path}"
    error_type = error.name.lower().replace(" ", "_")
    response = json_response(ErrorReply(message, error_type), error.code or 500)
    response.headers.extend((name, value) for name, value in error.get_headers() if name == "Allow")
    return response
