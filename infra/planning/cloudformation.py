"""Turns the plan for a new endpoint into a CloudFormation template: a resource for each call that creates one.

The stack owns its resources, so they lack Mainstay's tags, and no command here changes or deletes them.
"""

import json
import re
from collections.abc import Callable, Iterable

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import autoscaling, deployment_config, monitoring, names, rollout, secrets
from mainstay.infra.planning.deployment_config import RolloutPolicy
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import Json, Spec
from mainstay.infra.planning.state import AccountState
from mainstay.infra.planning.steps import WAKE_POLICY_ARN, Call

# CloudFormation names these two. It can replace a resource only under another name, and any change replaces them.
_MODEL_NAME = {"Fn::GetAtt": ["Model", "ModelName"]}
_CONFIG_NAME = {"Fn::GetAtt": ["EndpointConfig", "EndpointConfigName"]}
_SCALABLE_TARGET = ("ServiceNamespace", "ResourceId", "ScalableDimension")
# The values are put into JSON as they are.
_NEEDS_NO_ESCAPE = r'[^"\\\x00-\x1f]+'


def template(endpoint_id: EndpointId, spec: Spec, policy: RolloutPolicy) -> Json:
    """Return the template that makes this endpoint. It holds no secret: each is a parameter."""
    empty_account = AccountState(endpoint_id)
    plan = rollout.deploy(empty_account, rollout.target_for(empty_account, spec), policy)
    stack = _Stack(endpoint_id, spec)
    for step in plan.steps:
        if isinstance(step, Call):
            stack.add_call(step)
    if spec.kind == "instances":
        stack.add_update_policy(policy, plan.release)
    parameters = {"Parameters": stack.parameters} if stack.parameters else {}
    return {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": f"The SageMaker endpoint {endpoint_id.name} in {endpoint_id.region}, served by Mainstay",
        **parameters,
        "Resources": stack.resources,
        "Outputs": stack.outputs,
    }


def notes(spec: Spec, policy: RolloutPolicy) -> list[str]:
    """Return warnings of what `deploy` would do for this endpoint, and its stack will not."""
    warnings = [
        f"The step policy {name} needs alarms of yours, which the template lacks: add them to it."
        for name in autoscaling.user_step_policies(spec.scaling)
    ]
    if spec.kind == "instances" and deployment_config.fitted(policy, spec.count).shift != policy.shift:
        warnings.append(
            f"The {policy.shift.lower()} policy needs two instances, so the stack's updates move all at once, to a"
            " second fleet. To keep it, pass --min-instances 2."
        )
    if spec.kind == "instances" and spec.scaling and spec.scaling.least == 0:
        warnings.append("An update of the stack keeps the instance count, so at zero nothing tries the new release.")
    return warnings


