"""`mainstay delete`. It goes by tags alone, so it also clears up after a run that failed or was cut short."""

import argparse

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors, execute, observe, secrets, sharing, uploads, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import options
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names, removal, scaling, steps
from mainstay.infra.planning.live import Live
from mainstay.infra.planning.spec import Json
from mainstay.infra.planning.steps import Call, Step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    options.add_dry_run(parser)
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")
    parser.add_argument("--bucket", type=options.bucket, help="look here too, for an upload that was never deployed")


def run(arguments: argparse.Namespace) -> int:
    aws, name = Aws(arguments.profile, arguments.region), arguments.name
    live = observe.surroundings(aws, aws.place(name))
    plan = _endpoint(aws, name, arguments.dry_run)
    observe.look_up(aws, live, observe.release_names(aws, name))
    given_back = steps.has_call(plan, "delete_tags")
    uploaded = _uploads(aws, live, arguments.bucket)
    around = removal.surroundings(live, uploaded, secrets.ours(aws, live.place, live.around.models.values()))
    if around:
        sharing.check_unshared(aws, live, endpoint_stays=given_back)
    plan += around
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
    elif given_back:
        console.show(f"What Mainstay made for {name} is deleted. {name} itself goes on serving.")
    else:
        console.show(f"{name} is deleted. Its log stays in CloudWatch.")
    return 0


def _endpoint(aws: Aws, name: str, dry_run: bool) -> list[Step]:
    """Read on its own, since an endpoint whose config or model has gone must still be deletable."""
    found = observe.describe_endpoint(aws, name)
    if found and not names.is_ours(observe.tags_of(aws, found["EndpointArn"]), name):
        raise CommandError(
            f"{name} is not tagged {names.OWNER}={name}, so Mainstay leaves it and all that it uses alone"
        )
    if found and not dry_run:  # SageMaker deletes nothing that is changing
        waiting.for_earlier_run(aws, name)
        found = observe.describe_endpoint(aws, name)
    if not found:
        return []
    config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=found["EndpointConfigName"])
    plain = config and "ModelName" in config["ProductionVariants"][0]
    if config and plain and not names.is_ours(observe.tags_of(aws, config["EndpointConfigArn"]), name):
        return _give_back(name, found, observe.tags_of(aws, found["EndpointArn"]))
    components = [] if plain else observe.components_on(aws, name)
    has_component = name in components and observe.own_component(aws, name) is not None
    if others := [each for each in components if not (each == name and has_component)]:
        raise CommandError(f"{name} also serves {', '.join(others)}, which Mainstay did not make: delete those first")
    targets: list[Json] = [scaling.target(name, "scale-to-zero", "")] if has_component else []
    for variant in found.get("ProductionVariants", []):
        serverless = variant.get("CurrentServerlessConfig")
        if scaling.is_possible(serverless):
            targets.append(scaling.target(name, "serverless" if serverless else "instances", variant["VariantName"]))
    unscale = [step for where in targets for step in scaling.steps(where, observe.read_scaling(aws, where)[0], None)]
    return unscale + removal.endpoint(name, has_component)


def _give_back(name: str, found: Json, tags: dict[str, str]) -> list[Step]:
    """An endpoint that was taken over, and still or again runs its own config, is its owner's."""
    if names.parking(tags):
        raise CommandError(
            f"{name}'s scaling is set aside: run `mainstay rollback {name} --to {found['EndpointConfigName']}` first"
        )
    console.say(f"{name} runs {found['EndpointConfigName']}, which is not Mainstay's, so it and its scaling stay.")
    ours = [key for key in tags if key.startswith("mainstay:")]
    return [steps.call("sagemaker", "delete_tags", ResourceArn=found["EndpointArn"], TagKeys=ours)]


def _uploads(aws: Aws, live: Live, bucket: str | None) -> dict[str, list[str]]:
    used = removal.buckets(live) | ({bucket} if bucket else set())
    found = {each: uploads.ours(aws, live.place, each) for each in sorted(used)}
    if live.place.bucket not in used:
        try:
            found[live.place.bucket] = uploads.ours(aws, live.place, live.place.bucket)
        except ClientError as error:  # whoever may not list it has not uploaded there
            if not errors.is_denied(error):
                raise
    return found
