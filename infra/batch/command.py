"""`mainstay batch`: reads the input, has a job or a server answer what the output lacks, and sums it up."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from mainstay.infra import console
from mainstay.infra.aws import execute, transform_jobs
from mainstay.infra.aws.session import NO_ACCOUNT, Aws
from mainstay.infra.batch import job_model, job_run, options, outputs, records
from mainstay.infra.batch.options import add_arguments
from mainstay.infra.batch.outputs import Mark, Output, Tally
from mainstay.infra.batch.records import Records
from mainstay.infra.batch.url_run import Sender
from mainstay.infra.bench.targets import Url
from mainstay.infra.bench.trace import Failure
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import steps, transform
from mainstay.infra.planning.steps import Step
from mainstay.infra.planning.transform import Work

__all__ = ["add_arguments", "run"]

_PROBE_SECONDS = 30.0


def run(arguments: argparse.Namespace) -> int:
    options.check_together(arguments)
    try:
        if arguments.url:
            _at_url(arguments)
        elif arguments.cancel:
            _cancel(arguments)
        else:
            _in_job(arguments)
    except KeyboardInterrupt:
        if not arguments.url and not arguments.cancel:
            console.say("A job that has begun goes on, and is billed. The same command with --cancel stops it.")
        console.say("To finish, run the same command again.")
        raise
    return 0


def _at_url(arguments: argparse.Namespace) -> None:
    address = arguments.url
    aws = Aws(arguments.profile, arguments.region) if arguments.input.startswith("s3://") else None
    with records.read(arguments.input, aws) as given:
        try:
            model = Url(address.base, arguments.api_key, _PROBE_SECONDS).model()
        except Failure as failure:
            raise CommandError(f"{address.base} does not answer: {failure}") from None
        mark = Mark(given.digest, model and job_model.digest(model))
        with outputs.opened(arguments.output, mark, aws=None) as output:
            done = _lines_so_far(output, given)
            if done < given.count and not arguments.dry_run:
                sender = Sender(
                    Url(address.base, arguments.api_key, arguments.timeout or options.TIMEOUT_SECONDS),
                    model,
                    address.invocations,
                    concurrency=min(arguments.concurrency or options.URL_CONCURRENCY, given.count - done),
                    retry_seconds=arguments.retry_seconds or options.RETRY_SECONDS,
                )
                with closing(sender.lines(given.after(done), is_resumed=done > 0)) as lines:
                    output.extend(_with_progress(lines, done, given.count))
            _report(arguments, given.count, output.tally, plan=[])


def _in_job(arguments: argparse.Namespace) -> None:
    session = Aws(arguments.profile, arguments.region)
    # A dry run can be tried with no account at all.
    offline = arguments.dry_run and not arguments.from_endpoint and not session.session.get_credentials()
    aws = None if offline else session
    if offline:
        console.say("There are no AWS credentials, so this is the plan for an empty account.")
    with records.read(arguments.input, session) as given:
        work = _work(session, arguments, given.digest, account=NO_ACCOUNT if offline else None)
        with outputs.opened(arguments.output, Mark(given.digest, work.model_digest), session) as output:
            _lines_so_far(output, given)
            job = job_run.JobRun(aws, work, given, output, arguments)
            plan: list[Step] = []
            if not arguments.dry_run:
                job.run(session)
            elif aws and output.tally.lines == given.count:
                plan = transform_jobs.cleanup(aws, work, with_files=True)
            else:
                plan = job.plan(folder=Path("<parts of INPUT>"))
            _report(arguments, given.count, output.tally, plan)


def _cancel(arguments: argparse.Namespace) -> None:
    aws = Aws(arguments.profile, arguments.region)
    plan = job_run.cancel(aws, _work(aws, arguments, records_digest=""), arguments.dry_run)
    if arguments.json:
        outcome = {"output": arguments.output, "changed": bool(plan), "dry_run": arguments.dry_run}
        console.show_json(outcome | {"steps": [*map(steps.as_json, plan)]})
    elif not plan:
        console.show(f"Nothing to do: {arguments.output} has no unfinished run in {aws.region}.")
    elif arguments.dry_run:
        execute.print_steps(plan)
    else:
        console.show(f"No job runs for {arguments.output}, and what was made for it is deleted.")


def _work(aws: Aws, arguments: argparse.Namespace, records_digest: str, account: str | None = None) -> Work:
    run_id = aws.endpoint_id(transform.run_name(arguments.output), account)
    return Work(run_id, arguments.bucket or run_id.bucket, records_digest, job_model.digest_of_options(arguments))


def _lines_so_far(output: Output, given: Records) -> int:
    lines = output.tally.lines
    if lines > given.count:
        raise CommandError(f"the output has {lines} lines for {given.count} records, so something else wrote to it")
    if lines == given.count:
        console.say("Every record has its line already. To have them answered again, delete the output.")
    elif lines:
        console.say(f"{lines} of {given.count} records have their lines already.")
    return lines


def _with_progress(lines: Iterable[bytes], done: int, total: int) -> Iterator[bytes]:
    with console.progress("Answered", total, unit=" records", done=done) as bar:
        for line in lines:
            yield line
            bar.update()


def _report(arguments: argparse.Namespace, count: int, tally: Tally, plan: list[Step]) -> None:
    if arguments.json:
        outcome = {"output": arguments.output, "records": count, "lines": tally.lines, "errors": tally.errors}
        outcome |= {"first_error_line": tally.first_error, "dry_run": arguments.dry_run}
        console.show_json(outcome | ({"steps": [*map(steps.as_json, plan)]} if arguments.dry_run else {}))
        return
    execute.print_steps(plan)
    if tally.lines < count:
        cleanup = "" if arguments.url else ", and delete what was made for the job"
        console.show(f"wait for {count - tally.lines} answers, write them to {arguments.output}{cleanup}")
    else:
        first = f" (the first is line {tally.first_error})" if tally.errors else ""
        console.show(f"{arguments.output} is complete. Lines: {tally.lines}. Error lines: {tally.errors}{first}.")
