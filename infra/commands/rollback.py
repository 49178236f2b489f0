"""`mainstay rollback`: returns an endpoint to an earlier release."""

import argparse
from dataclasses import replace

from mainstay.infra import console
from mainstay.infra.aws import execute, observe, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import confirmation, options
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names, release_tags, rollout, steps
from mainstay.infra.planning.spec import Spec, differences
from mainstay.infra.planning.state import AccountState, Endpoint
from mainstay.infra.planning.updates import Target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    options.add_dry_run(parser)
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask before replacing a failed component")
    parser.add_argument(
        "--to", type=options.name, metavar="RELEASE", help="one that `mainstay status` lists, or TGI's endpoint config"
    )


def run(arguments: argparse.Namespace) -> int:
    aws = Aws(arguments.profile, arguments.region)
    name = arguments.name
    if not arguments.dry_run:
        waiting.for_earlier_run(aws, name)
    state = observe.read(aws, name)
    old = state.endpoint
    if not old:
        raise CommandError(f"there is no endpoint {name} in {aws.region}")
    if not old.is_managed:
        raise CommandError(f"Mainstay did not make {name}, so it has no release to return to")
    if old.status == "Failed":
        raise CommandError(f"{name} has failed, and SageMaker cannot update it: `mainstay deploy` makes it anew")
    release = arguments.to or names.rollback_target(old.tags, old.release)
    if not release:
        raise CommandError(
            f"no release before {old.release} is recorded: pass --to with one that `mainstay status` lists"
        )
    target, notes = _target(aws, state, old, release)
    plan = rollout.rollback(state, old, target)
    changes = differences(old.effective_spec, target.spec)
    console.changes(f"What will change on {name}:", changes)
    for note in notes:
        console.say(note)
    confirmation.before_recreating(aws, state, target.spec, plan, arguments)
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


def _is_unmanaged_config(aws: Aws, name: str) -> bool:
    """Return whether no Mainstay endpoint owns the config, as with TGI's. Another's would go when that is deleted."""
    config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=name)
    return config is not None and names.OWNER not in observe.tags_of(aws, config["EndpointConfigArn"])


def _target(aws: Aws, state: AccountState, old: Endpoint, release: str) -> tuple[Target, list[str]]:
    """Return the release as it ran, with today's count, scaling, alarms and tags, and notes on what stays."""
    if release != old.release:
        observe.look_up(aws, state, [release])
        if release not in state.owned.models and not _is_unmanaged_config(aws, release):
            raise CommandError(
                f"{release} is not a release of {old.name}, or no longer exists: `mainstay status` lists them"
            )
    if old.spec.kind == "scale-to-zero":
        return _component_target(aws, state, old, release)
    spec = (
        old.spec if release == old.release else _with_current_settings(observe.release_spec(aws, release, release), old)
    )
    return Target(spec, release, release), []


def _component_target(aws: Aws, state: AccountState, old: Endpoint, release: str) -> tuple[Target, list[str]]:
    """Return the same for a component, from its model's tags. Even the current one may be on a failed one's config."""
    config = release_tags.config_of(state, release)
    observe.look_up(aws, state, [config] if config else [])
    notes = []
    if config and config in state.owned.configs:
        is_current = old.component and release == old.release
        component = old.spec.component(release) if is_current else release_tags.component_of(state, release)
        spec = _with_current_settings(
            release_tags.with_component(observe.release_spec(aws, config, release), component), old
        )
    else:
        spec = replace(old.spec, model=observe.release_spec(aws, old.config_name, release).model)
        if release != old.release:
            notes.append(
                f"Only the image, model, variables, role and VPC of {release} are on record. The AMI, the routing, the"
                " KMS key, the memory and the time-outs stay as they are now: `mainstay deploy` sets those."
            )
    config = old.config_name if old.effective_spec.fleet_config == spec.fleet_config else spec.config_name(old.name)
    observe.look_up(aws, state, [config])
    return Target(spec, release, config), notes


def _with_current_settings(earlier: Spec, old: Endpoint) -> Spec:
    return replace(earlier, count=old.spec.count, scaling=old.spec.scaling, alerts=old.spec.alerts, tags=old.spec.tags)
