"""Teaches moto transform jobs, as AWS's guide describes them. A job answers one object each time it is described."""

import json
import time
from datetime import UTC, datetime

from moto.core.responses import ActionResult
from moto.s3.models import s3_backends
from moto.sagemaker.responses import SageMakerResponse

from tests.infra.gaps import ACCOUNT, refuse, write_log


def answer(record):
    """What the stand-in for the container says to one record."""
    try:
        return {"generated_text": json.loads(record)["inputs"].upper()}
    except ValueError:
        return {"error": "not JSON"}


def _split(uri):
    return uri.removeprefix("s3://").split("/", 1)


class Jobs:
    def __init__(self, patch):
        self.jobs = {}
        self.answered = []  # every record that a container got
        self.fail_after = None  # objects of the next job
        self.line_end = b"\n"  # SageMaker may or may not add its own
        self.lose_a_line = False
        self._todo = {}
        for name in ("create_transform_job", "describe_transform_job", "list_transform_jobs", "stop_transform_job"):
            patch.setattr(SageMakerResponse, name, self._handler(getattr(self, name)), raising=False)

    def _handler(self, method):
        def handle(response):
            self._sagemaker = response.sagemaker_backend
            return ActionResult(method(**json.loads(response.body)) or {})

        return handle

    @property
    def _s3(self):
        return s3_backends[ACCOUNT]["aws"]

    def create_transform_job(self, TransformJobName, **job):
        refuse(TransformJobName in self.jobs, "Job name must be unique")
        refuse("ModelDataSource" in self._sagemaker.describe_model(job["ModelName"]).primary_container, "Unsupported")
        refuse(job["MaxConcurrentTransforms"] * job["MaxPayloadInMB"] > 100, "The payloads exceed 100 MB")
        bucket, prefix = _split(job["TransformInput"]["DataSource"]["S3DataSource"]["S3Uri"])
        names = sorted(key.removeprefix(prefix) for key in self._s3.get_bucket(bucket).keys if key.startswith(prefix))
        refuse(not names, "No S3 objects found")
        self.jobs[TransformJobName] = job | {"TransformJobName": TransformJobName, "TransformJobStatus": "InProgress"}
        self._todo[TransformJobName] = [None, *names]
        if self.fail_after is not None:
            self._todo[TransformJobName].insert(self.fail_after + 1, "fail")
            self.fail_after = None

    def describe_transform_job(self, TransformJobName):
        refuse(TransformJobName not in self.jobs, "Could not find requested job")
        job = self.jobs[TransformJobName]
        if job["TransformJobStatus"] == "Stopping":
            job["TransformJobStatus"] = "Stopped"
        elif job["TransformJobStatus"] == "InProgress":
            self._step(job, self._todo[TransformJobName])
        return job

    def list_transform_jobs(self, NameContains):
        """The newest job is not listed yet."""
        names = [name for name in self.jobs if NameContains in name][:-1]
        return {"TransformJobSummaries": [{"TransformJobName": name} for name in names]}

    def stop_transform_job(self, TransformJobName):
        refuse(self.jobs[TransformJobName]["TransformJobStatus"] != "InProgress", "The job is not in progress")
        self.jobs[TransformJobName]["TransformJobStatus"] = "Stopping"

    def _step(self, job, todo):
        self._sagemaker.describe_model(job["ModelName"])  # nobody may have deleted it yet
        if not todo:
            job["TransformJobStatus"] = "Completed"
        elif (name := todo.pop(0)) is None:
            job["TransformStartTime"] = datetime.now(UTC)
        elif name == "fail":
            job |= {"TransformJobStatus": "Failed", "FailureReason": "AlgorithmError: See job logs."}
            stream = f"{job['TransformJobName']}/i-1-17"
            write_log("/aws/sagemaker/TransformJobs", stream, ['{"message": "Out of memory"}'], time.time())
            write_log("/aws/sagemaker/TransformJobs", f"{stream}/data-log", ["Bad HTTP status: 503"], time.time())
        else:
            self._transform(job, name)

    def _transform(self, job, name):
        bucket, prefix = _split(job["TransformInput"]["DataSource"]["S3DataSource"]["S3Uri"])
        records = self._s3.get_object(bucket, prefix + name).value.splitlines(keepends=True)
        assert max(map(len, records)) <= job["MaxPayloadInMB"] << 20
        self.answered += records
        lines = [json.dumps(answer(record)).encode() + self.line_end for record in records[self.lose_a_line :]]
        self.lose_a_line = False
        bucket, prefix = _split(job["TransformOutput"]["S3OutputPath"])
        self._s3.put_object(bucket, f"{prefix}{name}.out", b"".join(lines))
