"""The routes that report on the server: health checks, `/info`, `/status` and `/metrics`."""

from flask import Response
from msgspec import structs
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from mainstay import VERSION
from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import json_response
from mainstay.handler.api.routes import Route
from mainstay.handler.errors import ErrorReply
from mainstay.handler.observability import metrics
from mainstay.handler.protocol.shared_files import Incident, State, Status, read
from mainstay.handler.worker_state import WorkerState


def _health(state: WorkerState) -> Response:
    if state.status().healthy:
        return Response()
    return json_response(ErrorReply("unhealthy", "healthcheck"), 503)


class Info(Reply):
    """The model and its limits. The fields up to `docker_label` are TGI's."""

    model_id: str
    model_sha: str | None
    model_pipeline_tag: str | None
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: None
    docker_label: None
    model_dtype: str
    quantization: str | None
    model_device_type: str
    model_impl: str
    attention: str
    tool_format: str
    max_batch_total_tokens: int
    max_batch_prefill_tokens: int
    lora_adapters: list[str]


def _info(state: WorkerState) -> Response:
    capacity = state.require_loaded()
    model_info = state.tokenizer.model_info
    settings = state.settings
    info = Info(
        model_id=settings.model_id,
        model_sha=model_info.sha,
        model_pipeline_tag=model_info.pipeline_tag,
        max_concurrent_requests=settings.max_concurrent_requests,
        max_best_of=settings.max_best_of,
        max_stop_sequences=settings.max_stop_sequences,
        max_input_tokens=capacity.max_input_tokens,
        max_total_tokens=capacity.max_total_tokens,
        validation_workers=settings.validation_workers,
        max_client_batch_size=settings.max_client_batch_size,
        router="mainstay",
        version=VERSION,
        sha=None,
        docker_label=None,
        model_dtype=capacity.dtype,
        quantization=model_info.quantization,
        model_device_type=capacity.device,
        model_impl=model_info.model_impl,
        attention=capacity.attention,
        tool_format=state.chat_template.format_name,
        max_batch_total_tokens=capacity.pool_tokens,
        max_batch_prefill_tokens=capacity.step_tokens,
        lora_adapters=settings.adapter_names,
    )
    return json_response(info)


class ServerStatus(Reply):
    """The engine's state, its load and its latest incidents."""

    state: State
    healthy: bool
    engine_pids: list[int]
    standby_ready: bool
    standby_pid: int | None
    spare_ready: bool
    spare_pids: list[int]
    worker_pids: list[int]
    arbiter_pid: int | None
    restarts: int
    running: int
    kv_tokens_used: int
    incident_counts: dict[str, int]
    process_incident_counts: dict[str, int]
    degraded: tuple[str, ...]
    failure: str | None
    queued: int
    kv_tokens_total: int
    incidents: list[Incident]


def _status(state: WorkerState) -> Response:
    status = state.status()
    shown = {name: value for name, value in structs.asdict(status).items() if name in ServerStatus.__struct_fields__}
    reply = ServerStatus(
        **shown,
        queued=_queued(state, status),
        kv_tokens_total=status.pool_tokens,
        incidents=read(state.shared_files.incidents, list[Incident]),
    )
    return json_response(reply)


def _metrics(state: WorkerState) -> Response:
    status = state.status()
    text = metrics.scrape(state.shared_files.metrics, status, _queued(state, status))
    return Response(text, content_type=CONTENT_TYPE_PLAIN_0_0_4)


def _queued(state: WorkerState, status: Status) -> int:
    return max(state.limiter.taken() - status.running, 0)


ROUTES = [
    Route("GET", "/ping", "Health", _health, needs_key=False),
    Route("POST", "/ping", "Health", _health, needs_key=False),
    Route("GET", "/health", "Health", _health, needs_key=False),
    Route("GET", "/", "Health", _health, needs_key=False),
    Route("GET", "/info", "The model and its limits", _info, reply_type=Info),
    Route("GET", "/status", "The engine's state and its latest incidents", _status, reply_type=ServerStatus),
    Route("GET", "/metrics", "Prometheus metrics", _metrics, reply_type=str, needs_key=False),
]
