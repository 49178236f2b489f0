"""Applies the options of `mainstay deploy` to an endpoint as it is. What no option names stays as it was."""

import copy
import json
import re
from dataclasses import dataclass, field

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import asynchronous, autoscaling, capacity, instances, variables
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import (
    MEMORY,
    PROVISION_TIMEOUT,
    RESOURCES,
    Alerts,
    Json,
    Kind,
    Scaling,
    Spec,
    set_field,
)

ROUTINGS: dict[str, Json] = {
    "least-outstanding": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    "random": {"RoutingStrategy": "RANDOM"},
    "prefix-aware": {
        "RoutingStrategy": "PREFIX_AWARE",
        "PrefixAwareRoutingConfig": {"PrefixLength": 4096, "ConcurrencyThreshold": 32},
    },
}
_SERVERLESS = {"MemorySizeInMB": 6144, "MaxConcurrency": 5}
_SERVERLESS_MEMORY_MB = range(1024, 6145, 1024)
_AUTOSCALING_OPTIONS = ("min_instances", "max_instances", "target_concurrency")
_SCRAPING = "EnableDetailedObservability"


@dataclass(frozen=True)
class Overrides:
    """The options that change a `Spec`. None leaves a setting alone, and an empty value removes it."""

    image: str | None = None
    role: str | None = None
    env: list[tuple[str, str]] = field(default_factory=list)
    unset: list[str] = field(default_factory=list)
    tag: list[tuple[str, str]] = field(default_factory=list)
    untag: list[str] = field(default_factory=list)
    subnets: list[str] | None = None
    security_groups: list[str] | None = None
    kms_key: str | None = None
    instance_type: list[str] | None = None  # in order of preference
    provision_seconds: int | None = None
    reservation: str | None = None
    routing: str | None = None
    instances: int | None = None
    min_instances: int | None = None
    max_instances: int | None = None
    target_concurrency: float | None = None
    scale_to_zero: bool | None = None
    serverless: bool = False
    memory_mb: int | None = None
    max_concurrency: int | None = None
    monitoring: bool | None = None
    alarm_topic: str | None = None
    latency_alarm_seconds: float | None = None
    backlog_alarm_seconds: float | None = None


def apply(base: Spec, overrides: Overrides, name: str, model: str | None) -> Spec:
    """Return a copy of `base` with the overrides applied, for the endpoint `name`."""
    spec = copy.deepcopy(base)
    _apply_hosting(spec, overrides)
    _apply_scaling(spec, overrides, name)
    _apply_network_and_kms(spec, overrides)
    set_field(spec.container, "Image", overrides.image)
    set_field(spec.model, "ExecutionRoleArn", overrides.role)
    if model:
        set_model(spec, model)
    for key in overrides.unset:
        spec.environment.pop(key, None)
    spec.environment.update(overrides.env)
    _apply_monitoring(spec, overrides, name)
    spec.tags = {key: value for key, value in spec.tags.items() if key not in overrides.untag} | dict(overrides.tag)
    return spec


def set_model(spec: Spec, model: str) -> None:
    """Point `spec` at `model`, which is a Hub id or an s3:// address."""
    is_archive = model.endswith((".tar.gz", ".tgz"))
    is_one_object = is_archive or model.endswith(".gguf")
    uri = None
    model_id = model
    if model.startswith("s3://"):
        uri = model if is_one_object else model.rstrip("/") + "/"
        model_id = variables.MOUNT
    if spec.model_source == (uri, model_id):
        return
    if any(spec.model_source):  # the old model's revision would not exist in the new one
        variables.remove(spec.environment, variables.names_of("revision"))
    variables.set_model_id(spec.environment, model_id)
    spec.container.pop("ModelDataSource", None)
    spec.container.pop("ModelDataUrl", None)
    if uri and is_archive:
        spec.container["ModelDataUrl"] = uri
    elif uri:
        data = {"S3Uri": uri, "S3DataType": "S3Object" if is_one_object else "S3Prefix", "CompressionType": "None"}
        spec.container["ModelDataSource"] = {"S3DataSource": data}


def check_data(spec: Spec, endpoint_id: EndpointId) -> None:
    """Raise if this endpoint cannot take, or cannot rely on, the model data in S3."""
    if spec.kind == "serverless" and "ModelDataSource" in spec.container:
        raise CommandError(
            "a serverless endpoint takes no S3 prefix: pass --model with a folder, a .tar.gz or a Hub id"
        )
    upload = re.match(r"s3://[^/]+/(mainstay/\d{12}/[a-z0-9-]+/([^/]+)/)", spec.data_uri or "")
    if upload and upload[1] != endpoint_id.upload_prefix:
        raise CommandError(
            f"the model is an upload of {upload[2]}'s, and would go when that is deleted: pass --model with the folder,"
            " or with a copy elsewhere in S3"
        )


