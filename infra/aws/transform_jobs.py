"""Reads a batch run's transform jobs and what else it has made, and waits for a job."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mainstay.handler.protocol import batch_lines
from mainstay.infra import console
from mainstay.infra.aws import observe, secrets, uploads, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.planning import removal, transform
from mainstay.infra.planning.spec import Json
from mainstay.infra.planning.state import AccountState
from mainstay.infra.planning.steps import Step
from mainstay.infra.planning.transform import Work


class RunState(NamedTuple):
    """What earlier runs for the same output have left."""

    jobs: int = 0  # how many there have been
    last_job: Json | None = None
    keys: tuple[str, ...] = ()

    @property
    def running_job(self) -> Json | None:
        return self.last_job if self.last_job and self.last_job["TransformJobStatus"] in transform.BUSY else None


def describe(aws: Aws, name: str) -> Json | None:
    return aws.find("sagemaker", "describe_transform_job", TransformJobName=name)


def read(aws: Aws, work: Work) -> RunState:
    stem = f"{work.id.name}-"
    listed = aws.paginate("sagemaker", "list_transform_jobs", "TransformJobSummaries", NameContains=stem)
    numbers = (summary["TransformJobName"].removeprefix(stem) for summary in listed)
    jobs = max(map(int, filter(str.isdecimal, numbers)), default=0)
    while describe(aws, work.job_name(jobs + 1)):  # the listing may lag
        jobs += 1
    last_job = describe(aws, work.job_name(jobs)) if jobs else None
    return RunState(jobs, last_job, tuple(_keys(aws, work, work.id.upload_prefix)))


def answered(aws: Aws, work: Work) -> dict[range, str]:
    return work.answered(_keys(aws, work, work.answers_prefix))


def answers(aws: Aws, work: Work, key: str) -> Iterator[bytes]:
    """Yield the lines of one part's answers. Whether or not SageMaker adds line breaks of its own, none is blank."""
    data = aws.call("s3", "get_object", Bucket=work.bucket, Key=key)["Body"].read()
    return (line + b"\n" for line in batch_lines.filled(data.splitlines()))


def wait(aws: Aws, name: str, on_poll: Callable[[], object] = lambda: None) -> Json:
    """Poll until the job has ended, and return its description."""
    reported = ""
    for _ in range(3):  # just after its creation, SageMaker may not know it yet
        if describe(aws, name):
            break
        time.sleep(waiting.POLL_SECONDS)
    while True:
        job = aws.call("sagemaker", "describe_transform_job", TransformJobName=name)
        on_poll()
        status = job["TransformJobStatus"]
        if status not in transform.BUSY:
            return job
        is_starting = status == "InProgress" and "TransformStartTime" not in job
        state = "waiting for its instances" if is_starting else status
        if state != reported:
            console.say(f"  the job {name} is {state}")
            reported = state
        time.sleep(waiting.POLL_SECONDS)


def cleanup(aws: Aws, work: Work, with_files: bool) -> list[Step]:
    """Return the steps that delete the run's models and secrets, and perhaps all that it has in S3."""
    state = AccountState(work.id)
    observe.look_up(aws, state, observe.release_names(aws, work.id.name))
    secret_arns = secrets.owned_arns(aws, work.id, state.owned.models.values())
    keys = _keys(aws, work, work.id.upload_prefix) if with_files else []
    return removal.delete_owned(state, {work.bucket: keys}, secret_arns)


def _keys(aws: Aws, work: Work, prefix: str) -> list[str]:
    return uploads.list_keys(aws, work.id, work.bucket, prefix) or []
