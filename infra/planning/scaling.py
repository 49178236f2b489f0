"""Autoscaling on concurrent requests, and the calls that lead from one registration to another."""

from mainstay.infra.planning.spec import Json, Kind, Scaling, Spec
from mainstay.infra.planning.steps import Call, Step, call

TRACKING = "mainstay-concurrency"
WAKE = "mainstay-wake"
DEFAULT_CONCURRENCY = 16.0

_SERVICE = "application-autoscaling"
_METRICS = {
    "instances": "SageMakerVariantConcurrentRequestsPerModelHighResolution",
    "scale-to-zero": "SageMakerInferenceComponentConcurrentRequestsPerCopyHighResolution",
}
_DIMENSIONS = {
    "instances": "sagemaker:variant:DesiredInstanceCount",
    "scale-to-zero": "sagemaker:inference-component:DesiredCopyCount",
    "serverless": "sagemaker:variant:DesiredProvisionedConcurrency",
}


def is_possible(serverless: Json | None) -> bool:
    """All that a serverless endpoint can scale is its provisioned concurrency."""
    return serverless is None or "ProvisionedConcurrency" in serverless


def target(name: str, kind: Kind, variant: str) -> Json:
    resource = f"inference-component/{name}" if kind == "scale-to-zero" else f"endpoint/{name}/variant/{variant}"
    return {"ServiceNamespace": "sagemaker", "ResourceId": resource, "ScalableDimension": _DIMENSIONS[kind]}


def target_of(name: str, spec: Spec) -> Json:
    return target(name, spec.kind, spec.variant["VariantName"])


def tracking_policy(kind: Kind, concurrency: float) -> Json:
    configuration = {
        "TargetValue": concurrency,
        "PredefinedMetricSpecification": {"PredefinedMetricType": _METRICS[kind]},
        # A new instance takes minutes, so one is not given up lightly.
        "ScaleOutCooldown": 120,
        "ScaleInCooldown": 600,
    }
    return {"PolicyType": "TargetTrackingScaling", "TargetTrackingScalingPolicyConfiguration": configuration}


def wake_policy() -> Json:
    """Target tracking cannot leave zero, where there is no copy to measure."""
    configuration = {
        "AdjustmentType": "ChangeInCapacity",
        "StepAdjustments": [{"MetricIntervalLowerBound": 0.0, "ScalingAdjustment": 1}],
        "MetricAggregationType": "Maximum",
        "Cooldown": 600,  # callers go on failing while the first copy starts, and must not add more
    }
    return {"PolicyType": "StepScaling", "StepScalingPolicyConfiguration": configuration}


def driven_by_alarms(scaling: Scaling | None) -> list[str]:
    """The user's step policies. Their alarms name them by an ARN that a new registration would not have."""
    policies = scaling.policies if scaling else {}
    return [name for name, policy in policies.items() if policy["PolicyType"] == "StepScaling" and name != WAKE]


def _service(operation: str, where: Json, **parameters: object) -> Call:
    return call(_SERVICE, operation, **where, **parameters)


def steps(where: Json, now: Scaling | None, wanted: Scaling | None) -> list[Step]:
    policies, schedules = (now.policies, now.schedules) if now else ({}, {})
    kept = wanted or Scaling(0, 0)
    found: list[Step] = []
    found += [
        _service("delete_scaling_policy", where, PolicyName=name) for name in policies if name not in kept.policies
    ]
    found += [
        _service("delete_scheduled_action", where, ScheduledActionName=name)
        for name in schedules
        if name not in kept.schedules
    ]
    if not wanted:
        return [*found, _service("deregister_scalable_target", where)] if now else []
    if not now or (now.least, now.most, now.suspended) != (wanted.least, wanted.most, wanted.suspended):
        state = dict.fromkeys(now.suspended if now else (), False) | wanted.suspended
        suspended = {"SuspendedState": state} if state else {}
        limits = {"MinCapacity": wanted.least, "MaxCapacity": wanted.most}
        found.append(_service("register_scalable_target", where, **limits, **suspended))
    found += [
        _service("put_scaling_policy", where, PolicyName=name, **policy)
        for name, policy in wanted.policies.items()
        if policies.get(name) != policy
    ]
    found += [
        _service("put_scheduled_action", where, ScheduledActionName=name, **action)
        for name, action in wanted.schedules.items()
        if schedules.get(name) != action
    ]
    return found
