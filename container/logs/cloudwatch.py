"""Turns the log lines of requests and incidents into CloudWatch metrics, by adding the embedded metric format (EMF).

CloudWatch Logs does the extracting, so the container needs no network and no credentials for it.
"""

import logging
import time
from collections.abc import Iterable
from functools import partial

import structlog
from structlog.typing import EventDict

NAMESPACE = "Mainstay"
DEGRADED = "Serving on a slower path"
# A rollback alarm must see the new release alone. Only these pay for that second dimension.
BY_RELEASE = ("ServerErrors", "EngineRestarts")

_REQUEST_TARGET = "text_generation_router::server"
_CALLERS_ERRORS = ("validation", "template_error", "not_found")
_TIMES = {
    "RequestLatency": "total_ms",
    "FirstTokenLatency": "first_token_ms",
    "QueueLatency": "queue_ms",
    "TimePerToken": "time_per_token_ms",
}
_COUNTS = {"PromptTokens": "prompt_tokens", "GeneratedTokens": "generated_tokens", "Resumes": "resumes"}


def configure(endpoint: str | None, release: str | None, level: str) -> None:
    """Add metrics to this process's lines, if an endpoint is named. Call it after `json_logs.configure`."""
    if endpoint:
        min_level = logging.getLevelNamesMapping()[level.upper()]
        structlog.configure(
            processors=[partial(_embed_metrics, endpoint, release, min_level), *structlog.get_config()["processors"]],
            wrapper_class=structlog.make_filtering_bound_logger(min(min_level, logging.INFO)),
        )


def _metrics_of(event: EventDict) -> dict[str, float]:
    if event["event"] == "Incident":
        return {"EngineRestarts" if event["process"] == "engine" else "ProcessIncidents": 1}
    if event["event"] == DEGRADED:
        return {"Degraded": len(event["degraded"])}
    if event.get("target") != _REQUEST_TARGET:
        return {}
    status = event["status"]
    # 424 is a generation that failed, but also what LMI's formats answer to a bad body.
    has_failed = status >= 500 or (status == 424 and event.get("error_type") not in _CALLERS_ERRORS)
    # Each request gives a 0 or a 1, so that an average is a rate.
    metrics = {"Requests": 1, "ServerErrors": int(has_failed), "Overloaded": int(status == 429)}
    fields = (_COUNTS | _TIMES) if status == 200 else _COUNTS
    return metrics | {name: event[field] for name, field in fields.items() if field in event}


def _embed_metrics(
    endpoint: str, release: str | None, min_level: int, _: object, method: str, event: EventDict
) -> EventDict:
    metrics = _metrics_of(event)
    if logging.getLevelNamesMapping().get(method.upper(), logging.ERROR) < min_level:
        if not metrics:
            raise structlog.DropEvent
        event = {"event": "Metrics"}  # a quiet log must not starve the alarms
    if not metrics:
        return event
    dimensions = {"EndpointName": endpoint}
    directives = [_directive(dimensions, metrics)]
    if release:
        dimensions["Release"] = release
        directives.append(_directive(dimensions, (name for name in metrics if name in BY_RELEASE)))
    metadata = {"Timestamp": int(time.time() * 1000), "CloudWatchMetrics": directives}
    return {**event, **dimensions, **metrics, "_aws": metadata}


def _directive(dimensions: Iterable[str], names: Iterable[str]) -> dict[str, object]:
    definitions = [{"Name": name, "Unit": "Milliseconds" if name in _TIMES else "Count"} for name in names]
    return {"Namespace": NAMESPACE, "Dimensions": [list(dimensions)], "Metrics": definitions}
