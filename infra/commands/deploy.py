"""`mainstay deploy`: look, decide and check; only then change anything."""

import argparse
from dataclasses import fields, replace

from mainstay.infra import console
from mainstay.infra.aws import execute, observe, preflight, uploads, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import checks, consent, secret_variables
from mainstay.infra.commands.deploy_options import add_arguments
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import (
    deployment,
    instances,
    monitoring,
    overrides,
    rollout,
    secrets,
    sizing,
    sources,
    steps,
    variables,
)
from mainstay.infra.planning.deployment import RolloutPolicy
from mainstay.infra.planning.live import Endpoint, Live
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.sizing import Image
from mainstay.infra.planning.spec import Json, Spec, differences
from mainstay.infra.planning.steps import Plan, Step

__all__ = ["add_arguments", "run"]

_NO_ACCOUNT = "000000000000"


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name or arguments.from_endpoint
    if not name:
        raise CommandError("name the endpoint: `mainstay deploy NAME ...`")
    if arguments.model and (named := variables.given(dict(arguments.env), *variables.MODEL)):
        raise CommandError(f"--model and --env {named} both name the model: pass one of them")
    session = Aws(arguments.profile, arguments.region)
    # A dry run can be tried with no account at all.
    offline = arguments.dry_run and not arguments.from_endpoint and not session.session.get_credentials()
    aws = None if offline else session
    if aws:
        earlier = None if arguments.dry_run else waiting.for_earlier_run(aws, name)
        live = observe.read(aws, name)
    else:
        earlier, live = None, Live(session.place(name, _NO_ACCOUNT))
        console.say("There are no AWS credentials, so this is the plan for an empty account.")
    if arguments.dry_run and live.endpoint and live.endpoint.status in waiting.BUSY:
        console.say(f"{name} is {live.endpoint.status}. A real run waits for that to end, and plans from there.")
    source = _source(session, live, arguments.from_endpoint)
    if arguments.from_endpoint and source and not source.runs_mainstay:
        sources.check_server(source.name, source.spec, arguments.assume_tgi)
    spec, preparing = _decide(aws, live, source, arguments)
    guard = _guard(live, source, spec, arguments)
    if aws:
        _check_alarms(aws, guard.alarms)
    plan = _plan(aws, live, spec, guard)
    plan = plan._replace(steps=preparing + plan.steps)

    if earlier and earlier[0].release == plan.release:  # it is not sent out again only to fail again
        execute.judge_earlier(session, plan, *earlier)
    before = live.latest or source
    changes = differences(before.in_effect if before else None, spec)
    if plan.steps:
        notes = [*plan.notes, *_notes(source, spec, arguments)]
        _announce(arguments, live, changes, notes)
        consent.to_replace(session, live, spec, plan, arguments)
    if not arguments.dry_run:
        execute.run(session, preparing)
        rest = plan._replace(steps=plan.steps[len(preparing) :])
        if rest.steps and live.endpoint and live.endpoint.registered and live.endpoint.status != "Failed":
            rest = _plan_again(session, live.endpoint, spec, guard)
        execute.roll_out(session, rest)
        plan = rest._replace(steps=preparing + rest.steps)
    _report(arguments, live.place, spec, plan, changes)
    return 0


def _plan(aws: Aws | None, live: Live, spec: Spec, guard: RolloutPolicy) -> Plan:
    """Plan the rollout, with whatever earlier runs left of the model and the config that it needs."""
    if aws and (not live.endpoint or live.endpoint.status == "Failed"):
        observe.look_up(aws, live, [spec.config_name(live.place.name)])
    target = rollout.target_for(live, spec)
    if aws:
        observe.look_up(aws, live, [target.release, target.config])
    return rollout.deploy(live, target, guard)


