"""The question that deploy and rollback ask before they delete an endpoint or an inference component."""

import argparse

from mainstay.infra import console
from mainstay.infra.aws import adapters
from mainstay.infra.aws.session import Aws
from mainstay.infra.planning import recreate, steps
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import AccountState
from mainstay.infra.planning.steps import Plan


def before_recreating(aws: Aws, state: AccountState, spec: Spec, plan: Plan, arguments: argparse.Namespace) -> None:
    """Print what the plan deletes and recreates, and what is lost by that. Raises unless the user agrees."""
    old = state.endpoint
    whole_endpoint = steps.has_call(plan.steps, "delete_endpoint")
    if not old or not (whole_endpoint or steps.has_call(plan.steps, "delete_inference_component")):
        return
    subject = f"the {'endpoint' if whole_endpoint else 'component'} {old.name}"
    console.say(f"After a failure SageMaker cannot update {subject}, so it will be deleted and made anew.")
    if whole_endpoint and not recreate.needs_confirmation(state, old):
        return
    downtime = "Whatever still answers stops until then."
    console.say(f"{downtime} {recreate.describe_new(old, spec)}" if whole_endpoint else downtime)
    if old.component and (lost := [adapter.name for adapter in adapters.on_endpoint(aws, old.name)]):
        console.say(f"Its adapters are deleted with it, and are not made anew: {', '.join(lost)}.")
    for loss in recreate.losses(old, whole_endpoint):
        console.say(loss)
    if not arguments.dry_run:
        console.confirm(f"Delete {subject} and make it anew?", arguments.yes)
