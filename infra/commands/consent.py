"""The question that deploy and rollback ask before they delete an endpoint or an inference component."""

import argparse

from mainstay.infra import console
from mainstay.infra.aws import observe
from mainstay.infra.aws.session import Aws
from mainstay.infra.planning import remake, steps
from mainstay.infra.planning.live import Live
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.steps import Plan


def to_replace(aws: Aws, live: Live, spec: Spec, plan: Plan, arguments: argparse.Namespace) -> None:
    """Say what the plan deletes and makes anew, and what is lost by that. Raises unless the user agrees."""
    old = live.endpoint
    whole = steps.has_call(plan.steps, "delete_endpoint")
    if not old or not (whole or steps.has_call(plan.steps, "delete_inference_component")):
        return
    subject = f"the {'endpoint' if whole else 'component'} {old.name}"
    console.say(f"After a failure SageMaker cannot update {subject}, so it will be deleted and made anew.")
    if whole and not remake.needs_consent(live, old):
        return
    console.say("Whatever still answers stops until then." + (f" {remake.outlook(old, spec)}" if whole else ""))
    if old.component and (adapters := observe.adapters_of(aws, old.name)):
        console.say(f"Its adapters are deleted with it, and are not made anew: {', '.join(adapters)}.")
    for loss in remake.losses(old, whole):
        console.say(loss)
    if not arguments.dry_run:
        console.confirm(f"Delete {subject} and make it anew?", arguments.yes)
