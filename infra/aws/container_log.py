"""Reads what the containers wrote, from CloudWatch Logs."""

import json
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from heapq import merge, nlargest
from typing import NamedTuple

from botocore.exceptions import ClientError

from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import Json

LAST_LINES = 20
MAX_PAGES = 20
TRANSFORM_GROUP = "/aws/sagemaker/TransformJobs"
_NO_LINES = "(none: no container started, the AMI does not suit its CUDA, or the role may not write logs)"
# For machines: TGI's copies of the timings, and the description of the metrics.
_HIDDEN_FIELDS = ("timestamp", "level", "message", "target", "span", "spans", "_aws", "EndpointName", "Release")


class Line(NamedTuple):
    """One CloudWatch log event."""

    milliseconds: int
    stream: str
    text: str
    id: str = ""

    @property
    def time(self) -> str:
        return datetime.fromtimestamp(self.milliseconds / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    @property
    def instance(self) -> str:
        return self.stream.rpartition("/")[2]

    @property
    def record(self) -> Json:
        """The line as a JSON record. TGI, and SageMaker itself, also write lines that are not JSON."""
        try:
            record = json.loads(self.text)
        except (ValueError, RecursionError):
            record = None
        return record if isinstance(record, dict) and "message" in record else {"message": self.text.rstrip()}

    def as_text(self) -> str:
        record = self.record
        hidden = set(_HIDDEN_FIELDS)
        if record["message"] != "Metrics":
            for directive in record.get("_aws", {}).get("CloudWatchMetrics", []):
                hidden.update(metric["Name"] for metric in directive["Metrics"])
        fields = {name: value for name, value in record.items() if name not in hidden}
        blocks = [str(fields.pop(name)) for name in ("exception", "stacks") if fields.get(name)]
        pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())
        head = " ".join(
            filter(None, [self.time, self.instance, str(record.get("level", "")), str(record["message"]), *pairs])
        )
        # Indented, so that a line break in a caller's text cannot pass for a line of the log.
        return "\n".join([head, *(block.rstrip() for block in blocks)]).replace("\n", "\n    ")


def group(name: str, component: bool) -> str:
    return f"/aws/sagemaker/{'InferenceComponents' if component else 'Endpoints'}/{name}"


def groups(aws: Aws, name: str) -> list[str]:
    """Return the endpoint's log groups. SageMaker is not asked, because a log outlasts its endpoint."""
    candidates = (group(name, component) for component in (False, True))
    existing = [
        candidate
        for candidate in candidates
        if aws.find("logs", "describe_log_streams", logGroupName=candidate, limit=1)
    ]
    if not existing:
        raise CommandError(
            f"{name} has no log in {aws.region}: check the name and the region, that a container has started, and that"
            " its role may write logs"
        )
    return existing


def search(aws: Aws, log_groups: list[str], since: float, pattern: str = "") -> Iterator[Line]:
    """Return the lines that match `pattern`, oldest first."""

    def lines(log_group: str) -> Iterator[Line]:
        query = {"logGroupName": log_group, "startTime": max(int(since * 1000), 0), "filterPattern": pattern}
        for page in aws.client("logs").get_paginator("filter_log_events").paginate(**query):
            for event in page["events"]:
                yield Line(event["timestamp"], event["logStreamName"], event["message"], event["eventId"])

    return merge(*map(lines, log_groups), key=lambda line: line.milliseconds)


def last_lines(aws: Aws, log_group: str, since: float) -> list[str]:
    """Return the last lines of the newest container that started after `since`. Older ones would drown it out."""
    query: Json = {"logGroupName": log_group, "orderBy": "LastEventTime", "descending": True}
    # That order may lag by an hour, so in a large fleet a new stream need not be on the first page of 50.
    query["PaginationConfig"] = {"MaxItems": 50 * MAX_PAGES}

    def newest(streams: list[Json]) -> list[Json]:
        started = [stream for stream in streams if stream["creationTime"] >= since * 1000]
        return nlargest(1, started, key=lambda stream: stream["creationTime"])

    return _last_lines_of(aws, query, choose=newest)


def of_transform_job(aws: Aws, name: str) -> list[str]:
    """Return the last lines of one of a job's containers, and then those that SageMaker wrote about its calls."""

    def of_one_instance(streams: list[Json]) -> list[Json]:
        by_name = sorted(streams, key=lambda stream: stream["logStreamName"])
        return [stream for stream in by_name if stream["logStreamName"].startswith(by_name[0]["logStreamName"])]

    query = {"logGroupName": TRANSFORM_GROUP, "logStreamNamePrefix": f"{name}/"}
    return _last_lines_of(aws, query, choose=of_one_instance)


def _last_lines_of(aws: Aws, query: Json, choose: Callable[[list[Json]], list[Json]]) -> list[str]:
    """Return the last lines of the chosen ones of the streams that `query` describes, or one that says why not."""
    lines = []
    try:
        for stream in choose(aws.paginate("logs", "describe_log_streams", "logStreams", **query)):
            name = stream["logStreamName"]
            events = _tail(aws, query["logGroupName"], name)
            lines += [Line(event["timestamp"], name, event["message"]).as_text() for event in events]
    except ClientError as error:
        if not errors.is_missing(error):
            return [f"(they could not be read: {errors.message(error)})"]
    return lines or [_NO_LINES]


def _tail(aws: Aws, log_group: str, stream: str) -> list[Json]:
    """Return a stream's last events.

    A page may be short, or empty, though more lies before it. botocore has no paginator for this call.
    """
    query = {"logGroupName": log_group, "logStreamName": stream, "limit": LAST_LINES, "startFromHead": False}
    events: list[Json] = []
    for _ in range(MAX_PAGES):
        page = aws.call("logs", "get_log_events", **query)
        events = page["events"] + events
        if len(events) >= LAST_LINES or page["nextBackwardToken"] == query.get("nextToken"):
            break
        query["nextToken"] = page["nextBackwardToken"]
    return events[-LAST_LINES:]
