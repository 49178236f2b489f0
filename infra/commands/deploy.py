"""`mainstay deploy`: observe the account, plan and check, and only then change anything."""

import argparse
from dataclasses import fields, replace

from mainstay.infra import console
from mainstay.infra.aws import adapters as observed_adapters
from mainstay.infra.aws import async_results, capacity_checks, execute, models, observe, preflight, uploads, waiting
from mainstay.infra.aws.session import NO_ACCOUNT, Aws
from mainstay.infra.commands import checks, confirmation, export, migrate, secret_variables
from mainstay.infra.commands.deploy_options import add_arguments
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import (
    adapters,
    asynchronous,
    deployment_config,
    instances,
    monitoring,
    names,
    overrides,
    rollout,
    secrets,
    sizing,
    steps,
    variables,
)
from mainstay.infra.planning.asynchronous import AsyncOptions
from mainstay.infra.planning.deployment_config import RolloutPolicy
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.overrides import Overrides
from mainstay.infra.planning.sizing import Image
from mainstay.infra.planning.spec import Json, Spec, differences
from mainstay.infra.planning.state import AccountState, Endpoint
from mainstay.infra.planning.steps import Plan, Step
from mainstay.installation import docs_page

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name or arguments.from_endpoint
    if not name:
        raise CommandError("name the endpoint: `mainstay deploy NAME ...`")
    if arguments.model and (variable := variables.first_set(dict(arguments.env), *variables.MODEL)):
        raise CommandError(f"--model and --env {variable} both name the model: pass one of them")
    session = Aws(arguments.profile, arguments.region)
    # A dry run can be tried with no account at all.
    offline = arguments.dry_run and not arguments.from_endpoint and not session.session.get_credentials()
    aws = None if offline else session
    earlier = None if arguments.dry_run or arguments.export else waiting.for_earlier_run(session, name)
    if aws and arguments.export:
        state = _state_for_export(aws, name, arguments.from_endpoint)
    elif aws:
        state = observe.read(aws, name)
    else:
        state = AccountState(session.endpoint_id(name, NO_ACCOUNT))
        console.say("There are no AWS credentials, so this is the plan for an empty account.")
    if arguments.dry_run and state.endpoint and state.endpoint.status in waiting.BUSY:
        console.say(f"{name} is {state.endpoint.status}. A real run waits for that to end, and plans from there.")
    source = _source(session, state, arguments.from_endpoint)
    if source and not source.runs_mainstay:
        migrate.server_of(source, arguments)  # refuses before any other option is asked for
    spec, storage_steps = _wanted_spec(aws, state, source, arguments)
    policy = _rollout_policy(state, source, spec, arguments)
    if aws:
        _check_alarms(aws, policy.alarms)
    if arguments.export:
        for note in _notes(aws, source, spec, arguments):
            console.say(note)
        return export.run(aws, state, spec, policy, storage_steps, arguments)
    rollout_plan = _plan(aws, state, spec, policy)
    plan = rollout_plan.preceded_by(storage_steps)

    if earlier and earlier.step.release == plan.release:  # it is not sent out again only to fail again
        execute.check_earlier_rollout(session, plan, earlier)
    before = state.latest or source
    changes = differences(before.effective_spec if before else None, spec)
    if plan.steps:
        notes = [*plan.notes, *_notes(aws, source, spec, arguments), *_adapter_notes(session, state, spec)]
        _announce(arguments, state, changes, notes)
        confirmation.before_recreating(session, state, spec, plan, arguments)
    if not arguments.dry_run:
        execute.run(session, storage_steps)
        old = state.endpoint
        if rollout_plan.steps and old and old.registered_scaling and old.status != "Failed":
            rollout_plan = _plan_again(session, old, spec, policy)
        execute.roll_out(session, rollout_plan)
        plan = rollout_plan.preceded_by(storage_steps)
    _report(arguments, state.endpoint_id, spec, plan, changes)
    return 0