def for_new_name(source: Spec, old_name: str, name: str) -> tuple[Spec, list[str]]:
    """Return a copy of `source` for an endpoint of another name, and notes on what cannot be copied."""
    spec = copy.deepcopy(source)
    step_policies = autoscaling.user_step_policies(spec.scaling)
    if spec.scaling:
        # A custom metric's dimensions would go on naming the old endpoint.
        text = json.dumps({key: policy for key, policy in spec.scaling.policies.items() if key not in step_policies})
        spec.scaling.policies = json.loads(text.replace(f'"Value": "{old_name}"', f'"Value": "{name}"'))
    if spec.is_async:
        asynchronous.move_paths(spec, old_name, name)
        if step_policies and spec.scaling and spec.scaling.policies:  # a step policy is what woke the original
            spec.scaling.policies[autoscaling.WAKE] = autoscaling.wake_policy()
    return spec, [f"The step policy {policy} is not copied: its alarms watch {old_name}." for policy in step_policies]


def _refuse(overrides: Overrides, options: tuple[str, ...], why: str) -> None:
    """Raise if any of these options was given."""
    for option in options:
        value = getattr(overrides, option)
        if value or (value == 0 and value is not False):
            raise CommandError(f"--{option.replace('_', '-')} {why}")


def _kind(spec: Spec, overrides: Overrides) -> Kind:
    if overrides.serverless:
        return "serverless"
    if spec.is_async:  # its instances scale to zero with no component
        return "instances"
    if overrides.scale_to_zero is not None:
        return "scale-to-zero" if overrides.scale_to_zero else "instances"
    return "instances" if spec.kind == "serverless" and overrides.instance_type else spec.kind


def _apply_hosting(spec: Spec, overrides: Overrides) -> None:
    kind = _kind(spec, overrides)
    if kind != spec.kind or overrides.instance_type not in (None, spec.instance_types):
        spec.placement = {}
    if kind != spec.kind:
        _change_kind(spec, kind)
    if kind == "serverless":
        _apply_serverless(spec, overrides)
    else:
        _apply_instances(spec, overrides)


def _change_kind(spec: Spec, kind: Kind) -> None:
    # Each kind scales on metrics of its own, so only the limit carries over.
    most = spec.scaling.most if spec.scaling and "serverless" not in (kind, spec.kind) else None
    if spec.kind == "scale-to-zero":  # deploy set it for the component
        spec.environment.pop(variables.ADAPTER_ROUTES, None)
    spec.kind = kind
    if not spec.is_async:
        spec.scaling = Scaling(least=1, most=most) if most else None
    spec.count = max(spec.count, 1) if kind == "instances" else 1
    if kind == "serverless":
        spec.variant = {"VariantName": spec.variant["VariantName"]}


def _apply_serverless(spec: Spec, overrides: Overrides) -> None:
    for_capacity = ("instance_type", "provision_seconds", "reservation")
    for_instances = (*for_capacity, "instances", *_AUTOSCALING_OPTIONS, "scale_to_zero", "routing")
    _refuse(overrides, for_instances, "does not apply to a serverless endpoint")
    if overrides.memory_mb and overrides.memory_mb not in _SERVERLESS_MEMORY_MB:
        sizes = ", ".join(map(str, _SERVERLESS_MEMORY_MB))
        raise CommandError(f"--memory-mb of a serverless endpoint must be one of {sizes}. Given: {overrides.memory_mb}")
    serverless = _SERVERLESS | spec.variant.get("ServerlessConfig", {})
    set_field(serverless, "MemorySizeInMB", overrides.memory_mb)
    set_field(serverless, "MaxConcurrency", overrides.max_concurrency)
    spec.variant["ServerlessConfig"] = serverless


def _apply_instances(spec: Spec, overrides: Overrides) -> None:
    _refuse(overrides, ("max_concurrency",), "goes with --serverless")
    spec.variant.pop("ServerlessConfig", None)
    capacity.set_types(spec, overrides.instance_type or spec.instance_types)
    capacity.set_reservation(spec, overrides.reservation)
    set_field(spec.variant, PROVISION_TIMEOUT, overrides.provision_seconds)
    capacity.check(spec)
    _apply_component_memory(spec, overrides)
    set_field(spec.variant, "RoutingConfig", overrides.routing and ROUTINGS[overrides.routing])
    if spec.is_async:
        _refuse(overrides, ("routing",), "does not apply to an asynchronous endpoint, whose instances share a queue")
    else:
        spec.variant.setdefault("RoutingConfig", ROUTINGS["least-outstanding"])


