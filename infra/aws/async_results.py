"""Prepares the places in S3 that an asynchronous endpoint writes its results to, and reads its backlog."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors, role_grants, uploads
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import asynchronous, monitoring
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.steps import Step
from mainstay.installation import docs_page

_RECENT = timedelta(minutes=5)


def _paths(spec: Spec) -> set[str]:
    facts = asynchronous.facts(spec)
    return {path for path in (facts["output"], facts["failures"]) if path and path.startswith("s3://")}


def plan(aws: Aws, endpoint_id: EndpointId, spec: Spec, deployed: Spec) -> list[Step]:
    """Return the step that creates the default bucket, if a new path needs it. Raises if another bucket is missing."""
    steps: list[Step] = []
    for path in sorted(_paths(spec) - _paths(deployed)):
        bucket, prefix = uploads.split_uri(path)
        try:
            exists = uploads.has_bucket(aws, endpoint_id, bucket, prefix)
        except ClientError as error:
            # The default bucket may be a stranger's, who would get the results.
            if bucket == endpoint_id.bucket or not errors.is_denied(error):
                raise
            console.say(f"Whether the bucket of {path} exists is not checked: {errors.message(error)}.")
            continue
        if not exists and bucket != endpoint_id.bucket:
            raise CommandError(f"there is no bucket {bucket} for the results: create it in {endpoint_id.region}")
        if not exists:
            steps = [uploads.create_default_bucket(endpoint_id)]
    return steps


def check_role(aws: Aws, endpoint_id: EndpointId, spec: Spec, deployed: Spec) -> None:
    """Warn if the role lacks a grant for a new path or topic. The bucket's or topic's policy may give it."""
    topics = ("success_topic", "error_topic")
    before, after = ({asynchronous.facts(each)[key] for key in topics} for each in (deployed, spec))
    needs = {topic: "sns:Publish" for topic in after - before if topic}
    for path in _paths(spec) - _paths(deployed):
        needs[role_grants.objects_arn(endpoint_id, path)] = "s3:PutObject"
    role_grants.warn_of_missing(aws, spec.model["ExecutionRoleArn"], needs, docs_page("async.md"))


def backlog(aws: Aws, name: str) -> int | None:
    """Return how many calls were last reported to wait or run, or None if that cannot be read."""
    now = datetime.now(UTC)
    metric = monitoring.backlog_metric(name, "ApproximateBacklogSize")
    window = {"StartTime": now - _RECENT, "EndTime": now, "Period": 60, "Statistics": ["Maximum"]}
    with suppress(ClientError):
        if points := aws.call("cloudwatch", "get_metric_statistics", **metric, **window)["Datapoints"]:
            return int(max(points, key=lambda point: point["Timestamp"])["Maximum"])
    return None