def _state_for_export(aws: Aws, name: str, from_endpoint: str | None) -> AccountState:
    """Read the endpoint, unless it is a stack's: the options alone then give that stack's next template."""
    description = observe.describe_endpoint(aws, name)
    is_in_stack = description and names.STACK in observe.tags_of(aws, description["EndpointArn"])
    return AccountState(aws.endpoint_id(name)) if is_in_stack and from_endpoint != name else observe.read(aws, name)


def _plan(aws: Aws | None, state: AccountState, spec: Spec, policy: RolloutPolicy) -> Plan:
    """Plan the rollout, with whatever earlier runs left of the model and the config that it needs."""
    if aws and (not state.endpoint or state.endpoint.status == "Failed"):
        observe.look_up(aws, state, [spec.config_name(state.endpoint_id.name)])
    target = rollout.target_for(state, spec)
    if aws:
        observe.look_up(aws, state, [target.release, target.config])
    return rollout.deploy(state, target, policy)


def _plan_again(aws: Aws, seen: Endpoint, spec: Spec, policy: RolloutPolicy) -> Plan:
    """Plan for the count that scaling has reached since `seen`. Checks, a question and an upload can take an hour."""
    waiting.for_earlier_run(aws, seen.name)
    state = observe.read(aws, seen.name)
    now = state.endpoint
    if not now or now.release != seen.release or (now.has_failed and not seen.has_failed):
        raise CommandError(f"{seen.name} was changed, or has failed, since this command began: run it again")
    if spec.scaling:
        spec = replace(spec, count=spec.scaling.clamp(now.spec.count))
    return _plan(aws, state, spec, policy)


def _source(aws: Aws, state: AccountState, from_endpoint: str | None) -> Endpoint | None:
    """Return the endpoint whose settings the options are applied to, if there is one."""
    name = state.endpoint_id.name
    old = state.endpoint
    if old and not old.is_managed and from_endpoint != name:
        raise CommandError(f"{name} exists, and Mainstay did not make it: pass --from-endpoint {name} to take it over")
    source = observe.read(aws, from_endpoint).endpoint if from_endpoint and from_endpoint != name else state.latest
    if from_endpoint and not source:
        raise CommandError(f"there is no endpoint {from_endpoint} in {aws.region}")
    if state.deleted_endpoint:
        console.say(f"{name} was deleted after a failure, to be made anew. This run goes on with that.")
        return state.deleted_endpoint
    if old and source is not old:
        console.say(f"{name} exists already, so it keeps its own settings and takes none from {from_endpoint}.")
        return old
    return source


