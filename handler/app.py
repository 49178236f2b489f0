"""Builds the Flask app from the route table of `api/routes.py`."""

from functools import partial

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException

from mainstay.handler.api.body import json_response
from mainstay.handler.api.respond import generate
from mainstay.handler.api.routes import PATH_VARIABLE, GenerationRoute, Route, route_table
from mainstay.handler.errors import ErrorReply, RequestError
from mainstay.handler.http import auth
from mainstay.handler.worker_state import WorkerState


def create_app(state: WorkerState) -> Flask:
    app = Flask(__name__, static_folder=None)
    for route in route_table():
        if isinstance(route, GenerationRoute):
            method = "POST"
            view = partial(generate, state, route.dialect)  # it checks the key itself, to refuse in its dialect
        else:
            method = route.method
            view = partial(_serve, state, route)
        rule = PATH_VARIABLE.sub(r"<path:\1>", route.path)
        app.add_url_rule(rule, f"{method} {route.path}", view, methods=[method])
    app.register_error_handler(RequestError, _request_error)
    app.register_error_handler(HTTPException, _http_error)
    auth.allow_origins(app, state.settings.cors_allow_origin)
    return app


def _serve(state: WorkerState, route: Route, /, **variables: str) -> Response:
    if route.needs_key:
        auth.require_key(state.settings.api_key)
    return route.view(state, **variables)


def _request_error(error: RequestError) -> Response:
    return json_response(ErrorReply(str(error), error.error_type), error.status)


def _http_error(error: HTTPException) -> Response:
    message = f"{error.name}: {request.method} {request.path}"
    error_type = error.name.lower().replace(" ", "_")
    response = json_response(ErrorReply(message, error_type), error.code or 500)
    response.headers.extend((name, value) for name, value in error.get_headers() if name == "Allow")
    return response
