"""Defines the CloudWatch alarms and dashboard. Mainstay's own metrics come from the container's log lines."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from mainstay.infra.planning import names
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import Alerts, Json, Spec

NAMESPACE = "Mainstay"
SAGEMAKER = "AWS/SageMaker"
ERROR_RATE = 0.05

LATENCY = "latency"
BACKLOG = "backlog"
EXPIRED = "expired"
UNANSWERED = "5xx"
WAKE = "wake"
ROLLBACK = "rollback-"

# AWS's guide has the second spelling, and users report the first. Only one has data, so both are read.
_PROCESSED = {"calls": "InvocationsProcessed", "misspelt": "InvocationsProcesssed"}


class _Window(NamedTuple):
    """An alarm fires when `breaching` of the last `minutes` reach its threshold."""

    breaching: int
    minutes: int


_AT_ONCE = _Window(breaching=1, minutes=1)


def _sagemaker_dimensions(endpoint_id: EndpointId, spec: Spec) -> dict[str, str]:
    """Return the dimensions of SageMaker's own metrics."""
    if spec.kind == "scale-to-zero":
        return {"InferenceComponentName": endpoint_id.name}
    return {"EndpointName": endpoint_id.name, "VariantName": spec.variant["VariantName"]}


def _alarm(description: str, metric: Json, statistic: str, threshold: float, window: _Window = _AT_ONCE) -> Json:
    return {
        **metric,
        "ExtendedStatistic" if statistic.startswith("p") else "Statistic": statistic,
        "Period": 60,
        **_trigger(description, threshold, window),
    }


def _failure_alarm(description: str, spec: Spec, dimensions: Mapping[str, str], window: _Window = _AT_ONCE) -> Json:
    """Return an alarm on the share of calls that failed by SageMaker's count, less the callers' own mistakes.

    Invocation5XXErrors would not do: it leaves out the socket errors and time-outs of a container that has died.
    """
    counts = {"failed": "InvocationModelErrors", "refused": "Invocation4XXErrors", "calls": "Invocations"}
    expression = "(failed - FILL(refused, 0)) / calls"
    if spec.is_async:  # SageMaker publishes other metrics for a queue
        counts |= {"failed": "InvocationFailures", **_PROCESSED}
        counts |= {"unread": "RequestDownloadFailures", "expired": "ExpiredRequests"}
        own_failures = "failed - FILL(refused, 0) - FILL(unread, 0) - FILL(expired, 0)"
        expression = f"({own_failures}) / (failed + FILL(calls, 0) + FILL(misspelt, 0))"
    queries: list[Json] = [
        {
            "Id": key,
            "MetricStat": {"Metric": _metric(SAGEMAKER, name, dimensions), "Period": 60, "Stat": "Sum"},
            "ReturnData": False,
        }
        for key, name in counts.items()
    ]
    share = {"Id": "share", "Expression": expression, "ReturnData": True}
    return {"Metrics": [*queries, share], **_trigger(description, ERROR_RATE, window)}


def _metric(namespace: str, name: str, dimensions: Mapping[str, str]) -> Json:
    pairs = [{"Name": key, "Value": dimensions[key]} for key in sorted(dimensions)]
    return {"Namespace": namespace, "MetricName": name, "Dimensions": pairs}


def backlog_metric(name: str, metric: str) -> Json:
    """Return one of the metrics of an asynchronous endpoint's queue, which have no variant."""
    return _metric(SAGEMAKER, metric, {"EndpointName": name})


def _trigger(description: str, threshold: float, window: _Window) -> Json:
    return {
        "AlarmDescription": description,
        "DatapointsToAlarm": window.breaching,
        "EvaluationPeriods": window.minutes,
        "Threshold": threshold,
        "ComparisonOperator": "GreaterThanOrEqualToThreshold",
        "TreatMissingData": "notBreaching",
    }


