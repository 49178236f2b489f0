"""`mainstay rollback`."""

import argparse
from dataclasses import replace

from mainstay.infra import console
from mainstay.infra.aws import execute, observe, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import consent, options
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names, records, rollout, steps
from mainstay.infra.planning.live import Endpoint, Live
from mainstay.infra.planning.moves import Target
from mainstay.infra.planning.spec import Spec, differences


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    options.add_dry_run(parser)
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask before replacing a failed component")
    parser.add_argument(
        "--to", type=options.name, metavar="RELEASE", help="one that `mainstay status` lists, or TGI's endpoint config"
    )


def run(arguments: argparse.Namespace) -> int:
    aws, name = Aws(arguments.profile, arguments.region), arguments.name
    if not arguments.dry_run:
        waiting.for_earlier_run(aws, name)
    live = observe.read(aws, name)
    old = live.endpoint
    if not old:
        raise CommandError(f"there is no endpoint {name} in {aws.region}")
    if not old.ours:
        raise CommandError(f"Mainstay did not make {name}, so it has no release to return to")
    if old.status == "Failed":
        raise CommandError(f"{name} has failed, and SageMaker cannot update it: `mainstay deploy` makes it anew")
    release = arguments.to or names.rollback_target(old.tags, old.release)
    if not release:
        raise CommandError(
            f"no release before {old.release} is recorded: pass --to with one that `mainstay status` lists"
        )
    target, notes = _target(aws, live, old, release)
    plan = rollout.rollback(live, old, target)
    changes = differences(old.in_effect, target.spec)
    console.changes(f"What will change on {name}:", changes)
    for note in notes:
        console.say(note)
    consent.to_replace(aws, live, target.spec, plan, arguments)
    if not arguments.dry_run:
        execute.roll_out(aws, plan)
    if arguments.json:
        outcome = {"endpoint": name, "release": release, "changed": bool(plan.steps), "dry_run": arguments.dry_run}
        console.show_json(outcome | {"changes": changes, "steps": [*map(steps.as_json, plan.steps)]})
    elif arguments.dry_run and plan.steps:
        execute.print_steps(plan.steps)
    elif (release, target.config) == (old.release, old.config_name):
        console.show(f"{name} is already back on {release}. --to chooses another release.")
    else:
        console.show(f"{name} is back on {release}.")
    return 0


def _is_nobodys_config(aws: Aws, name: str) -> bool:
    """As TGI's is. One of another Mainstay endpoint's would go when that is deleted."""
    config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=name)
    return config is not None and names.OWNER not in observe.tags_of(aws, config["EndpointConfigArn"])


def _target(aws: Aws, live: Live, old: Endpoint, release: str) -> tuple[Target, list[str]]:
    """Return the release as it ran, with today's count, scaling, alarms and tags, and notes on what stays."""
    if release != old.release:
        observe.look_up(aws, live, [release])
        if release not in live.around.models and not _is_nobodys_config(aws, release):
            raise CommandError(
                f"{release} is not a release of {old.name}, or no longer exists: `mainstay status` lists them"
            )
    if old.spec.kind == "scale-to-zero":
        return _component_target(aws, live, old, release)
    spec = old.spec if release == old.release else _as_of_today(observe.release_spec(aws, release, release), old)
    return Target(spec, release, release), []


def _component_target(aws: Aws, live: Live, old: Endpoint, release: str) -> tuple[Target, list[str]]:
    """Do the same from the release's record. Even the live release may be on a config that came with a failed one."""
    config = records.config_of(live, release)
    observe.look_up(aws, live, [config] if config else [])
    notes = []
    if config and config in live.around.configs:
        is_live = old.component and release == old.release
        component = old.spec.component(release) if is_live else records.component_of(live, release)
        spec = _as_of_today(records.with_component(observe.release_spec(aws, config, release), component), old)
    else:
        spec = replace(old.spec, model=observe.release_spec(aws, old.config_name, release).model)
        if release != old.release:
            notes.append(
                f"Only the image, model, variables, role and VPC of {release} are on record. The AMI, the routing, the"
                " KMS key, the memory and the time-outs stay as they are now: `mainstay deploy` sets those."
            )
    config = old.config_name if old.in_effect.fleet == spec.fleet else spec.config_name(old.name)
    observe.look_up(aws, live, [config])
    return Target(spec, release, config), notes


def _as_of_today(then: Spec, old: Endpoint) -> Spec:
    return replace(then, count=old.spec.count, scaling=old.spec.scaling, alerts=old.spec.alerts, tags=old.spec.tags)
