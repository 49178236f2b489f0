"""The one line that each request leaves, with TGI's `span` and `target` so that existing log queries still match."""

from typing import Any

import structlog
from msgspec import structs

from mainstay.handler.errors import Dropped, Incomplete, RequestError
from mainstay.handler.input.request import ValidChoice
from mainstay.handler.observability.timing import Timings

TARGET = "text_generation_router::server"
LOST = Incomplete("the worker that held this request ended, and its connection was cut")

log = structlog.get_logger(target=TARGET)

_SPAN_TIMES = {
    "total_time": "total_ms",
    "validation_time": "validation_ms",
    "queue_time": "queue_ms",
    "inference_time": "inference_ms",
    "time_per_token": "time_per_token_ms",
}


def write(
    name: str, request: ValidChoice | None, timings: Timings | None, error: RequestError | None, **fields: Any
) -> None:
    """Log a request's outcome. One that was refused has no `request` or `timings`."""
    span = {"name": name}
    if request:
        # Numbers only: stop strings are the caller's text.
        parameters = {
            "max_new_tokens": request.max_new_tokens,
            **structs.asdict(request.params.sampling),
            "seed": request.params.seed,
        }
        span["parameters"] = ", ".join(f"{key}: {value}" for key, value in parameters.items())
        span["seed"] = "None" if request.seed is None else f"Some({request.seed})"
    if timings:
        fields |= structs.asdict(timings)
        span |= {key: _duration(fields[field]) for key, field in _SPAN_TIMES.items()}
    if error is None:
        log.info("Success", span=span, spans=[span], status=200, **fields)
    else:
        emit = log.warning if isinstance(error, Dropped) else log.error
        emit(error.logged, span=span, spans=[span], status=error.status, error_type=error.error_type, **fields)


def if_lost(name: str, **fields: Any) -> dict[str, Any]:
    """Return the line that the supervisor logs for a request whose worker dies."""
    span = {"name": name}
    outcome = {"status": LOST.status, "error_type": LOST.error_type}
    return {"event": LOST.logged, "target": TARGET, "span": span, "spans": [span], **outcome, **fields}


def _duration(milliseconds: float) -> str:
    """Format a duration as TGI's log does."""
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:g}s"
    return f"{milliseconds:g}ms" if milliseconds >= 1 else f"{milliseconds * 1000:g}µs"
