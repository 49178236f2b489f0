"""Answers a file in SageMaker transform jobs: observe what earlier runs left, plan what is missing, and execute.

The account is the only record of a job, so any step may be the last of this process.
"""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from mainstay.infra import console
from mainstay.infra.aws import container_log, execute, transform_jobs, uploads
from mainstay.infra.aws.session import Aws
from mainstay.infra.aws.transform_jobs import RunState
from mainstay.infra.batch import job_model
from mainstay.infra.batch.outputs import Output
from mainstay.infra.batch.records import Records
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import removal, transform
from mainstay.infra.planning.spec import Json
from mainstay.infra.planning.steps import Step, Upload, call
from mainstay.infra.planning.transform import Work

_CANCEL = "the same command with --cancel gives that up"


class JobRun:
    """One run of the command. Without `aws`, only a dry run can be planned, for an empty account."""

    def __init__(
        self, aws: Aws | None, work: Work, records: Records, output: Output, arguments: argparse.Namespace
    ) -> None:
        self._aws = aws
        self._work = work
        self._records = records
        self._output = output
        self._arguments = arguments
        self._wanted = range(output.tally.lines, records.count)
        self._state = transform_jobs.read(aws, work) if aws else RunState()
        self._refuse_other_runs()

    def plan(self, folder: Path) -> list[Step]:
        """Return the steps that start a job, if one is needed. The parts to upload are to be in `folder`."""
        work = self._work
        state = self._state
        missing = transform.gaps(self._wanted, work.answered(state.keys))
        if state.running_job or not missing:
            return []
        if state.last_job and state.keys and state.last_job["TransformJobStatus"] != "Completed":
            console.say(f"Before, {_outcome(state.last_job)}. {sum(map(len, missing))} records are left.")
        spec, steps = job_model.wanted(self._aws, work, self._arguments)
        calls = transform.calls_for(spec, self._records.largest_bytes, self._arguments.concurrency)
        instance_count = self._arguments.instances or 1
        parts = [work.part_key(part) for part in transform.cut(missing, instance_count)]

        existing, bucket_steps = uploads.prepare(self._aws, work.id, work.bucket, work.records_prefix)
        steps += [step for step in bucket_steps if step not in steps]
        steps += removal.delete_objects({work.bucket: [key for key in existing if key not in parts]})
        extra = uploads.extra_arguments(work.id, work.bucket)
        paths = {key: folder / key.rpartition("/")[2] for key in parts if key not in existing}
        steps += [Upload({path.name: path}, work.bucket, key, extra) for key, path in paths.items()]
        model_name = transform.model_name(work, spec)
        if not (self._aws and self._aws.find("sagemaker", "describe_model", ModelName=model_name)):
            steps.append(transform.create_model(work, spec))
        return [*steps, transform.create_job(work, state.jobs + 1, spec, min(instance_count, len(parts)), calls)]

    def run(self, aws: Aws) -> None:
        """Start a job or join the one that runs, write its answers to the output, and delete all that was made."""
        with tempfile.TemporaryDirectory(prefix="mainstay-") as folder:
            plan = self.plan(Path(folder))
            self._write_parts(plan)
            execute.run(aws, plan)
        if plan or self._state.running_job:
            self._wait(aws, self._work.job_name(self._state.jobs + bool(plan)))
        if self._wanted:
            self._output.extend(self._answers(aws))
        execute.run(aws, transform_jobs.cleanup(aws, self._work, with_files=True))

    def _refuse_other_runs(self) -> None:
        job = self._state.running_job
        if not all(key.startswith(self._work.prefix) for key in self._state.keys):
            raise CommandError(f"this output has an unfinished run of another input; {_CANCEL}")
        if job and job["TransformOutput"]["S3OutputPath"] != self._work.answers_uri:
            name = job["TransformJobName"]
            raise CommandError(f"the job {name} runs for this output with another model, --env or --bucket; {_CANCEL}")

    def _write_parts(self, plan: list[Step]) -> None:
        """Write the file of each part that the plan uploads."""
        paths = {step.key: path for step in plan if isinstance(step, Upload) for path in step.files.values()}
        lines = self._records.after(0)
        position = 0
        for part, key in self._work.parts(paths).items():
            with paths[key].open("wb") as file:
                file.writelines(islice(lines, part.start - position, part.stop - position))
            position = part.stop

    def _left(self, aws: Aws) -> int:
        return sum(map(len, transform.gaps(self._wanted, transform_jobs.answered(aws, self._work))))

    def _wait(self, aws: Aws, name: str) -> None:
        """Wait for the job, and raise if it leaves any record without its line."""
        count = self._records.count
        with console.progress("Answered", count, unit=" records", done=count - self._left(aws)) as bar:
            job = transform_jobs.wait(aws, name, on_poll=lambda: bar.update(count - self._left(aws) - bar.n))
        if left := self._left(aws):
            log = container_log.of_transform_job(aws, name)
            execute.run(aws, transform_jobs.cleanup(aws, self._work, with_files=False))
            raise CommandError(
                f"{_outcome(job)}. {count - left} of {count} records are answered in {self._work.answers_uri}. Run the"
                " same command for the rest, or with --cancel to delete those",
                log,
            )

    def _answers(self, aws: Aws) -> Iterator[bytes]:
        """Yield the lines that the output lacks. A part with too few or too many would shift all after it."""
        position = self._wanted.start
        for part, key in transform_jobs.answered(aws, self._work).items():
            if part.stop <= position:
                continue
            if part.start > position:
                break
            lines = list(transform_jobs.answers(aws, self._work, key))
            if len(lines) != len(part) or not all(line.startswith((b"{", b"[")) for line in lines):
                execute.run(aws, removal.delete_objects({self._work.bucket: [key]}))
                raise CommandError(
                    f"the job gave {len(lines)} lines for the {len(part)} records from number {part.start + 1}, and"
                    " not one of JSON for each. Check that the image is of this version, and run the command again"
                )
            yield from lines[position - part.start :]
            position = part.stop
        if position < self._wanted.stop:
            raise CommandError(
                f"the answers from record {position + 1} on have gone from {self._work.answers_uri}, as when another"
                " run has finished or cancelled the job: run the command again"
            )


def cancel(aws: Aws, work: Work, dry_run: bool) -> list[Step]:
    """Stop the output's job, if one runs, and delete all that was made for it. Returns the steps."""
    job = transform_jobs.read(aws, work).running_job
    stop: list[Step] = []
    if job and job["TransformJobStatus"] == "InProgress":
        stop.append(call("sagemaker", "stop_transform_job", TransformJobName=job["TransformJobName"]))
    if job and not dry_run:
        execute.run(aws, stop)
        transform_jobs.wait(aws, job["TransformJobName"])  # until then it may still write answers
    cleanup = transform_jobs.cleanup(aws, work, with_files=True)
    if not dry_run:
        execute.run(aws, cleanup)
    return stop + cleanup


def _outcome(job: Json) -> str:
    reason = " ".join(job.get("FailureReason", "").split()).rstrip(".")
    return f"the job {job['TransformJobName']} ended as {job['TransformJobStatus']}" + (f": {reason}" if reason else "")
