"""Application Auto Scaling: the policies that deploy sets, and the calls from one registration to another."""

from dataclasses import replace

from mainstay.infra.planning import monitoring
from mainstay.infra.planning.spec import Json, Kind, Scaling, Spec
from mainstay.infra.planning.steps import Step, call

TRACKING = "mainstay-concurrency"
WAKE = "mainstay-wake"
DEFAULT_CONCURRENCY = 16.0

SERVICE = "application-autoscaling"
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
    """Return whether a variant with this ServerlessConfig can scale. Only provisioned concurrency does."""
    return serverless is None or "ProvisionedConcurrency" in serverless


def target(name: str, kind: Kind, variant: str) -> Json:
    """Return the parameters that name a scalable target."""
    resource = f"inference-component/{name}" if kind == "scale-to-zero" else f"endpoint/{name}/variant/{variant}"
    return {"ServiceNamespace": "sagemaker", "ResourceId": resource, "ScalableDimension": _DIMENSIONS[kind]}


def target_of(name: str, spec: Spec) -> Json:
    return target(name, spec.kind, spec.variant["VariantName"])


def tracking_policy(spec: Spec, name: str, concurrency: float) -> Json:
    """Return the policy that aims at this many open calls on each instance. A queue's backlog counts as open."""
    metric: Json = {"PredefinedMetricSpecification": {"PredefinedMetricType": _METRICS[spec.kind]}}
    if spec.is_async:
        backlog = monitoring.backlog_metric(name, "ApproximateBacklogSizePerInstance")
        metric = {"CustomizedMetricSpecification": backlog | {"Statistic": "Average"}}
    configuration = {
        "TargetValue": concurrency,
        **metric,
        # A new instance takes minutes, so one is not given up lightly.
        "ScaleOutCooldown": 120,
        "ScaleInCooldown": 600,
    }
    return {"PolicyType": "TargetTrackingScaling", "TargetTrackingScalingPolicyConfiguration": configuration}


def wake_policy() -> Json:
    """Return the step policy that starts a first copy or instance. Target tracking cannot, with none to measure."""
    configuration = {
        "AdjustmentType": "ChangeInCapacity",
        "StepAdjustments": [{"MetricIntervalLowerBound": 0.0, "ScalingAdjustment": 1}],
        "MetricAggregationType": "Maximum",
        "Cooldown": 600,  # the alarm goes on firing while the first one starts, and must not add more
    }
    return {"PolicyType": "StepScaling", "StepScalingPolicyConfiguration": configuration}


def wakes(scaling: Scaling | None) -> bool:
    """Return whether it has the policy that scales out from zero, which needs its alarm."""
    return scaling is not None and WAKE in scaling.policies


def user_step_policies(scaling: Scaling | None) -> list[str]:
    """Return the user's step policies. Their alarms name them by an ARN that a new registration would not have."""
    policies = scaling.policies if scaling else {}
    return [name for name, policy in policies.items() if policy["PolicyType"] == "StepScaling" and name != WAKE]


def without_scale_in(scaling: Scaling) -> Scaling:
    return replace(scaling, suspended=scaling.suspended | {"DynamicScalingInSuspended": True})


def steps(scalable_target: Json, current: Scaling | None, wanted: Scaling | None) -> list[Step]:
    """Return the calls that turn the `current` registration into the `wanted` one. None is not registered."""
    calls: list[Step] = []

    def add(operation: str, **parameters: object) -> None:
        calls.append(call(SERVICE, operation, **scalable_target, **parameters))

    old = current or Scaling(least=0, most=0)
    new = wanted or Scaling(least=0, most=0)
    for name in old.policies:
        if name not in new.policies:
            add("delete_scaling_policy", PolicyName=name)
    for name in old.schedules:
        if name not in new.schedules:
            add("delete_scheduled_action", ScheduledActionName=name)
    if not wanted:
        if current:
            add("deregister_scalable_target")
        return calls
    if not current or (old.least, old.most, old.suspended) != (new.least, new.most, new.suspended):
        flags = dict.fromkeys(old.suspended, False) | new.suspended
        suspended = {"SuspendedState": flags} if flags else {}
        add("register_scalable_target", MinCapacity=new.least, MaxCapacity=new.most, **suspended)
    for name, policy in new.policies.items():
        if old.policies.get(name) != policy:
            add("put_scaling_policy", PolicyName=name, **policy)
    for name, action in new.schedules.items():
        if old.schedules.get(name) != action:
            add("put_scheduled_action", ScheduledActionName=name, **action)
    return calls
