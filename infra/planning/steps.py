"""A plan is a list of these. `--dry-run` prints the same list that a real run carries out."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mainstay.infra.planning import variables
from mainstay.infra.planning.spec import Json

# These stand for what an earlier call of the plan returns.
NEW_ENDPOINT_ARN = "<the ARN of the new endpoint>"
WAKE_POLICY_ARN = "<the ARN of the policy mainstay-wake>"


class Call(NamedTuple):
    service: str
    operation: str
    parameters: Json


class Upload(NamedTuple):
    files: tuple[Path, ...]  # one, unless they go into an archive
    bucket: str
    key: str
    extra: Json
    archive: bool = False


class Wait(NamedTuple):
    resource: Literal["endpoint", "component"]
    name: str
    release: str | None  # the config or model that it must then serve; None is until it has gone
    instances: int | None = None  # of a component, the fewest copies


class Watch(NamedTuple):
    """Bakes a component's new release, where SageMaker does not."""

    name: str
    alarms: tuple[str, ...]
    seconds: int
    former: str  # the release that `undo` returns to, if an alarm fires
    undo: tuple[Call | Wait, ...]


Step = Call | Upload | Wait | Watch


class Plan(NamedTuple):
    release: str
    steps: list[Step]
    recovery: tuple[Step, ...] = ()  # puts back the scaling that a failed rollout had set aside
    notes: tuple[str, ...] = ()


def call(service: str, operation: str, **parameters: Any) -> Call:
    return Call(service, operation, parameters)


def has_call(plan: Iterable[Step], operation: str) -> bool:
    return any(isinstance(step, Call) and step.operation == operation for step in plan)


def as_json(step: Step) -> Json:
    if isinstance(step, Wait):
        return {
            "wait": step.resource,
            "name": step.name,
            "until": f"serving {step.release}" if step.release else "gone",
        }
    if isinstance(step, Watch):
        until = f"baked for {step.seconds} s, or back on {step.former} if an alarm fires"
        return {"wait": "component", "name": step.name, "until": until, "alarms": list(step.alarms)}
    if isinstance(step, Upload):
        what = {"Files": [str(file) for file in step.files], "Bucket": step.bucket, "Key": step.key}
        return {"call": "s3.upload_file", "parameters": what | {"ExtraArgs": step.extra}}
    parameters = step.parameters
    if container := parameters.get("PrimaryContainer"):
        hidden = container | {"Environment": variables.shown(container["Environment"])}
        parameters = parameters | {"PrimaryContainer": hidden}
    if "SecretString" in parameters:
        parameters = parameters | {"SecretString": variables.HIDDEN}
    return {"call": f"{step.service}.{step.operation}", "parameters": parameters}


def as_text(step: Step) -> str:
    shown = as_json(step)
    if isinstance(step, Wait | Watch):
        return f"wait until the {shown['wait']} {step.name} is {shown['until']}"
    return f"{shown['call']} {json.dumps(shown['parameters'], default=str, ensure_ascii=False)}"


_SUBJECTS = (
    "InferenceComponentName",
    "EndpointName",
    "EndpointConfigName",
    "ModelName",
    "AlarmName",
    "AlarmNames",
    "DashboardName",
    "DashboardNames",
    "PolicyName",
    "ScheduledActionName",
    "ResourceId",
    "ResourceArn",
    "Bucket",
    "SecretId",
    "Name",
)


def summary(step: Call) -> str:
    subject = next(step.parameters[key] for key in _SUBJECTS if key in step.parameters)
    if "Key" in step.parameters:
        subject = f"s3://{subject}/{step.parameters['Key']}"
    return f"{step.operation} {', '.join(subject) if isinstance(subject, list) else subject}"
