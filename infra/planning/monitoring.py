"""The alarms and the dashboard. Mainstay's own metrics come from the container's log lines."""

import json
from collections.abc import Mapping

from mainstay.infra.planning import names
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import Alerts, Json, Spec

NAMESPACE = "Mainstay"
SAGEMAKER = "AWS/SageMaker"
ERROR_RATE = 0.05

LATENCY = "latency"
UNANSWERED = "5xx"
WAKE = "wake"
ROLLBACK = "rollback-"


def _hosted(place: EndpointId, spec: Spec) -> dict[str, str]:
    """The dimensions of SageMaker's own metrics."""
    if spec.kind == "scale-to-zero":
        return {"InferenceComponentName": place.name}
    return {"EndpointName": place.name, "VariantName": spec.variant["VariantName"]}


def _alarm(
    description: str,
    metric: tuple[str, str, Mapping[str, str]],
    statistic: str,
    threshold: float,
    minutes: tuple[int, int] = (1, 1),
) -> Json:
    """`minutes` is how many must reach the threshold, out of how many."""
    namespace, name, dimensions = metric
    return {
        **_metric(namespace, name, dimensions),
        "ExtendedStatistic" if statistic.startswith("p") else "Statistic": statistic,
        "Period": 60,
        **_trigger(description, threshold, minutes),
    }


def _failure_alarm(description: str, dimensions: Mapping[str, str], minutes: tuple[int, int] = (1, 1)) -> Json:
    """Alarm on the share of calls that failed by SageMaker's count, less the callers' own mistakes.

    Invocation5XXErrors would not do: it leaves out the socket errors and time-outs of a container that has died.
    """
    counts = {"failed": "InvocationModelErrors", "refused": "Invocation4XXErrors", "calls": "Invocations"}
    queries: list[Json] = [
        {
            "Id": key,
            "MetricStat": {"Metric": _metric(SAGEMAKER, name, dimensions), "Period": 60, "Stat": "Sum"},
            "ReturnData": False,
        }
        for key, name in counts.items()
    ]
    share = {"Id": "share", "Expression": "(failed - FILL(refused, 0)) / calls", "ReturnData": True}
    return {"Metrics": [*queries, share], **_trigger(description, ERROR_RATE, minutes)}


def _metric(namespace: str, name: str, dimensions: Mapping[str, str]) -> Json:
    listed = [{"Name": key, "Value": dimensions[key]} for key in sorted(dimensions)]
    return {"Namespace": namespace, "MetricName": name, "Dimensions": listed}


def _trigger(description: str, threshold: float, minutes: tuple[int, int]) -> Json:
    return {
        "AlarmDescription": description,
        "DatapointsToAlarm": minutes[0],
        "EvaluationPeriods": minutes[1],
        "Threshold": threshold,
        "ComparisonOperator": "GreaterThanOrEqualToThreshold",
        "TreatMissingData": "notBreaching",
    }


def alarms(place: EndpointId, spec: Spec) -> dict[str, Json]:
    if not spec.alerts:
        return {}
    ours = {"EndpointName": place.name}
    found = {
        "errors": _alarm(
            "Requests fail inside the container, streams included. See `mainstay logs`.",
            (NAMESPACE, "ServerErrors", ours),
            "Average",
            ERROR_RATE,
            (2, 5),
        ),
        UNANSWERED: _failure_alarm(
            "SageMaker sees calls fail or go unanswered, even if the container logs nothing. See `mainstay status`.",
            _hosted(place, spec),
            (2, 5),
        ),
        "overloaded": _alarm(
            "Requests are refused because every place is taken. Add instances.",
            (NAMESPACE, "Overloaded", ours),
            "Average",
            ERROR_RATE,
            (3, 5),
        ),
        LATENCY: _alarm(
            "The first token is slow to come. See the queue on the dashboard.",
            (NAMESPACE, "FirstTokenLatency", ours),
            "p95",
            spec.alerts.latency_seconds * 1000,
            (3, 5),
        ),
        "restarts": _alarm(
            "An engine failed and was replaced. See `mainstay incidents`.",
            (NAMESPACE, "EngineRestarts", ours),
            "Sum",
            1,
            (1, 5),
        ),
        "degraded": _alarm(
            "An instance serves on a slower path, since a kernel or NCCL failed at its start. See `mainstay logs`.",
            (NAMESPACE, "Degraded", ours),
            "Maximum",
            1,
            (1, 5),
        ),
    }
    topics = [spec.alerts.topic] if spec.alerts.topic else []
    return {place.alarm(kind): alarm | {"AlarmActions": topics} for kind, alarm in found.items()}