def alarms(endpoint_id: EndpointId, spec: Spec) -> dict[str, Json]:
    """Return the endpoint's permanent alarms, by name."""
    if not spec.alerts:
        return {}
    dimensions = {"EndpointName": endpoint_id.name}
    by_kind = {
        "errors": _alarm(
            "Requests fail inside the container, streams included. See `mainstay logs`.",
            _metric(NAMESPACE, "ServerErrors", dimensions),
            statistic="Average",
            threshold=ERROR_RATE,
            window=_Window(breaching=2, minutes=5),
        ),
        UNANSWERED: _failure_alarm(
            "SageMaker sees calls fail or go unanswered, even if the container logs nothing. See `mainstay status`.",
            spec,
            _sagemaker_dimensions(endpoint_id, spec),
            window=_Window(breaching=1 if spec.is_async else 2, minutes=5),  # a queue's failed call is not retried
        ),
        "overloaded": _alarm(
            "Requests are refused because every place is taken. Add instances.",
            _metric(NAMESPACE, "Overloaded", dimensions),
            statistic="Average",
            threshold=ERROR_RATE,
            window=_Window(breaching=3, minutes=5),
        ),
        LATENCY: _alarm(
            "The first token is slow to come. See the queue on the dashboard.",
            _metric(NAMESPACE, "FirstTokenLatency", dimensions),
            statistic="p95",
            threshold=spec.alerts.latency_seconds * 1000,
            window=_Window(breaching=3, minutes=5),
        ),
        "restarts": _alarm(
            "An engine failed and was replaced. See `mainstay incidents`.",
            _metric(NAMESPACE, "EngineRestarts", dimensions),
            statistic="Sum",
            threshold=1,
            window=_Window(breaching=1, minutes=5),
        ),
        "degraded": _alarm(
            "An instance serves on a slower path, since a kernel or NCCL failed at its start. See `mainstay logs`.",
            _metric(NAMESPACE, "Degraded", dimensions),
            statistic="Maximum",
            threshold=1,
            window=_Window(breaching=1, minutes=5),
        ),
    }
    if spec.is_async:  # nobody waits for a first token
        del by_kind[LATENCY]
        by_kind |= _queue_alarms(endpoint_id, spec, spec.alerts)
    topics = [spec.alerts.topic] if spec.alerts.topic else []
    return {endpoint_id.alarm(kind): alarm | {"AlarmActions": topics} for kind, alarm in by_kind.items()}


def _queue_alarms(endpoint_id: EndpointId, spec: Spec, alerts: Alerts) -> dict[str, Json]:
    return {
        BACKLOG: _alarm(
            "A call has been in the queue for long. See `mainstay status`.",
            backlog_metric(endpoint_id.name, "ApproximateAgeOfOldestRequest"),
            statistic="Maximum",
            threshold=alerts.backlog_seconds,
            window=_Window(breaching=3, minutes=5),
        ),
        EXPIRED: _alarm(
            "Calls were dropped from the queue, unanswered. Add instances, and send them again.",
            _metric(SAGEMAKER, "ExpiredRequests", _sagemaker_dimensions(endpoint_id, spec)),
            statistic="Sum",
            threshold=1,
            window=_Window(breaching=1, minutes=5),
        ),
    }


def permanent_names(endpoint_id: EndpointId) -> list[str]:
    """Return the names of the permanent alarms of every kind of endpoint."""
    kinds = ("errors", UNANSWERED, "overloaded", LATENCY, "restarts", "degraded", BACKLOG, EXPIRED)
    return [endpoint_id.alarm(kind) for kind in kinds]


def alerts_of(endpoint_id: EndpointId, existing: Mapping[str, Json]) -> Alerts:
    """Return the alarm settings, which are read back from the `existing` latency or backlog alarm."""
    latency = existing.get(endpoint_id.alarm(LATENCY))
    backlog = existing.get(endpoint_id.alarm(BACKLOG))
    alerts = Alerts(topic=next(iter((latency or backlog or {}).get("AlarmActions", [])), None))
    if latency:
        alerts.latency_seconds = latency["Threshold"] / 1000
    if backlog:
        alerts.backlog_seconds = backlog["Threshold"]
    return alerts


def rollback_alarms(endpoint_id: EndpointId, spec: Spec, release: str, existing: Mapping[str, Json]) -> dict[str, Json]:
    """Return the alarms that roll an update back. An old release that is failing must not roll back its own fix."""
    description = "Rolls back the update that is under way."
    dimensions = _sagemaker_dimensions(endpoint_id, spec)
    by_kind = {}
    if spec.kind == "instances" and not spec.is_async:
        by_kind[UNANSWERED] = _failure_alarm(description, spec, dimensions | {"EndpointConfigName": release})
    elif not spec.alerts or existing.get(endpoint_id.alarm(UNANSWERED), {}).get("StateValue") != "ALARM":
        # SageMaker's count does not tell the releases of a component or a queue apart.
        by_kind[UNANSWERED] = _failure_alarm(description, spec, dimensions)
    if spec.alerts:
        of_release = {"EndpointName": endpoint_id.name, "Release": release}
        errors = _metric(NAMESPACE, "ServerErrors", of_release)
        by_kind["errors"] = _alarm(description, errors, statistic="Average", threshold=ERROR_RATE)
        # A release whose engine keeps failing heals too well to show in any error rate.
        restarts = _metric(NAMESPACE, "EngineRestarts", of_release)
        by_kind["restarts"] = _alarm(description, restarts, statistic="Sum", threshold=1)
    return {endpoint_id.alarm(ROLLBACK + kind): alarm for kind, alarm in by_kind.items()}


