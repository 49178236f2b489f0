"""Waits on SageMaker. Its own waiters look at the status alone, and so take a rolled-back update for a success."""

import math
import time
from collections.abc import Callable

from mainstay.infra import console
from mainstay.infra.aws import container_log, observe
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names
from mainstay.infra.planning.spec import Json
from mainstay.infra.planning.steps import Wait, Watch

POLL_SECONDS = 15.0
_POLLS_A_MINUTE = 60 / POLL_SECONDS
# Over SageMaker's own limit on a deployment, which is eight hours.
LIMIT_SECONDS = 9 * 3600
REMIND_SECONDS = 300
BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


def status_of(description: Json) -> str:
    return str(description.get("EndpointStatus") or description["InferenceComponentStatus"])


def _state(description: Json) -> str:
    variants = description.get("PendingDeploymentSummary", {}).get("ProductionVariants", [])
    phases = [phase["Status"] for variant in variants for phase in variant.get("VariantStatus", [])]
    return status_of(description) + (f" ({phases[-1]})" if phases else "")


def until_settled(describe: Callable[[], Json | None], subject: str, deleted: bool = False) -> Json | None:
    """None once it has gone. With `deleted`, a first look that does not show the deletion yet is passed over."""
    began, said, said_at = time.monotonic(), "", 0.0
    while description := describe():
        if status_of(description) not in BUSY and not (deleted and not said):
            return description
        now, state = time.monotonic(), _state(description)
        if now - began > LIMIT_SECONDS:
            raise CommandError(
                f"{subject} is still {state} after {LIMIT_SECONDS // 3600} hours: ask AWS Support to end that"
            )
        if state != said or now - said_at >= REMIND_SECONDS:
            console.say(f"  {subject} is {state} ({int(now - began) // 60} min)")
            said, said_at = state, now
        time.sleep(POLL_SECONDS)
    return None


def wait(aws: Aws, step: Wait, since: float) -> None:
    describe = observe.describe_component if step.resource == "component" else observe.describe_endpoint
    subject = f"the {step.resource}"
    found = until_settled(lambda: describe(aws, step.name), subject, deleted=step.release is None)
    if found and step.release and status_of(found) == "InService" and _shortfall(step, found):
        time.sleep(POLL_SECONDS)  # just after a call, SageMaker may still describe what was there before
        found = until_settled(lambda: describe(aws, step.name), subject)
    judge(aws, step, found, since)


def for_alarm(aws: Aws, step: Watch) -> str | None:
    """Return the first of the step's alarms that fires in its time, if any does."""
    console.say(f"  the component is baking for {step.seconds} s; only this command watches a lone copy")
    query = {"AlarmNames": list(step.alarms), "AlarmTypes": ["MetricAlarm", "CompositeAlarm"]}
    for _ in range(math.ceil(step.seconds / 60 * _POLLS_A_MINUTE)):
        time.sleep(POLL_SECONDS)
        found = aws.call("cloudwatch", "describe_alarms", **query)
        for alarm in found.get("MetricAlarms", []) + found.get("CompositeAlarms", []):
            if alarm["StateValue"] == "ALARM":
                return str(alarm["AlarmName"])
    return None


def _shortfall(step: Wait, found: Json) -> str | None:
    serving = found.get("EndpointConfigName") or found["Specification"]["ModelName"]
    if status_of(found) != "InService":
        return f"is {status_of(found)}"
    if serving != step.release:
        return f"was rolled back, and still serves {serving}"
    if step.resource == "component":
        copies = found.get("RuntimeConfig", {}).get("CurrentCopyCount", 0)
        return f"started no copy of {serving}" if step.instances and copies < step.instances else None
    if step.instances and (count := found["ProductionVariants"][0]["CurrentInstanceCount"]) != step.instances:
        return f"has {count} instances, and not {step.instances}"
    return None


def judge(aws: Aws, step: Wait, found: Json | None, since: float) -> None:
    """Raises unless what `step` waited for has come about."""
    subject = f"the {step.resource} {step.name}"
    if found is None:
        if step.release:
            raise CommandError(f"{subject} was deleted meanwhile")
        return
    reason = " ".join(found.get("FailureReason", "SageMaker gave no reason").split())
    if step.release is None:
        raise CommandError(f"{subject} could not be deleted: {reason}")
    if shortfall := _shortfall(step, found):
        log_group = container_log.group(step.name, step.resource == "component")
        raise CommandError(f"{subject} {shortfall}: {reason}", container_log.last_lines(aws, log_group, since))


def for_earlier_run(aws: Aws, name: str) -> tuple[Wait, Json | None, float] | None:
    """Let what is under way end. If that was a release going out: which, how it ended, and when it began."""
    found = observe.describe_endpoint(aws, name)
    if not found:
        return None
    if status_of(found) in BUSY:
        coming = found.get("PendingDeploymentSummary", found if status_of(found) == "Creating" else {})
        step, began = Wait("endpoint", name, coming.get("EndpointConfigName")), coming.get("StartTime")
        ended = until_settled(lambda: observe.describe_endpoint(aws, name), "the endpoint")
        return (step, ended, (began or found["CreationTime"]).timestamp()) if step.release else None
    managed = any("ManagedInstanceScaling" in variant for variant in found.get("ProductionVariants", []))
    if managed and (component := observe.own_component(aws, name)) and status_of(component) in BUSY:
        history = names.history(observe.tags_of(aws, found["EndpointArn"]))
        ended = until_settled(lambda: observe.describe_component(aws, name), "the component")
        if status_of(component) == "Deleting":  # to be made anew, so no release was going out
            return None
        return (
            Wait("component", name, history[-1] if history else None),
            ended,
            component["LastModifiedTime"].timestamp(),
        )
    return None