def _plan_again(aws: Aws, seen: Endpoint, spec: Spec, guard: RolloutPolicy) -> Plan:
    """Plan for the count that scaling has reached since `seen`. Checks, a question and an upload can take an hour."""
    waiting.for_earlier_run(aws, seen.name)
    live = observe.read(aws, seen.name)
    now = live.endpoint
    if not now or now.release != seen.release or (now.has_failed and not seen.has_failed):
        raise CommandError(f"{seen.name} was changed, or has failed, since this command began: run it again")
    if spec.scaling:
        spec = replace(spec, count=min(max(now.spec.count, spec.scaling.least), spec.scaling.most))
    return _plan(aws, live, spec, guard)


def _source(aws: Aws, live: Live, other: str | None) -> Endpoint | None:
    """The endpoint whose settings are the start."""
    name = live.place.name
    if live.endpoint and not live.endpoint.ours and other != name:
        raise CommandError(f"{name} exists, and Mainstay did not make it: pass --from-endpoint {name} to take it over")
    source = observe.read(aws, other).endpoint if other and other != name else live.latest
    if other and not source:
        raise CommandError(f"there is no endpoint {other} in {aws.region}")
    if live.remains:
        console.say(f"{name} was deleted after a failure, to be made anew. This run goes on with that.")
        return live.remains
    if live.endpoint and source is not live.endpoint:
        console.say(f"{name} exists already, so it keeps its own settings and takes none from {other}.")
        return live.endpoint
    if live.endpoint and not live.endpoint.ours and (stack := live.endpoint.tags.get("aws:cloudformation:stack-name")):
        console.say(f"{name} belongs to the CloudFormation stack {stack}, whose next update would undo this.")
    return source


def _decide(
    aws: Aws | None, live: Live, source: Endpoint | None, arguments: argparse.Namespace
) -> tuple[Spec, list[Step]]:
    """What the endpoint is to be, and the steps that store its secret and its model."""
    place, base = live.place, source.spec if source else Spec()
    is_copy = source is not None and source.name != place.name
    if source and is_copy:
        base, notes = overrides.moved(base, source.name, place.name)
        for note in notes:
            console.say(note)
    if not (source and source.runs_mainstay):
        base = replace(base, alerts=monitoring.alerts_of(place, live.around.alarms))
    stored = secret_variables.read(aws, base, arguments)
    if source and stored.arn == source.spec.environment.get(secrets.VARIABLE):
        source.spec.secrets = stored.values  # so that a change to one is listed
    sealed_base, base = base, secret_variables.opened(base, stored)
    asked = overrides.Overrides(**{each.name: getattr(arguments, each.name) for each in fields(overrides.Overrides)})
    folder = checks.local_model(arguments.model)
    spec = overrides.apply(base, asked, place.name, None if folder else arguments.model)
    spec.environment.pop(secrets.VARIABLE, None)  # the checks get the variables as the server's settings do
    _require(spec, source, arguments)
    checks.settings(spec, place)

    checker = None if arguments.skip_checks else aws
    image = preflight.image(checker, spec.container["Image"]) if checker else Image(spec.container["Image"])
    spec.container["Image"] = image.uri
    settled = bool(source and source.runs_mainstay)
    no_news = not image.cuda or image.uri == base.container.get("Image")
    sizing.settle_ami(spec, image, arguments.ami_version, keep=settled and no_news)
    role = spec.model["ExecutionRoleArn"]
    spec.model["ExecutionRoleArn"] = (
        preflight.role(checker, place, role) if checker else preflight.role_arn(place, role)
    )

    files, weights = checks.model(aws, place, base, spec, arguments)
    # First in the plan, so that nothing else has been made if a grant is missing.
    preparing = secret_variables.seal(aws, place, sealed_base, spec, stored, arguments, is_copy)
    if folder:
        bucket = arguments.bucket or place.upload_bucket(base.data_uri) or place.bucket
        uri, uploading = uploads.plan(aws, place, bucket, files, archive=spec.kind == "serverless")
        preparing += uploading
        overrides.serve_model(spec, uri)
    sizing.settle_room(
        spec, weights, arguments.startup_seconds, keep=settled and spec.model_source == base.model_source
    )
    return spec, preparing


