"""`mainstay adapter`: adds, lists and removes the adapter components of an endpoint, or of `mainstay local`."""

import argparse
import tempfile
import time

from mainstay.infra import console
from mainstay.infra.aws import adapters as account
from mainstay.infra.aws import execute, observe, uploads, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import adapter_checks, options
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import adapters, removal, steps
from mainstay.infra.planning.adapters import AdapterComponent
from mainstay.infra.planning.state import Endpoint
from mainstay.infra.planning.steps import Call, Step

_OPERANDS = {"add": ("adapter", "source"), "list": (), "remove": ("adapter",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (add NAME ADAPTER SOURCE | list NAME | remove NAME ADAPTER) [options]"
    add = parser.add_argument
    add("action", choices=list(_OPERANDS), help="add also updates an adapter that exists")
    options.add_common(parser)
    add("adapter", type=options.name, nargs="?", help="the adapter's name, which callers pass as their component")
    add("source", nargs="?", help="peft's files: a folder, a tar archive, a Hub id or an s3:// address")
    add("--revision", help="the Hub branch, tag or commit")
    add("--bucket", type=options.bucket, help="for the upload. Default: the one that the endpoint's uploads are in")
    add("--skip-checks", action="store_true", help="do not compare the adapter with the endpoint's model")
    add("--yes", "-y", action="store_true", help="do not ask before removing")
    add("--endpoint-url", type=options.loopback_url, metavar="URL", help="of `mainstay local`")
    options.add_dry_run(parser)


def run(arguments: argparse.Namespace) -> int:
    operands = _OPERANDS[arguments.action]
    if any(bool(getattr(arguments, operand)) != (operand in operands) for operand in ("adapter", "source")):
        usage = " ".join(["mainstay adapter", arguments.action, "NAME", *map(str.upper, operands)])
        raise CommandError(f"the command is `{usage}`, where NAME is the endpoint")
    if arguments.adapter == arguments.name:
        raise CommandError(f"{arguments.name} is the name of the endpoint's base component, and of no adapter")
    aws = Aws(arguments.profile, arguments.region, local_url=arguments.endpoint_url)
    {"add": _add, "list": _list, "remove": _remove}[arguments.action](aws, arguments)
    return 0


def _add(aws: Aws, arguments: argparse.Namespace) -> None:
    name = arguments.name
    endpoint_id = aws.endpoint_id(name)
    base = None if aws.local_url else _base(aws, arguments)
    old = _settled(aws, arguments)
    earlier = (old.artifact_url if old else None, base.spec.data_uri if base else None)
    bucket = arguments.bucket or next(filter(None, map(endpoint_id.upload_bucket, earlier)), endpoint_id.bucket)
    folder = adapters.upload_folder(arguments.adapter)
    with tempfile.TemporaryDirectory(prefix="mainstay-") as scratch:
        files = adapter_checks.checked_files(aws, base, arguments, scratch)
        url, upload = uploads.plan(aws if base else None, endpoint_id, bucket, files, archive=True, folder=folder)
        change = adapters.add(name, arguments.adapter, url, old, base.spec.tags if base else {})
        plan = upload + change if base or change else []  # `mainstay local` does not say what it has been sent
        if base and change and not base.copies:
            console.say(f"{name} has scaled to zero, so no server will load the adapter until a copy starts.")
        if not arguments.dry_run:
            _execute(aws, name, plan)
    invoke = f"mainstay invoke {name} --adapter {arguments.adapter} --chat 'Hello'"
    _report(
        arguments,
        plan,
        unchanged=f"{name} already serves this adapter as {arguments.adapter}.",
        done=f"{name} serves {arguments.adapter}. Callers pass InferenceComponentName={arguments.adapter}.\n"
        f"Try it: {invoke}{f' --endpoint-url {aws.local_url}' if aws.local_url else ''}",
    )


def _base(aws: Aws, arguments: argparse.Namespace) -> Endpoint:
    """Return the endpoint, once no change of it is under way."""
    if not arguments.dry_run:
        waiting.for_earlier_run(aws, arguments.name)
    if not (endpoint := observe.read(aws, arguments.name).endpoint):
        raise CommandError(f"there is no endpoint {arguments.name} in {aws.region}")
    adapters.require_base(endpoint)
    return endpoint


def _settled(aws: Aws, arguments: argparse.Namespace) -> AdapterComponent | None:
    """Return the adapter as it is now, once what an interrupted run began has ended."""
    old = account.own(aws, arguments.name, arguments.adapter)
    if not old or old.status not in waiting.BUSY:
        return old
    if arguments.dry_run:
        console.say(f"{old.name} is {old.status}. A real run waits for that to end, and plans from there.")
        return old
    return account.settled(aws, old)


def _execute(aws: Aws, endpoint: str, plan: list[Step]) -> None:
    """Run the plan. An adapter has no container of its own, so a failure comes with the lines of its base's."""
    since = time.time() - execute.CLOCK_SLACK_SECONDS
    try:
        execute.run(aws, plan)
    except CommandError as error:
        raise CommandError(str(error), [] if aws.local_url else account.refusals(aws, endpoint, since)) from error


def _remove(aws: Aws, arguments: argparse.Namespace) -> None:
    name = arguments.name
    endpoint_id = aws.endpoint_id(name)
    old = _settled(aws, arguments)
    plan = removal.delete_component(old.name) if old else []
    if not aws.local_url:
        buckets = set(filter(None, [arguments.bucket, old and endpoint_id.upload_bucket(old.artifact_url)]))
        folder = adapters.upload_folder(arguments.adapter)
        plan += removal.delete_objects(uploads.owned(aws, endpoint_id, buckets, folder))
    if plan and not arguments.dry_run:
        if not (arguments.yes or aws.local_url):
            console.say("\n".join(f"  {steps.summary(step)}" for step in plan if isinstance(step, Call)))
            console.confirm(f"Remove {arguments.adapter} from {name}?", already_confirmed=False)
        execute.run(aws, plan)
    unchanged = f"{name} has no adapter {arguments.adapter}."
    _report(arguments, plan, unchanged, done=f"{arguments.adapter} is removed from {name}.")


def _list(aws: Aws, arguments: argparse.Namespace) -> None:
    name = arguments.name
    if not (aws.local_url or observe.describe_endpoint(aws, name)):
        raise CommandError(f"there is no endpoint {name} in {aws.region}")
    listed = account.on_endpoint(aws, name)
    if arguments.json:
        console.show_json({"endpoint": name, "adapters": [*map(_facts, listed)]})
    elif listed:
        console.show(console.table([("ADAPTER", "STATUS", "ARCHIVE", ""), *map(_row, listed)]))
    else:
        console.show(f"{name} has no adapters.")


def _facts(adapter: AdapterComponent) -> dict[str, object]:
    return {
        "name": adapter.name,
        "status": adapter.status,
        "failure": adapter.failure,
        "artifact_url": adapter.artifact_url,
        "managed": adapter.is_managed,
    }


def _row(adapter: AdapterComponent) -> tuple[str, ...]:
    remarks = [" ".join((adapter.failure or "").split()), "" if adapter.is_managed else "(not made by Mainstay)"]
    return adapter.name, adapter.status, adapter.artifact_url, " ".join(remarks).strip()


def _report(arguments: argparse.Namespace, plan: list[Step], unchanged: str, done: str) -> None:
    if arguments.json:
        identity = {"endpoint": arguments.name, "adapter": arguments.adapter}
        outcome = {"changed": bool(plan), "dry_run": arguments.dry_run, "steps": [*map(steps.as_json, plan)]}
        console.show_json(identity | outcome)
    elif not plan:
        console.show(f"Nothing to do: {unchanged}")
    elif arguments.dry_run:
        execute.print_steps(plan)
    else:
        console.show(done)