def wake_alarm(endpoint_id: EndpointId, spec: Spec, policy_arn: str) -> Json:
    """Return the alarm that scales a component or an asynchronous endpoint out from zero."""
    if spec.is_async:
        metric = backlog_metric(endpoint_id.name, "HasBacklogWithoutCapacity")
        alarm = _alarm("Calls wait and no instance runs, so one is started.", metric, statistic="Average", threshold=1)
    else:
        metric = _metric(SAGEMAKER, "NoCapacityInvocationFailures", _sagemaker_dimensions(endpoint_id, spec))
        alarm = _alarm("A call found no copy running, so one is started.", metric, statistic="Sum", threshold=1)
    return alarm | {"AlarmActions": [policy_arn]}


def matches(existing: Json | None, wanted: Json) -> bool:
    return existing is not None and _contains({"AlarmActions": [], **existing}, wanted)


def _contains(existing: object, wanted: object) -> bool:
    """Return whether `existing` has all of `wanted`. CloudWatch fills in defaults, and keeps no list's order."""
    if isinstance(wanted, dict) and isinstance(existing, dict):
        return all(_contains(existing.get(key), inner) for key, inner in wanted.items())
    if isinstance(wanted, list) and isinstance(existing, list):
        return len(existing) == len(wanted) and all(
            any(_contains(item, inner) for item in existing) for inner in wanted
        )
    return existing == wanted


def dashboard_mark(name: str) -> str:
    """Return the owner tag as text for the dashboard's body, since older versions of botocore cannot tag one."""
    return f"`{names.OWNER}={name}`"


def dashboard(endpoint_id: EndpointId, spec: Spec, about: str = "") -> str:
    """Return the dashboard's body. `about` takes the place of the line that marks it as Mainstay's."""

    def mainstay_metric(metric: str, statistic: str) -> list[object]:
        return [
            NAMESPACE,
            metric,
            "EndpointName",
            endpoint_id.name,
            {"stat": statistic, "label": f"{metric} {statistic}"},
        ]

    def sagemaker_metric(metric: str, statistic: str) -> list[object]:
        dimensions = [part for pair in _sagemaker_dimensions(endpoint_id, spec).items() for part in pair]
        return [SAGEMAKER, metric, *dimensions, {"stat": statistic}]

    def queue_metric(metric: str, statistic: str) -> list[object]:
        return [SAGEMAKER, metric, "EndpointName", endpoint_id.name, {"stat": statistic}]

    concurrent = "ConcurrentRequestsPerCopy" if spec.kind == "scale-to-zero" else "ConcurrentRequestsPerModel"
    graphs = {
        "First token (ms)": [mainstay_metric("FirstTokenLatency", percentile) for percentile in ("p50", "p95", "p99")],
        "Whole request (ms)": [mainstay_metric("RequestLatency", percentile) for percentile in ("p50", "p95", "p99")],
        "Queue, and each token (ms)": [mainstay_metric("QueueLatency", "p95"), mainstay_metric("TimePerToken", "p95")],
        "Requests": [mainstay_metric("Requests", "Sum"), sagemaker_metric(concurrent, "Maximum")],
        "Errors": [
            mainstay_metric("ServerErrors", "Sum"),
            mainstay_metric("Overloaded", "Sum"),
            sagemaker_metric("Invocation4XXErrors", "Sum"),
            sagemaker_metric("InvocationModelErrors", "Sum"),
        ],
        "Incidents": [
            mainstay_metric("EngineRestarts", "Sum"),
            mainstay_metric("ProcessIncidents", "Sum"),
            mainstay_metric("Resumes", "Sum"),
        ],
        "Tokens": [mainstay_metric("PromptTokens", "Sum"), mainstay_metric("GeneratedTokens", "Sum")],
    }
    if spec.is_async:
        failures = ("InvocationFailures", "ExpiredRequests", "RequestDownloadFailures", "ResponseUploadFailures")
        graphs["Requests"][-1:] = [sagemaker_metric(metric, "Sum") for metric in _PROCESSED.values()]
        graphs["Errors"].pop()
        graphs = {
            "Backlog": [
                queue_metric("ApproximateBacklogSize", "Maximum"),
                queue_metric("ApproximateBacklogSizePerInstance", "Average"),
                queue_metric("HasBacklogWithoutCapacity", "Average"),
            ],
            "Oldest call (s)": [queue_metric("ApproximateAgeOfOldestRequest", "Maximum")],
            "Failed calls": [sagemaker_metric(metric, "Sum") for metric in (*failures, "NotificationFailures")],
            **graphs,
        }
    about = about or f"`mainstay deploy` writes this dashboard, and undoes edits. {dashboard_mark(endpoint_id.name)}"
    text = f"# {endpoint_id.name}\n{about}"
    widgets: list[Json] = [{"type": "text", "width": 24, "height": 2, "properties": {"markdown": text}}]
    for title, metrics in graphs.items():
        properties = {"title": title, "metrics": metrics, "region": endpoint_id.region, "period": 60}
        widgets.append({"type": "metric", "width": 8, "height": 6, "properties": properties})
    return json.dumps({"widgets": widgets})