def _wanted_spec(
    aws: Aws | None, state: AccountState, source: Endpoint | None, arguments: argparse.Namespace
) -> tuple[Spec, list[Step]]:
    """Return what the endpoint is to be, and the steps that store its secret and upload its model."""
    endpoint_id = state.endpoint_id
    is_copy = source is not None and source.name != endpoint_id.name
    runs_mainstay = source is not None and source.runs_mainstay
    deployed = _base_spec(state, source)
    stored = secret_variables.read(aws, deployed, arguments)
    if source and stored.arn == source.spec.environment.get(secrets.VARIABLE):
        source.spec.secrets = stored.values  # so that a change to one is listed
    base = secret_variables.merged(deployed, stored)

    options = Overrides(**{field.name: getattr(arguments, field.name) for field in fields(Overrides)})
    async_options = AsyncOptions(**{field.name: getattr(arguments, field.name) for field in fields(AsyncOptions)})
    folder = models.local_path(arguments.model)
    bucket = arguments.bucket or endpoint_id.upload_bucket(base.data_uri) or endpoint_id.bucket
    spec = asynchronous.apply(base, async_options, endpoint_id.name, bucket)
    spec = overrides.apply(spec, options, endpoint_id.name, model=None if folder else arguments.model)
    spec.environment.pop(secrets.VARIABLE, None)  # the checks get the variables as the server's settings do
    _require_options(spec, source, arguments)
    if source and not runs_mainstay:
        migrate.keep_behaviour(aws, source, spec, arguments)
    checks.settings(aws, endpoint_id, base, spec, arguments)

    preflight_aws = None if arguments.skip_checks else aws
    image = preflight.image(preflight_aws, spec.container["Image"]) if preflight_aws else Image(spec.container["Image"])
    spec.container["Image"] = image.uri
    may_have_new_cuda = bool(image.cuda) and image.uri != base.container.get("Image")
    sizing.choose_ami(spec, image, arguments.ami_version, keep=runs_mainstay and not may_have_new_cuda)
    role = spec.model["ExecutionRoleArn"]
    if preflight_aws:
        spec.model["ExecutionRoleArn"] = preflight.role(preflight_aws, endpoint_id, role)
        capacity_checks.reservation(preflight_aws, spec, state.latest)
        async_results.check_role(preflight_aws, endpoint_id, spec, deployed)
    else:
        spec.model["ExecutionRoleArn"] = preflight.role_arn(endpoint_id, role)

    files, weights = checks.model(aws, endpoint_id, base, spec, arguments)
    # First in the plan, so that nothing else has been made if a grant is missing.
    storage_steps = secret_variables.extract(aws, endpoint_id, deployed, spec, stored, arguments, is_copy)
    if folder:
        uri, upload_steps = uploads.plan(aws, endpoint_id, bucket, files, archive=spec.kind == "serverless")
        storage_steps += upload_steps
        overrides.set_model(spec, uri)
    is_same_model = spec.model_source == base.model_source
    sizing.choose_timeouts_and_volume(spec, weights, arguments.startup_seconds, keep=runs_mainstay and is_same_model)
    adapters.turn_routes_on(spec, deployed=None if is_copy else deployed)
    asynchronous.fit_server(spec, deployed, given=dict(arguments.env))
    if aws:
        bucket_steps = async_results.plan(aws, endpoint_id, spec, deployed)
        storage_steps += [step for step in bucket_steps if step not in storage_steps]
    return spec, storage_steps


def _base_spec(state: AccountState, source: Endpoint | None) -> Spec:
    """Return the spec that the options are applied to."""
    base = source.spec if source else Spec()
    if source and source.name != state.endpoint_id.name:
        base, notes = overrides.for_new_name(base, source.name, state.endpoint_id.name)
        for note in notes:
            console.say(note)
    if not (source and source.runs_mainstay):
        base = replace(base, alerts=monitoring.alerts_of(state.endpoint_id, state.owned.alarms))
    return base


def _rollout_policy(
    state: AccountState, source: Endpoint | None, spec: Spec, arguments: argparse.Namespace
) -> RolloutPolicy:
    if arguments.rolling_percent:
        if arguments.canary_percent:
            raise CommandError("--canary-percent needs a second fleet, and --rolling-percent has none: pass one")
        rollout.check_rolling(state.endpoint, spec)
    if arguments.canary_percent:
        rollout.check_canary(state.endpoint, spec)
    last = deployment_config.last_policy(source)
    if not state.latest:  # the alarms of another endpoint watch that one
        last = replace(last, alarms=[]) if spec.kind == "instances" else RolloutPolicy()
    return deployment_config.with_options(
        last, arguments.bake_seconds, arguments.canary_percent, arguments.rolling_percent, arguments.rollback_alarm
    )


def _require_options(spec: Spec, source: Endpoint | None, arguments: argparse.Namespace) -> None:
    has = {
        "--image": arguments.image or (source and source.runs_mainstay),
        "--model": arguments.model or spec.data_uri or variables.first_set(spec.environment, *variables.MODEL),
        "--role": "ExecutionRoleArn" in spec.model,
        "--instance-type": spec.instance_types or spec.kind == "serverless",
    }
    if missing := [option for option, is_set in has.items() if not is_set]:
        why = f"{source.name} does not run Mainstay yet" if source and not has["--image"] else "this is a new endpoint"
        raise CommandError(
            f"{why}, so pass {', '.join(missing)}; to make the image and the role, see {docs_page('deploy.md')}"
        )