def alerts_of(place: EndpointId, found: Mapping[str, Json]) -> Alerts:
    """The alarms themselves remember their settings."""
    if not (alarm := found.get(place.alarm(LATENCY))):
        return Alerts()
    return Alerts(next(iter(alarm.get("AlarmActions", [])), None), alarm["Threshold"] / 1000)


def rollback_alarms(place: EndpointId, spec: Spec, release: str, standing: Mapping[str, Json]) -> dict[str, Json]:
    """Return the alarms that turn an update back. An old release that is in trouble must not turn back its own fix."""
    why = "Rolls back the update that is under way."
    found = {}
    if spec.kind == "instances":
        found[UNANSWERED] = _failure_alarm(why, _hosted(place, spec) | {"EndpointConfigName": release})
    elif not spec.alerts or standing.get(place.alarm(UNANSWERED), {}).get("StateValue") != "ALARM":
        # SageMaker's count does not tell a component's releases apart.
        found[UNANSWERED] = _failure_alarm(why, _hosted(place, spec))
    if spec.alerts:
        new = {"EndpointName": place.name, "Release": release}
        found["errors"] = _alarm(why, (NAMESPACE, "ServerErrors", new), "Average", ERROR_RATE)
        # A release whose engine keeps failing heals too well to show in any error rate.
        found["restarts"] = _alarm(why, (NAMESPACE, "EngineRestarts", new), "Sum", 1)
    return {place.alarm(ROLLBACK + kind): alarm for kind, alarm in found.items()}


def wake_alarm(place: EndpointId, spec: Spec, policy_arn: str) -> Json:
    metric = (SAGEMAKER, "NoCapacityInvocationFailures", _hosted(place, spec))
    return _alarm("A call found no copy running, so one is started.", metric, "Sum", 1) | {"AlarmActions": [policy_arn]}


def matches(found: Json | None, wanted: Json) -> bool:
    return found is not None and _holds({"AlarmActions": [], **found}, wanted)


def _holds(found: object, wanted: object) -> bool:
    """Say whether `found` has all of `wanted`. CloudWatch fills in defaults, and keeps no list's order."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        return all(_holds(found.get(key), inner) for key, inner in wanted.items())
    if isinstance(wanted, list) and isinstance(found, list):
        return len(found) == len(wanted) and all(any(_holds(each, inner) for each in found) for inner in wanted)
    return found == wanted


def dashboard_mark(name: str) -> str:
    """Older versions of botocore cannot tag a dashboard, so the tag is part of its text."""
    return f"`{names.OWNER}={name}`"


def dashboard(place: EndpointId, spec: Spec) -> str:
    def ours(metric: str, statistic: str) -> list[object]:
        return [NAMESPACE, metric, "EndpointName", place.name, {"stat": statistic, "label": f"{metric} {statistic}"}]

    def theirs(metric: str, statistic: str) -> list[object]:
        dimensions = [part for pair in _hosted(place, spec).items() for part in pair]
        return [SAGEMAKER, metric, *dimensions, {"stat": statistic}]

    concurrent = "ConcurrentRequestsPerCopy" if spec.kind == "scale-to-zero" else "ConcurrentRequestsPerModel"
    graphs = {
        "First token (ms)": [ours("FirstTokenLatency", each) for each in ("p50", "p95", "p99")],
        "Whole request (ms)": [ours("RequestLatency", each) for each in ("p50", "p95", "p99")],
        "Queue, and each token (ms)": [ours("QueueLatency", "p95"), ours("TimePerToken", "p95")],
        "Requests": [ours("Requests", "Sum"), theirs(concurrent, "Maximum")],
        "Errors": [
            ours("ServerErrors", "Sum"),
            ours("Overloaded", "Sum"),
            theirs("Invocation4XXErrors", "Sum"),
            theirs("InvocationModelErrors", "Sum"),
        ],
        "Incidents": [ours("EngineRestarts", "Sum"), ours("ProcessIncidents", "Sum"), ours("Resumes", "Sum")],
        "Tokens": [ours("PromptTokens", "Sum"), ours("GeneratedTokens", "Sum")],
    }
    text = f"# {place.name}\n`mainstay deploy` writes this dashboard, and undoes edits. {dashboard_mark(place.name)}"
    widgets: list[Json] = [{"type": "text", "width": 24, "height": 2, "properties": {"markdown": text}}]
    for title, metrics in graphs.items():
        properties = {"title": title, "metrics": metrics, "region": place.region, "period": 60}
        widgets.append({"type": "metric", "width": 8, "height": 6, "properties": properties})
    return json.dumps({"widgets": widgets})
