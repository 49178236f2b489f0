"""The question that deploy and rollback ask before they delete an inference component."""

import argparse

from infra import console
from infra.account import observe
from infra.account.session import Aws
from infra.planning import steps
from infra.planning.steps import Plan


def to_replace_component(aws: Aws, name: str, plan: Plan, arguments: argparse.Namespace) -> None:
    if not steps.has_call(plan.steps, "delete_inference_component"):
        return
    console.say(
        f"After a failure SageMaker cannot update the component {name}, so it will be deleted and made anew. Any copy"
        " that still answers stops."
    )
    if adapters := observe.adapters_of(aws, name):
        console.say(f"Its adapters are deleted with it, and are not made anew: {', '.join(adapters)}.")
    if not arguments.dry_run:
        console.confirm(f"Delete the component {name} and make it anew?", arguments.yes)