def _apply_component_memory(spec: Spec, overrides: Overrides) -> None:
    if spec.kind != "scale-to-zero":
        _refuse(overrides, ("memory_mb",), "goes with --serverless or --scale-to-zero")
    elif overrides.memory_mb and spec.instance_types:
        machine = min(map(instances.machine, spec.instance_types), key=lambda machine: machine.memory_bytes)
        if overrides.memory_mb >= (whole_mb := machine.memory_bytes // instances.MIB):
            raise CommandError(
                f"--memory-mb must be below the {whole_mb} of {machine.name}. Given: {overrides.memory_mb}"
            )
        spec.placement.setdefault(RESOURCES, {})[MEMORY] = overrides.memory_mb


def _apply_scaling(spec: Spec, overrides: Overrides, name: str) -> None:
    if spec.kind == "serverless":
        return
    to_zero = spec.kind == "scale-to-zero" or bool(spec.is_async and overrides.scale_to_zero)
    if overrides.min_instances == 0 and not spec.is_async and not to_zero:
        raise CommandError("--min-instances 0 goes with --async. For a real-time endpoint, pass --scale-to-zero")
    if to_zero:
        _refuse(overrides, ("instances", "min_instances"), "does not go with scaling to zero; --max-instances does")
    if overrides.instances:
        _refuse(
            overrides, _AUTOSCALING_OPTIONS, "is for autoscaling, and --instances fixes the count: pass one of them"
        )
        spec.count = overrides.instances
        spec.scaling = None
        return
    if not spec.scaling:
        if not (to_zero or overrides.max_instances):
            _refuse(overrides, _AUTOSCALING_OPTIONS, "needs --max-instances")
            return
        spec.scaling = Scaling(least=1, most=max(spec.count, 1))
    scaling = spec.scaling
    if to_zero or overrides.min_instances is not None:
        scaling.least = overrides.min_instances or 0
    elif overrides.scale_to_zero is False:
        scaling.least = max(scaling.least, 1)
    scaling.most = overrides.max_instances or scaling.most
    if scaling.least > scaling.most:
        raise CommandError(f"--min-instances ({scaling.least}) must be at most --max-instances ({scaling.most})")
    spec.count = scaling.clamp(spec.count)
    # Scaling that the user set up, be it only a schedule, is not added to unasked.
    needs_policy = (to_zero or scaling.least < scaling.most) and not (scaling.policies or scaling.schedules)
    sets_tracking = overrides.target_concurrency or needs_policy
    if sets_tracking:
        concurrency = overrides.target_concurrency or autoscaling.DEFAULT_CONCURRENCY
        scaling.policies[autoscaling.TRACKING] = autoscaling.tracking_policy(spec, name, concurrency)
    if to_zero or (spec.is_async and (sets_tracking or overrides.min_instances == 0)):
        scaling.policies.setdefault(autoscaling.WAKE, autoscaling.wake_policy())


def _apply_network_and_kms(spec: Spec, overrides: Overrides) -> None:
    vpc = dict(spec.model.get("VpcConfig", {}))
    set_field(vpc, "Subnets", overrides.subnets)
    set_field(vpc, "SecurityGroupIds", overrides.security_groups)
    if len(vpc) == 1:
        raise CommandError("a VPC takes both --subnets and --security-groups; to leave it, pass both as ''")
    if len(vpc.get("Subnets", ())) > 16 or len(vpc.get("SecurityGroupIds", ())) > 5:
        raise CommandError("SageMaker takes at most 16 --subnets and 5 --security-groups")
    set_field(spec.model, "VpcConfig", vpc)
    set_field(spec.config, "KmsKeyId", overrides.kms_key)
    if spec.kind == "serverless":
        for feature in ("VpcConfig", "EnableNetworkIsolation", "DataCaptureConfig", "AsyncInferenceConfig"):
            if feature in spec.model | spec.config:
                raise CommandError(f"this endpoint would have {feature}, which a serverless one cannot")


def _apply_scraping(spec: Spec, monitoring: bool) -> None:
    """Turn SageMaker's own scraping of /metrics off with the monitoring, and back on with it. It is on by default."""
    metrics = dict(spec.config.get("MetricsConfig", {}))
    if not monitoring and spec.kind != "serverless":
        metrics[_SCRAPING] = False
    elif monitoring and not spec.alerts:
        metrics.pop(_SCRAPING, None)
    set_field(spec.config, "MetricsConfig", metrics)


def _apply_monitoring(spec: Spec, overrides: Overrides, name: str) -> None:
    if overrides.monitoring is not None:
        _apply_scraping(spec, overrides.monitoring)
        spec.alerts = (spec.alerts or Alerts()) if overrides.monitoring else None
    if not spec.alerts:
        _refuse(overrides, ("alarm_topic", "latency_alarm_seconds", "backlog_alarm_seconds"), "needs --monitoring")
        spec.environment.pop(variables.METRICS_ENDPOINT, None)
        return
    spec.environment[variables.METRICS_ENDPOINT] = name
    if overrides.alarm_topic is not None:
        spec.alerts.topic = overrides.alarm_topic or None
    if spec.is_async:
        _refuse(overrides, ("latency_alarm_seconds",), "is for real-time calls; a queue has --backlog-alarm-seconds")
    else:
        _refuse(overrides, ("backlog_alarm_seconds",), "goes with --async")
    spec.alerts.backlog_seconds = overrides.backlog_alarm_seconds or spec.alerts.backlog_seconds
    spec.alerts.latency_seconds = overrides.latency_alarm_seconds or spec.alerts.latency_seconds
