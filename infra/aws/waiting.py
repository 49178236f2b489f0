"""Waits on SageMaker. Its own waiters look at the status alone, and so take a rolled-back update for a success."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from mainstay.infra import console
from mainstay.infra.aws import container_log, observe
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names
from mainstay.infra.planning.spec import Json, specification_of
from mainstay.infra.planning.steps import Bake, Wait

POLL_SECONDS = 15.0
_POLLS_PER_MINUTE = 60 / POLL_SECONDS
# Over SageMaker's own limit on a deployment, which is eight hours.
LIMIT_SECONDS = 9 * 3600
REMIND_SECONDS = 300
BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


class EarlierRollout(NamedTuple):
    """A rollout that was under way when this command began."""

    step: Wait  # what its own run was waiting for
    description: Json | None  # of the endpoint or the component, once it had ended
    began: float


def status_of(description: Json) -> str:
    return str(description.get("EndpointStatus") or description["InferenceComponentStatus"])


def _state(description: Json) -> str:
    variants = description.get("PendingDeploymentSummary", {}).get("ProductionVariants", [])
    phases = [phase["Status"] for variant in variants for phase in variant.get("VariantStatus", [])]
    return status_of(description) + (f" ({phases[-1]})" if phases else "")


def until_settled(describe: Callable[[], Json | None], subject: str, deleted: bool = False) -> Json | None:
    """Poll until the resource is no longer changing, and return its description, or None once it has gone.

    With `deleted`, a first look that does not show the deletion yet is passed over.
    """
    began = time.monotonic()
    reported = ""
    reported_at = 0.0
    while description := describe():
        may_be_stale = deleted and not reported
        if status_of(description) not in BUSY and not may_be_stale:
            return description
        now = time.monotonic()
        state = _state(description)
        if now - began > LIMIT_SECONDS:
            raise CommandError(
                f"{subject} is still {state} after {LIMIT_SECONDS // 3600} hours: ask AWS Support to end that"
            )
        if state != reported or now - reported_at >= REMIND_SECONDS:
            console.say(f"  {subject} is {state} ({int(now - began) // 60} min)")
            reported = state
            reported_at = now
        time.sleep(POLL_SECONDS)
    return None


def wait(aws: Aws, step: Wait, since: float) -> None:
    describe = observe.describe_component if step.resource == "component" else observe.describe_endpoint
    subject = f"the {step.resource}"
    description = until_settled(lambda: describe(aws, step.name), subject, deleted=step.release is None)
    if description and step.release and status_of(description) == "InService" and _failure(step, description):
        time.sleep(POLL_SECONDS)  # just after a call, SageMaker may still describe what was there before
        description = until_settled(lambda: describe(aws, step.name), subject)
    check_outcome(aws, step, description, since)


def for_alarm(aws: Aws, step: Bake) -> str | None:
    """Return the first of the step's alarms that fires in its time, if any does."""
    console.say(f"  the component is baking for {step.seconds} s; only this command watches a lone copy")
    query = {"AlarmNames": list(step.alarms), "AlarmTypes": ["MetricAlarm", "CompositeAlarm"]}
    for _ in range(math.ceil(step.seconds / 60 * _POLLS_PER_MINUTE)):
        time.sleep(POLL_SECONDS)
        reply = aws.call("cloudwatch", "describe_alarms", **query)
        for alarm in reply.get("MetricAlarms", []) + reply.get("CompositeAlarms", []):
            if alarm["StateValue"] == "ALARM":
                return str(alarm["AlarmName"])
    return None


def _serving(description: Json) -> str:
    """Return an endpoint's config, a component's model, or an adapter's archive."""
    specification = specification_of(description)
    if "BaseInferenceComponentName" in specification:
        return str(specification["Container"]["ArtifactUrl"])
    return str(description.get("EndpointConfigName") or specification["ModelName"])


def _failure(step: Wait, description: Json) -> str | None:
    """Return how the resource falls short of what `step` waited for, or None if it does not."""
    serving = _serving(description)
    if status_of(description) != "InService":
        return f"is {status_of(description)}"
    if serving != step.release:
        return f"was rolled back, and still serves {serving}"
    if step.resource == "component":
        copies = description.get("RuntimeConfig", {}).get("CurrentCopyCount", 0)
        return f"started no copy of {serving}" if step.capacity and copies < step.capacity else None
    if step.capacity and (count := description["ProductionVariants"][0]["CurrentInstanceCount"]) != step.capacity:
        return f"has {count} instances, and not {step.capacity}"
    return None


def check_outcome(aws: Aws, step: Wait, description: Json | None, since: float) -> None:
    """Raise unless what `step` waited for has come about."""
    subject = f"the {step.resource} {step.name}"
    if description is None:
        if step.release:
            raise CommandError(f"{subject} was deleted meanwhile")
        return
    reason = " ".join(description.get("FailureReason", "SageMaker gave no reason").split())
    if step.release is None:
        raise CommandError(f"{subject} could not be deleted: {reason}")
    if failure := _failure(step, description):
        log_group = container_log.group(step.name, component=step.resource == "component")
        raise CommandError(f"{subject} {failure}: {reason}", container_log.last_lines(aws, log_group, since))


def for_earlier_run(aws: Aws, name: str) -> EarlierRollout | None:
    """Wait for any change that is under way, and return it if it was a release going out."""
    endpoint = observe.describe_endpoint(aws, name)
    if not endpoint:
        return None
    if status_of(endpoint) in BUSY:
        return _for_busy_endpoint(aws, name, endpoint)
    has_components = any("ManagedInstanceScaling" in variant for variant in endpoint.get("ProductionVariants", []))
    if has_components and (component := observe.own_component(aws, name)) and status_of(component) in BUSY:
        return _for_busy_component(aws, name, endpoint, component)
    return None


def _for_busy_endpoint(aws: Aws, name: str, endpoint: Json) -> EarlierRollout | None:
    pending = endpoint.get("PendingDeploymentSummary", endpoint if status_of(endpoint) == "Creating" else {})
    ended = until_settled(lambda: observe.describe_endpoint(aws, name), "the endpoint")
    if not (release := pending.get("EndpointConfigName")):
        return None
    began = pending.get("StartTime") or endpoint["CreationTime"]
    return EarlierRollout(Wait("endpoint", name, release), ended, began.timestamp())


def _for_busy_component(aws: Aws, name: str, endpoint: Json, component: Json) -> EarlierRollout | None:
    history = names.history(observe.tags_of(aws, endpoint["EndpointArn"]))
    ended = until_settled(lambda: observe.describe_component(aws, name), "the component")
    if status_of(component) == "Deleting":  # to be recreated, so no release was going out
        return None
    release = history[-1] if history else None
    return EarlierRollout(Wait("component", name, release), ended, component["LastModifiedTime"].timestamp())
