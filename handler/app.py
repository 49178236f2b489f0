"""The routes."""

from collections.abc import Callable
from functools import partial

from flask import Flask, Response, request
from msgspec import Raw, structs
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from werkzeug.exceptions import HTTPException

from mainstay import VERSION
from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.api import openapi, tgi
from mainstay.handler.api.base import Dialect
from mainstay.handler.api.openai import base
from mainstay.handler.api.openai.chat import Chat, ChatBody, prompt_for
from mainstay.handler.api.openai.completion import Completion
from mainstay.handler.api.respond import generate, json_response, read_body
from mainstay.handler.errors import STILL_LOADING, RequestError, Unavailable
from mainstay.handler.http import auth
from mainstay.handler.observability import metrics
from mainstay.handler.protocol.run_dir import Incident, Status, read
from mainstay.handler.worker_state import WorkerState

_GENERATION: dict[str, type[Dialect] | None] = {
    "/invocations": None,
    "/": tgi.Compatible,
    "/generate": tgi.Generate,
    "/generate_stream": tgi.GenerateStream,
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
}


def create_app(service: WorkerState) -> Flask:
    app = Flask(__name__, static_folder=None)
    for path, dialect in _GENERATION.items():
        app.add_url_rule(path, f"generate {path}", partial(generate, service, dialect), methods=["POST"])
    for path, view, methods in (
        ("/ping", _ping, ["GET", "POST"]),
        ("/health", _ping, ["GET"]),
        ("/", _ping, ["GET"]),
        ("/info", _info, ["GET"]),
        ("/status", _status, ["GET"]),
        ("/metrics", _metrics, ["GET"]),
        ("/v1/models", _models, ["GET"]),
        ("/tokenize", _tokenize, ["POST"]),
        ("/chat_tokenize", _chat_tokenize, ["POST"]),
        ("/openapi.json", _openapi, ["GET"]),
    ):
        guarded = view if (methods[0].lower(), path) in openapi.OPEN else partial(_with_key, view)
        app.add_url_rule(path, path, partial(guarded, service), methods=methods)
    app.register_error_handler(RequestError, lambda error: json_response(*tgi.Generate.error(error)))
    app.register_error_handler(HTTPException, _http_error)
    auth.allow_origins(app, service.settings.cors_allow_origin)
    return app


def _with_key(view: Callable[[WorkerState], Response], service: WorkerState) -> Response:
    auth.require_key(service.settings.api_key)
    return view(service)


def _http_error(error: HTTPException) -> Response:
    kind = error.name.lower().replace(" ", "_")
    body = {"error": f"{error.name}: {request.method} {request.path}", "error_type": kind}
    response = json_response(body, error.code or 500)
    response.headers.extend(header for header in error.get_headers() if header[0] == "Allow")
    return response


def _ping(service: WorkerState) -> Response:
    if service.status().healthy:
        return Response()
    return json_response({"error": "unhealthy", "error_type": "healthcheck"}, 503)


def _capacity(service: WorkerState) -> Capacity:
    if capacity := service.status().capacity:
        return capacity
    raise Unavailable(STILL_LOADING)


def _info(service: WorkerState) -> Response:
    capacity, card, settings = _capacity(service), service.vocabulary.card, service.settings
    return json_response(
        {
            "model_id": settings.model_id,
            "model_sha": card.sha,
            "model_pipeline_tag": card.pipeline_tag,
            "max_concurrent_requests": settings.max_concurrent_requests,
            "max_best_of": settings.max_best_of,
            "max_stop_sequences": settings.max_stop_sequences,
            "max_input_tokens": capacity.max_input_tokens,
            "max_total_tokens": capacity.max_total_tokens,
            "validation_workers": settings.validation_workers,
            "max_client_batch_size": settings.max_client_batch_size,
            "router": "mainstay",
            "version": VERSION,
            "sha": None,
            "docker_label": None,
            "model_dtype": capacity.dtype,
            "quantization": card.quantization,
            "model_device_type": capacity.device,
            "attention": capacity.attention,
            "tool_format": service.template.format_name,
            "max_batch_total_tokens": capacity.pool_tokens,
            "max_batch_prefill_tokens": capacity.step_tokens,
        }
    )


def _queued(service: WorkerState, status: Status) -> int:
    return max(service.places.taken() - status.running, 0)


def _status(service: WorkerState) -> Response:
    status = service.status()
    internal = ("capacity", "closing")
    return json_response(
        {name: value for name, value in structs.asdict(status).items() if name not in internal}
        | {
            "queued": _queued(service, status),
            "kv_tokens_total": status.pool_tokens,
            "incidents": read(service.folder.incidents, list[Incident]),
        }
    )


def _metrics(service: WorkerState) -> Response:
    status = service.status()
    text = metrics.scrape(service.folder.metrics, status, _queued(service, status))
    return Response(text, content_type=CONTENT_TYPE_PLAIN_0_0_4)


def _models(service: WorkerState) -> Response:
    name = service.settings.model_id
    return json_response({"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": name}]})


def _openapi(service: WorkerState) -> Response:
    return json_response(openapi.describe(VERSION, needs_key=service.settings.api_key is not None))


def _chat_tokenize(service: WorkerState) -> Response:
    _capacity(service)
    given, vocabulary = base.read(read_body(service.settings.payload_limit), ChatBody), service.vocabulary
    prompt = prompt_for(given, service)
    tokens = vocabulary.excerpts(prompt.text, bool(given.add_special_tokens), prompt.controls)
    return json_response({"tokenize_response": Raw(tokens), "templated_text": prompt.text})


def _tokenize(service: WorkerState) -> Response:
    _capacity(service)
    tokens = tgi.tokenize(read_body(service.settings.payload_limit), service.vocabulary)
    return Response(tokens, mimetype="application/json")
