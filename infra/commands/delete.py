"""`mainstay delete`. It goes by tags alone, so it also clears up after a run that failed or was cut short."""

import argparse

from mainstay.infra import console
from mainstay.infra.aws import adapters, dependents, execute, observe, secrets, uploads, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import options
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import autoscaling, monitoring, names, removal, steps
from mainstay.infra.planning.adapters import AdapterComponent
from mainstay.infra.planning.spec import Json, Kind
from mainstay.infra.planning.steps import Call, Step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    options.add_dry_run(parser)
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")
    parser.add_argument("--bucket", type=options.bucket, help="look here too, for an upload that was never deployed")


def run(arguments: argparse.Namespace) -> int:
    aws = Aws(arguments.profile, arguments.region)
    name = arguments.name
    state = observe.read_monitoring(aws, aws.endpoint_id(name))
    plan, own_adapters = _delete_endpoint(aws, name, arguments.dry_run)
    observe.look_up(aws, state, observe.release_names(aws, name))
    endpoint_stays = steps.has_call(plan, "delete_tags")
    if endpoint_stays:  # so does its scaling, which could not leave zero instances without this
        state.owned.alarms.pop(state.endpoint_id.alarm(monitoring.WAKE), None)
    other_buckets = [arguments.bucket, *(state.endpoint_id.upload_bucket(each.artifact_url) for each in own_adapters)]
    uploaded = uploads.owned(aws, state.endpoint_id, removal.upload_buckets(state) | set(filter(None, other_buckets)))
    secret_arns = secrets.owned_arns(aws, state.endpoint_id, state.owned.models.values())
    cleanup = removal.delete_owned(state, uploaded, secret_arns)
    if cleanup:
        dependents.check_none(aws, state, endpoint_stays=endpoint_stays)
    plan += cleanup
    if plan and not arguments.dry_run:
        if not arguments.yes:
            console.say("\n".join(f"  {steps.summary(step)}" for step in plan if isinstance(step, Call)))
        console.confirm(f"Delete all this from the account {aws.account} in {aws.region}?", arguments.yes)
        execute.run(aws, plan)
    if arguments.json:
        outcome = {"endpoint": name, "changed": bool(plan), "dry_run": arguments.dry_run}
        console.show_json(outcome | {"steps": [*map(steps.as_json, plan)]})
    elif not plan:
        console.show(f"Nothing to do: nothing in {aws.region} is tagged {names.OWNER}={name}.")
    elif arguments.dry_run:
        execute.print_steps(plan)
    elif endpoint_stays:
        console.show(f"What Mainstay made for {name} is deleted. {name} itself goes on serving.")
    else:
        console.show(f"{name} is deleted. Its log stays in CloudWatch, and any results of its calls in S3.")
    return 0


def _delete_endpoint(aws: Aws, name: str, dry_run: bool) -> tuple[list[Step], list[AdapterComponent]]:
    """Return the steps that delete the endpoint, and the adapters that go with it.

    It is read here, since its config or model may be gone already.
    """
    endpoint = observe.describe_endpoint(aws, name)
    if endpoint and not names.is_ours(observe.tags_of(aws, endpoint["EndpointArn"]), name):
        raise CommandError(
            f"{name} is not tagged {names.OWNER}={name}, so Mainstay leaves it and all that it uses alone"
        )
    if endpoint and not dry_run:  # SageMaker deletes nothing that is changing
        waiting.for_earlier_run(aws, name)
        endpoint = observe.describe_endpoint(aws, name)
    if not endpoint:
        return [], []
    config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=endpoint["EndpointConfigName"])
    has_own_model = config and "ModelName" in config["ProductionVariants"][0]
    if config and has_own_model and not names.is_ours(observe.tags_of(aws, config["EndpointConfigArn"]), name):
        return _give_back(name, endpoint, observe.tags_of(aws, endpoint["EndpointArn"])), []
    components = [] if has_own_model else observe.components_on(aws, name)
    has_component = name in components and observe.own_component(aws, name) is not None
    own_adapters = [adapter for adapter in adapters.on_endpoint(aws, name) if adapter.is_managed] if components else []
    own = {adapter.name for adapter in own_adapters} | ({name} if has_component else set())
    if others := [component for component in components if component not in own]:
        raise CommandError(f"{name} also serves {', '.join(others)}, which Mainstay did not make: delete those first")
    if own_adapters and not dry_run:
        own_adapters = [adapter for each in own_adapters if (adapter := adapters.settled(aws, each))]
    plan = _deregister_scaling(aws, name, endpoint, has_component)
    plan += [step for adapter in own_adapters for step in removal.delete_component(adapter.name)]
    return plan + removal.delete_endpoint(name, has_component), own_adapters


def _deregister_scaling(aws: Aws, name: str, endpoint: Json, has_component: bool) -> list[Step]:
    targets = [autoscaling.target(name, "scale-to-zero", variant="")] if has_component else []
    for variant in endpoint.get("ProductionVariants", []):
        serverless = variant.get("CurrentServerlessConfig")
        if autoscaling.is_possible(serverless):
            kind: Kind = "serverless" if serverless else "instances"
            targets.append(autoscaling.target(name, kind, variant["VariantName"]))
    plan: list[Step] = []
    for target in targets:
        registered, _ = observe.read_scaling(aws, target)
        plan += autoscaling.steps(target, registered, wanted=None)
    return plan


def _give_back(name: str, endpoint: Json, tags: dict[str, str]) -> list[Step]:
    """Return the step that only untags an endpoint that was taken over, and still or again runs its own config."""
    if names.packed_keys(tags, names.SAVED_SCALING):
        raise CommandError(
            f"{name}'s scaling is set aside: run `mainstay rollback {name} --to {endpoint['EndpointConfigName']}` first"
        )
    console.say(f"{name} runs {endpoint['EndpointConfigName']}, which is not Mainstay's, so it and its scaling stay.")
    return steps.delete_tags(endpoint["EndpointArn"], [key for key in tags if key.startswith(names.PREFIX)])
