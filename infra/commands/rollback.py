"""`mainstay rollback`."""

import argparse
from dataclasses import replace

from infra import console
from infra.account import execute, observe, waiting
from infra.account.session import Aws
from infra.commands import consent, options
from infra.planning import names, rollout, steps
from infra.planning.live import Endpoint, Live
from infra.planning.spec import Spec, differences
from infra.problem import Problem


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
        raise Problem(f"there is no endpoint {name} in {aws.region}")
    if not old.ours:
        raise Problem(f"Mainstay did not make {name}, so it has no release to return to")
    if old.status == "Failed":
        raise Problem(f"{name} has failed, and SageMaker cannot update it: `mainstay deploy` makes it anew")
    release = arguments.to or names.rollback_target(old.tags, old.release)
    if not release:
        raise Problem(f"no release before {old.release} is recorded: pass --to with one that `mainstay status` lists")
    spec = _spec(aws, live, old, release)
    plan = rollout.rollback(live, old, spec, release)
    changes = differences(old.spec, spec)
    console.changes(f"What will change on {name}:", changes)
    consent.to_replace_component(aws, name, plan, arguments)
    if not arguments.dry_run:
        execute.roll_out(aws, plan)
    if arguments.json:
        outcome = {"endpoint": name, "release": release, "changed": bool(plan.steps), "dry_run": arguments.dry_run}
        console.show_json(outcome | {"changes": changes, "steps": [*map(steps.as_json, plan.steps)]})
    elif arguments.dry_run and plan.steps:
        execute.print_steps(plan.steps)
    elif release == old.release:
        console.show(f"{name} is already back on {release}. --to chooses another release.")
    else:
        console.show(f"{name} is back on {release}.")
    return 0


def _is_nobodys_config(aws: Aws, name: str) -> bool:
    """As TGI's is. One of another Mainstay endpoint's would go when that is deleted."""
    config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=name)
    return config is not None and names.OWNER not in observe.tags_of(aws, config["EndpointConfigArn"])


def _spec(aws: Aws, live: Live, old: Endpoint, release: str) -> Spec:
    """The release's model and config, with today's count, scaling, alarms and tags."""
    if release == old.release:
        return old.spec
    observe.look_up(aws, live, [release])
    if release not in live.around.models and not _is_nobodys_config(aws, release):
        raise Problem(f"{release} is not a release of {old.name}, or no longer exists: `mainstay status` lists them")
    zero = old.spec.kind == "scale-to-zero"
    then = observe.release_spec(aws, old.config_name if zero else release, release)
    if zero:
        return replace(old.spec, model=then.model)
    return replace(then, count=old.spec.count, scaling=old.spec.scaling, alerts=old.spec.alerts, tags=old.spec.tags)