def _guard(live: Live, source: Endpoint | None, spec: Spec, arguments: argparse.Namespace) -> RolloutPolicy:
    if arguments.canary_percent:
        rollout.check_canary(live.endpoint, spec)
    last = deployment.last_guard(source)
    if not live.latest:  # the alarms of another endpoint watch that one
        last = replace(last, alarms=[]) if spec.kind == "instances" else RolloutPolicy()
    return deployment.with_options(last, arguments.bake_seconds, arguments.canary_percent, arguments.rollback_alarm)


def _require(spec: Spec, source: Endpoint | None, arguments: argparse.Namespace) -> None:
    has = {
        "--image": arguments.image or (source and source.runs_mainstay),
        "--model": arguments.model or spec.data_uri or variables.given(spec.environment, *variables.MODEL),
        "--role": "ExecutionRoleArn" in spec.model,
        "--instance-type": "InstanceType" in spec.variant or spec.kind == "serverless",
    }
    if missing := [option for option, given in has.items() if not given]:
        why = f"{source.name} does not run Mainstay yet" if source and not has["--image"] else "this is a new endpoint"
        raise CommandError(
            f"{why}, so pass {', '.join(missing)}; docs/deploy.md shows how to make the image and the role"
        )


def _check_alarms(aws: Aws, alarms: list[str]) -> None:
    if len(alarms) > 7:
        raise CommandError(
            "SageMaker takes ten rollback alarms and three are Mainstay's: combine yours in a composite one"
        )
    for alarm in alarms:
        found = aws.call(
            "cloudwatch", "describe_alarms", AlarmNames=[alarm], AlarmTypes=["MetricAlarm", "CompositeAlarm"]
        )
        if not (found.get("MetricAlarms") or found.get("CompositeAlarms")):
            raise CommandError(
                f"--rollback-alarm: there is no alarm {alarm!r} in {aws.region}; name others, or '' for none"
            )


def _notes(source: Endpoint | None, spec: Spec, arguments: argparse.Namespace) -> list[str]:
    notes = sources.notes(spec) if arguments.from_endpoint and source and not source.runs_mainstay else []
    instance_type = spec.variant.get("InstanceType", "")
    chosen_now = arguments.kms_key or arguments.instance_type
    if chosen_now and "KmsKeyId" in spec.config and instances.has_local_disk(instance_type):
        notes.append(
            f"The KMS key does not encrypt the local disk of {instance_type}, which holds the model. The instance's"
            " hardware does, with a key of its own."
        )
    return notes


def _announce(arguments: argparse.Namespace, live: Live, changes: list[Json], notes: list[str]) -> None:
    name, old, other = live.place.name, live.endpoint, arguments.from_endpoint
    console.changes(
        f"How {name} will differ from {other}:" if other and not old else f"What will change on {name}:", changes
    )
    for note in notes:
        console.say(note)
    if other and not arguments.dry_run:
        console.confirm(
            f"Take over {name} and update it?" if old and not old.ours else f"Deploy {name}?", arguments.yes
        )


def _report(arguments: argparse.Namespace, place: EndpointId, spec: Spec, plan: Plan, changes: list[Json]) -> None:
    component = place.name if spec.kind == "scale-to-zero" else None
    if arguments.json:
        outcome = {"release": plan.release, "changed": bool(plan.steps), "dry_run": arguments.dry_run}
        where = {"endpoint": place.name, "region": place.region, "inference_component": component}
        console.show_json(where | outcome | {"changes": changes, "steps": [*map(steps.as_json, plan.steps)]})
    elif not plan.steps:
        console.show(f"Nothing to do: {place.name} already serves {plan.release}.")
    elif arguments.dry_run:
        execute.print_steps(plan.steps)
    else:
        console.show(f"{place.name} serves {plan.release}. Try it: mainstay invoke {place.name} --chat 'Hello'")
        if component:
            console.show(f"Callers must pass InferenceComponentName={component}.")