class _Stack:
    """Gathers the resources. Each `_add_...` takes the parameters of one call."""

    def __init__(self, endpoint_id: EndpointId, spec: Spec) -> None:
        self.parameters: dict[str, Json] = {}
        self.resources: dict[str, Json] = {}
        self.outputs: dict[str, Json] = {}
        self._endpoint_id = endpoint_id
        self._spec = spec
        self._policy_ids: dict[str, str] = {}

    def add_call(self, step: Call) -> None:
        adders: dict[str, Callable[[Json], object]] = {
            "create_model": self._add_model,
            "create_endpoint_config": self._add_config,
            "create_endpoint": self._add_endpoint,
            "create_inference_component": self._add_component,
            "register_scalable_target": self._add_scalable_target,
            "put_scaling_policy": self._add_scaling_policy,
            "put_scheduled_action": self._add_scheduled_action,
            "put_metric_alarm": self._add_alarm,
            "put_dashboard": self._add_dashboard,
            "delete_tags": lambda _: None,  # those from which an interrupted deploy resumes
        }
        adders[step.operation](step.parameters)

    def add_update_policy(self, policy: RolloutPolicy, release: str) -> None:
        """Have the stack's later updates bake and roll back, as those of `deploy` do."""
        spec = self._spec
        alarm_names = []
        for name, alarm in monitoring.rollback_alarms(self._endpoint_id, spec, release, existing={}).items():
            for dimension in _dimensions(alarm):
                if dimension["Name"] == "EndpointConfigName":
                    dimension["Value"] = _CONFIG_NAME
            # Each release has its own, or one that is still in alarm would roll back the fix.
            properties = {"AlarmName": f"{name}/{release}", **alarm}
            logical_id = _logical_id(name.rpartition("/")[2], self.resources, suffix="Alarm")
            self._add(logical_id, "CloudWatch::Alarm", properties)
            alarm_names.append({"Ref": logical_id})
        count = max(spec.count, 1)
        config = deployment_config.for_fleet(deployment_config.fitted(policy, count), spec, count, policy.alarms)
        alarms = config.setdefault("AutoRollbackConfiguration", {"Alarms": []})["Alarms"]
        alarms += [{"AlarmName": name} for name in alarm_names]
        self.resources["Endpoint"]["Properties"]["DeploymentConfig"] = config

    def _add(self, logical_id: str, kind: str, properties: Json, after: Iterable[str] = ()) -> None:
        properties = _without(properties, "Tags")
        if self._spec.tags and kind.startswith(("SageMaker::", "CloudWatch::Alarm", "SecretsManager::Secret")):
            properties["Tags"] = names.tag_list(self._spec.tags)
        depends_on = [other for other in after if other in self.resources]
        ordering = {"DependsOn": depends_on} if depends_on else {}
        self.resources[logical_id] = {"Type": f"AWS::{kind}", **ordering, "Properties": properties}

    def _add_parameter(self, variable: str) -> str:
        logical_id = _logical_id(variable.lower(), self.parameters.keys() | self.resources.keys(), suffix="Value")
        self.parameters[logical_id] = {"Type": "String", "NoEcho": True, "Description": f"The variable {variable}"}
        return logical_id

    def _add_secret(self) -> None:
        if not self._spec.secrets:
            raise CommandError(
                "the endpoint's secret cannot be read, so the template would lack its variables: pass"
                f" --unset {secrets.VARIABLE}, and each of them with --env"
            )
        parameter_ids = {variable: self._add_parameter(variable) for variable in self._spec.secrets}
        for logical_id in parameter_ids.values():
            self.parameters[logical_id]["AllowedPattern"] = _NEEDS_NO_ESCAPE
        document = json.dumps({variable: f"${{{logical_id}}}" for variable, logical_id in parameter_ids.items()})
        description = f"Variables of the SageMaker endpoint {self._endpoint_id.name}"
        self._add(
            "Secret", "SecretsManager::Secret", {"Description": description, "SecretString": {"Fn::Sub": document}}
        )
        policy = secrets.read_policy([self._spec.model["ExecutionRoleArn"]])
        properties = {"SecretId": {"Ref": "Secret"}, "ResourcePolicy": policy}
        self._add("SecretPolicy", "SecretsManager::ResourcePolicy", properties)

    def _add_model(self, call: Json) -> None:
        environment: Json = dict(call["PrimaryContainer"]["Environment"])
        for variable in sorted(secrets.newly_secret(environment.items(), deployed={}) - {secrets.VARIABLE}):
            environment[variable] = {"Ref": self._add_parameter(variable)}
        if secrets.made_by_deploy(environment.get(secrets.VARIABLE, "")):
            self._add_secret()
            environment[secrets.VARIABLE] = {"Ref": "Secret"}
        container = call["PrimaryContainer"] | {"Environment": environment}
        properties = _without(call, "ModelName") | {"PrimaryContainer": container}
        self._add("Model", "SageMaker::Model", properties, after=["SecretPolicy"])

    def _add_config(self, call: Json) -> None:
        [variant] = call["ProductionVariants"]
        if "ModelName" in variant:
            variant = variant | {"ModelName": _MODEL_NAME}
        properties = _without(call, "EndpointConfigName") | {"ProductionVariants": [variant]}
        self._add("EndpointConfig", "SageMaker::EndpointConfig", properties)

    def _add_endpoint(self, call: Json) -> None:
        properties = call | {"EndpointConfigName": _CONFIG_NAME}
        if self._spec.scaling:  # or an update would go back to the first count
            properties["RetainAllVariantProperties"] = True
        self._add("Endpoint", "SageMaker::Endpoint", properties)
        self.outputs["EndpointName"] = {"Value": {"Fn::GetAtt": ["Endpoint", "EndpointName"]}}

    def _add_component(self, call: Json) -> None:
        specifications = {}
        if "Specification" in call:
            specifications["Specification"] = call["Specification"] | {"ModelName": _MODEL_NAME}
        else:
            specifications["Specifications"] = [each | {"ModelName": _MODEL_NAME} for each in call["Specifications"]]
        self._add("Component", "SageMaker::InferenceComponent", call | specifications, after=["Endpoint"])
        self.outputs["InferenceComponentName"] = {"Value": call["InferenceComponentName"]}

    def _add_scalable_target(self, call: Json) -> None:
        self._add("ScalableTarget", "ApplicationAutoScaling::ScalableTarget", call, after=["Endpoint", "Component"])

    def _add_scaling_policy(self, call: Json) -> None:
        name = call["PolicyName"]
        logical_id = _logical_id(name.removeprefix("mainstay-"), self.resources, suffix="Policy")
        self._policy_ids[name] = logical_id
        properties = _without(call, *_SCALABLE_TARGET) | {"ScalingTargetId": {"Ref": "ScalableTarget"}}
        self._add(logical_id, "ApplicationAutoScaling::ScalingPolicy", properties)

    def _add_scheduled_action(self, call: Json) -> None:
        actions = self.resources["ScalableTarget"]["Properties"].setdefault("ScheduledActions", [])
        actions.append(_without(call, *_SCALABLE_TARGET))

    def _add_alarm(self, call: Json) -> None:
        if call.get("AlarmActions") == [WAKE_POLICY_ARN]:
            call = call | {"AlarmActions": [{"Ref": self._policy_ids[autoscaling.WAKE]}]}
        logical_id = _logical_id(call["AlarmName"].rpartition("/")[2], self.resources, suffix="Alarm")
        self._add(logical_id, "CloudWatch::Alarm", call)

    def _add_dashboard(self, call: Json) -> None:
        body = monitoring.dashboard(
            self._endpoint_id, self._spec, about="This dashboard is part of the endpoint's stack."
        )
        self._add("Dashboard", "CloudWatch::Dashboard", call | {"DashboardBody": body})


def _without(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def _logical_id(name: str, taken: Iterable[str], suffix: str = "") -> str:
    """Return the name in letters and digits, with a number if another name has come to the same."""
    stem = "".join(word[0].upper() + word[1:] for word in re.findall(r"[a-zA-Z0-9]+", name)) + suffix
    twins = sum(other.rstrip("0123456789") == stem for other in taken)
    return f"{stem}{twins + 1}" if twins else stem


def _dimensions(alarm: Json) -> list[Json]:
    metrics = [query["MetricStat"]["Metric"] for query in alarm.get("Metrics", []) if "MetricStat" in query]
    return [dimension for metric in metrics for dimension in metric["Dimensions"]]
