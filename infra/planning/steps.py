"""A plan and its steps. `--dry-run` prints the same list that a real run carries out."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mainstay.infra.planning import names, variables
from mainstay.infra.planning.spec import Json

# These stand for what an earlier call of the plan returns.
NEW_ENDPOINT_ARN = "<the ARN of the new endpoint>"
WAKE_POLICY_ARN = "<the ARN of the policy mainstay-wake>"


class Call(NamedTuple):
    """One boto3 call that changes something."""

    service: str
    operation: str
    parameters: Json


class Upload(NamedTuple):
    """Puts one object into S3."""

    files: Mapping[str, Path]  # by name in the model's folder; one, unless they go into an archive
    bucket: str
    key: str
    extra: Json  # boto3's ExtraArgs
    archive: bool = False


class Wait(NamedTuple):
    """Waits until an endpoint or a component is no longer changing, and checks the result."""

    resource: Literal["endpoint", "component"]
    name: str
    release: str | None  # the config or model that it must then serve; None is until it has gone
    capacity: int | None = None  # an endpoint's instances, or a component's fewest copies


class Bake(NamedTuple):
    """Watches the rollback alarms during a component's baking period, where SageMaker does not."""

    name: str
    alarms: tuple[str, ...]
    seconds: int
    previous: str  # the release that `undo` returns to, if an alarm fires
    undo: tuple[Call | Wait, ...]


Step = Call | Upload | Wait | Bake


class Plan(NamedTuple):
    """The steps that put `release` into service."""

    release: str
    steps: list[Step]
    recovery: tuple[Step, ...] = ()  # restores the autoscaling if the rollout fails
    notes: tuple[str, ...] = ()

    def preceded_by(self, steps: list[Step]) -> "Plan":
        return self._replace(steps=steps + self.steps)


def call(service: str, operation: str, **parameters: Any) -> Call:
    return Call(service, operation, parameters)


def add_tags(arn: str, tags: names.Tags) -> list[Step]:
    return [call("sagemaker", "add_tags", ResourceArn=arn, Tags=names.tag_list(tags))] if tags else []


def delete_tags(arn: str, keys: list[str]) -> list[Step]:
    return [call("sagemaker", "delete_tags", ResourceArn=arn, TagKeys=keys)] if keys else []


def has_call(plan: Iterable[Step], operation: str) -> bool:
    return any(isinstance(step, Call) and step.operation == operation for step in plan)


def as_json(step: Step) -> Json:
    """Return a step as `--json` shows it, with its secrets hidden."""
    if isinstance(step, Wait):
        return {
            "wait": step.resource,
            "name": step.name,
            "until": f"serving {step.release}" if step.release else "gone",
        }
    if isinstance(step, Bake):
        until = f"baked for {step.seconds} s, or back on {step.previous} if an alarm fires"
        return {"wait": "component", "name": step.name, "until": until, "alarms": list(step.alarms)}
    if isinstance(step, Upload):
        transfer = {"Files": [str(file) for file in step.files.values()], "Bucket": step.bucket, "Key": step.key}
        return {"call": "s3.upload_file", "parameters": transfer | {"ExtraArgs": step.extra}}
    parameters = step.parameters
    if container := parameters.get("PrimaryContainer"):
        hidden = container | {"Environment": variables.shown(container["Environment"])}
        parameters = parameters | {"PrimaryContainer": hidden}
    if "SecretString" in parameters:
        parameters = parameters | {"SecretString": variables.HIDDEN}
    return {"call": f"{step.service}.{step.operation}", "parameters": parameters}


def as_text(step: Step) -> str:
    shown = as_json(step)
    if isinstance(step, Wait | Bake):
        return f"wait until the {shown['wait']} {step.name} is {shown['until']}"
    return f"{shown['call']} {json.dumps(shown['parameters'], default=str, ensure_ascii=False)}"


_SUBJECTS = (
    "TransformJobName",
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
    """Return the operation and the name of what it acts on."""
    subject = next(step.parameters[key] for key in _SUBJECTS if key in step.parameters)
    if "Key" in step.parameters:
        subject = f"s3://{subject}/{step.parameters['Key']}"
    return f"{step.operation} {', '.join(subject) if isinstance(subject, list) else subject}"