def _check_alarms(aws: Aws, alarms: list[str]) -> None:
    if len(alarms) > 7:
        raise CommandError(
            "SageMaker takes ten rollback alarms and three are Mainstay's: combine yours in a composite one"
        )
    for alarm in alarms:
        reply = aws.call(
            "cloudwatch", "describe_alarms", AlarmNames=[alarm], AlarmTypes=["MetricAlarm", "CompositeAlarm"]
        )
        if not (reply.get("MetricAlarms") or reply.get("CompositeAlarms")):
            raise CommandError(
                f"--rollback-alarm: there is no alarm {alarm!r} in {aws.region}; name others, or '' for none"
            )


def _notes(aws: Aws | None, source: Endpoint | None, spec: Spec, arguments: argparse.Namespace) -> list[str]:
    notes = migrate.notes(aws, source, spec, arguments) if source and not source.runs_mainstay else []
    is_taken_over = source and not source.is_managed and arguments.name in (None, source.name) and not arguments.export
    if source and is_taken_over and (stack := source.tags.get(names.STACK)):
        notes.append(
            f"{source.name} belongs to the CloudFormation stack {stack}, whose next update would undo this. --export"
            " writes a template instead."
        )
    instance_type = next(filter(instances.has_local_disk, spec.instance_types), None)
    chosen_now = arguments.kms_key or arguments.instance_type
    if chosen_now and "KmsKeyId" in spec.config and instance_type:
        notes.append(
            f"The KMS key does not encrypt the local disk of {instance_type}, which holds the model. The instance's"
            " hardware does, with a key of its own."
        )
    return notes


def _adapter_notes(aws: Aws, state: AccountState, spec: Spec) -> list[str]:
    old = state.endpoint
    if not (old and old.component and (effect := adapters.effect_of_deploy(old.spec, spec))):
        return []
    listed = ", ".join(adapter.name for adapter in observed_adapters.on_endpoint(aws, old.name))
    return [f"{effect}: {listed}."] if listed else []


def _announce(arguments: argparse.Namespace, state: AccountState, changes: list[Json], notes: list[str]) -> None:
    """Print what will change, and ask first where `--from-endpoint` is given."""
    name = state.endpoint_id.name
    old = state.endpoint
    if arguments.from_endpoint and not old:
        console.changes(f"How {name} will differ from {arguments.from_endpoint}:", changes)
    else:
        console.changes(f"What will change on {name}:", changes)
    for note in notes:
        console.say(note)
    if arguments.from_endpoint and not arguments.dry_run:
        question = f"Take over {name} and update it?" if old and not old.is_managed else f"Deploy {name}?"
        console.confirm(question, arguments.yes)


def _report(
    arguments: argparse.Namespace, endpoint_id: EndpointId, spec: Spec, plan: Plan, changes: list[Json]
) -> None:
    component = endpoint_id.name if spec.kind == "scale-to-zero" else None
    if arguments.json:
        outcome = {"release": plan.release, "changed": bool(plan.steps), "dry_run": arguments.dry_run}
        identity = {"endpoint": endpoint_id.name, "region": endpoint_id.region, "inference_component": component}
        identity["async_output"] = asynchronous.facts(spec)["output"]
        console.show_json(identity | outcome | {"changes": changes, "steps": [*map(steps.as_json, plan.steps)]})
    elif not plan.steps:
        console.show(f"Nothing to do: {endpoint_id.name} already serves {plan.release}.")
    elif arguments.dry_run:
        execute.print_steps(plan.steps)
    else:
        console.show(
            f"{endpoint_id.name} serves {plan.release}. Try it: mainstay invoke {endpoint_id.name} --chat 'Hello'"
        )
        if component:
            console.show(f"Callers must pass InferenceComponentName={component}.")
        if spec.is_async:
            console.show(f"Callers use InvokeEndpointAsync. The answers go to {asynchronous.facts(spec)['output']}")
