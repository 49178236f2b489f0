"""Applies the options of `mainstay deploy` to an endpoint as it is. What no option names stays as it was."""

import copy
import json
import re
from dataclasses import dataclass, field

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import instances, scaling, variables
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import MEMORY, NEEDS, Alerts, Json, Kind, Scaling, Spec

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
_SCRAPING = "EnableDetailedObservability"


@dataclass(frozen=True)
class Overrides:
    """None leaves a setting alone, and an empty value removes it."""

    image: str | None = None
    role: str | None = None
    env: list[tuple[str, str]] = field(default_factory=list)
    unset: list[str] = field(default_factory=list)
    tag: list[tuple[str, str]] = field(default_factory=list)
    untag: list[str] = field(default_factory=list)
    subnets: list[str] | None = None
    security_groups: list[str] | None = None
    kms_key: str | None = None
    instance_type: str | None = None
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


def apply(base: Spec, wishes: Overrides, name: str, model: str | None) -> Spec:
    spec = copy.deepcopy(base)
    _place(spec, wishes)
    _scale(spec, wishes)
    _connect(spec, wishes)
    _set(spec.container, "Image", wishes.image)
    _set(spec.model, "ExecutionRoleArn", wishes.role)
    if model:
        serve_model(spec, model)
    for key in wishes.unset:
        spec.environment.pop(key, None)
    spec.environment.update(wishes.env)
    _monitor(spec, wishes, name)
    spec.tags = {key: value for key, value in spec.tags.items() if key not in wishes.untag} | dict(wishes.tag)
    return spec


def serve_model(spec: Spec, model: str) -> None:
    """`model` is a Hub id or an s3:// address."""
    in_s3, archive = model.startswith("s3://"), model.endswith((".tar.gz", ".tgz"))
    single = model.endswith(".gguf")
    uri = None if not in_s3 else model if archive or single else model.rstrip("/") + "/"
    source = (uri, variables.MOUNT if in_s3 else model)
    if spec.model_source == source:
        return
    # The old model's revision would not exist in the new one.
    for name in (*variables.MODEL, *(variables.REVISION if any(spec.model_source) else ())):
        spec.environment.pop(name, None)
    spec.environment[variables.MODEL[0]] = source[1]
    spec.container.pop("ModelDataSource", None)
    spec.container.pop("ModelDataUrl", None)
    if in_s3 and archive:
        spec.container["ModelDataUrl"] = uri
    elif in_s3:
        data = {"S3Uri": uri, "S3DataType": "S3Object" if single else "S3Prefix", "CompressionType": "None"}
        spec.container["ModelDataSource"] = {"S3DataSource": data}


def check_data(spec: Spec, place: EndpointId) -> None:
    if spec.kind == "serverless" and "ModelDataSource" in spec.container:
        raise CommandError(
            "a serverless endpoint takes no S3 prefix: pass --model with a folder, a .tar.gz or a Hub id"
        )
    upload = re.match(r"s3://[^/]+/(mainstay/\d{12}/[a-z0-9-]+/([^/]+)/)", spec.data_uri or "")
    if upload and upload[1] != place.uploads:
        raise CommandError(
            f"the model is an upload of {upload[2]}'s, and would go when that is deleted: pass --model with the folder,"
            " or with a copy elsewhere in S3"
        )


def moved(source: Spec, old_name: str, name: str) -> tuple[Spec, list[str]]:
    """The source as it would be under another name, and notes on what cannot come along."""
    spec = copy.deepcopy(source)
    left = scaling.driven_by_alarms(spec.scaling)
    if spec.scaling:
        # A custom metric's dimensions would go on naming the old endpoint.
        text = json.dumps({key: policy for key, policy in spec.scaling.policies.items() if key not in left})
        spec.scaling.policies = json.loads(text.replace(f'"Value": "{old_name}"', f'"Value": "{name}"'))
    return spec, [f"The step policy {each} is not copied: its alarms watch {old_name}." for each in left]


def _set(where: Json, key: str, value: object) -> None:
    if value:
        where[key] = value
    elif value is not None:
        where.pop(key, None)


def _refuse(wishes: Overrides, options: tuple[str, ...], why: str) -> None:
    for option in options:
        if getattr(wishes, option):
            raise CommandError(f"--{option.replace('_', '-')} {why}")


def _kind(spec: Spec, wishes: Overrides) -> Kind:
    if wishes.serverless:
        return "serverless"
    if wishes.scale_to_zero is not None:
        return "scale-to-zero" if wishes.scale_to_zero else "instances"
    return "instances" if spec.kind == "serverless" and wishes.instance_type else spec.kind


def _place(spec: Spec, wishes: Overrides) -> None:
    kind = _kind(spec, wishes)
    if kind != spec.kind or wishes.instance_type not in (None, spec.variant.get("InstanceType")):
        spec.placement = {}
    if kind != spec.kind:
        # Each kind scales on metrics of its own, so only the limit carries over.
        most = spec.scaling.most if spec.scaling and "serverless" not in (kind, spec.kind) else None
        spec.kind, spec.scaling = kind, Scaling(1, most) if most else None
        spec.count = max(spec.count, 1) if kind == "instances" else 1
        if kind == "serverless":
            spec.variant = {"VariantName": spec.variant["VariantName"]}
    if kind == "serverless":
        sizing = ("instance_type", "instances", "min_instances", "max_instances", "target_concurrency")
        _refuse(wishes, (*sizing, "scale_to_zero", "routing"), "does not apply to a serverless endpoint")
        if wishes.memory_mb and wishes.memory_mb not in _SERVERLESS_MEMORY_MB:
            sizes = ", ".join(map(str, _SERVERLESS_MEMORY_MB))
            raise CommandError(
                f"--memory-mb of a serverless endpoint must be one of {sizes}. Given: {wishes.memory_mb}"
            )
        serverless = _SERVERLESS | spec.variant.get("ServerlessConfig", {})
        _set(serverless, "MemorySizeInMB", wishes.memory_mb)
        _set(serverless, "MaxConcurrency", wishes.max_concurrency)
        spec.variant["ServerlessConfig"] = serverless
        return
    _refuse(wishes, ("max_concurrency",), "goes with --serverless")
    spec.variant.pop("ServerlessConfig", None)
    _set(spec.variant, "InstanceType", wishes.instance_type)
    _reserve(spec, wishes)
    _set(spec.variant, "RoutingConfig", wishes.routing and ROUTINGS[wishes.routing])
    if "AsyncInferenceConfig" in spec.config:  # its calls come from a queue, and may take up to an hour
        spec.environment.setdefault(variables.INVOCATION_SECONDS, "0")
    else:
        spec.variant.setdefault("RoutingConfig", ROUTINGS["least-outstanding"])


def _reserve(spec: Spec, wishes: Overrides) -> None:
    if spec.kind != "scale-to-zero":
        _refuse(wishes, ("memory_mb",), "goes with --serverless or --scale-to-zero")
    elif wishes.memory_mb and "InstanceType" in spec.variant:
        machine = instances.machine(spec.variant["InstanceType"])
        if wishes.memory_mb >= (whole_mb := machine.memory_bytes // instances.MIB):
            raise CommandError(f"--memory-mb must be below the {whole_mb} of {machine.name}. Given: {wishes.memory_mb}")
        spec.placement.setdefault(NEEDS, {})[MEMORY] = wishes.memory_mb


def _scale(spec: Spec, wishes: Overrides) -> None:
    zero, limits = spec.kind == "scale-to-zero", ("min_instances", "max_instances", "target_concurrency")
    if spec.kind == "serverless":
        return
    if zero:
        _refuse(wishes, ("instances", "min_instances"), "does not go with scaling to zero; --max-instances does")
    if wishes.instances:
        _refuse(wishes, limits, "is for autoscaling, and --instances fixes the count: pass one of them")
        spec.count, spec.scaling = wishes.instances, None
        return
    if not spec.scaling:
        if not (zero or wishes.max_instances):
            _refuse(wishes, limits, "needs --max-instances")
            return
        spec.scaling = Scaling(1, max(spec.count, 1))
    wanted, concurrency = spec.scaling, wishes.target_concurrency
    wanted.least = 0 if zero else wishes.min_instances or wanted.least
    wanted.most = wishes.max_instances or wanted.most
    if wanted.least > wanted.most:
        raise CommandError(f"--min-instances ({wanted.least}) must be at most --max-instances ({wanted.most})")
    spec.count = min(max(spec.count, wanted.least), wanted.most)
    # Scaling that the user set up, be it only a schedule, is not added to unasked.
    if concurrency or (not wanted.policies and not wanted.schedules and (zero or wanted.least < wanted.most)):
        wanted.policies[scaling.TRACKING] = scaling.tracking_policy(
            spec.kind, concurrency or scaling.DEFAULT_CONCURRENCY
        )
    if zero:
        wanted.policies.setdefault(scaling.WAKE, scaling.wake_policy())


def _connect(spec: Spec, wishes: Overrides) -> None:
    vpc = dict(spec.model.get("VpcConfig", {}))
    _set(vpc, "Subnets", wishes.subnets)
    _set(vpc, "SecurityGroupIds", wishes.security_groups)
    if len(vpc) == 1:
        raise CommandError("a VPC takes both --subnets and --security-groups; to leave it, pass both as ''")
    if len(vpc.get("Subnets", ())) > 16 or len(vpc.get("SecurityGroupIds", ())) > 5:
        raise CommandError("SageMaker takes at most 16 --subnets and 5 --security-groups")
    _set(spec.model, "VpcConfig", vpc)
    _set(spec.config, "KmsKeyId", wishes.kms_key)
    if spec.kind == "serverless":
        for feature in ("VpcConfig", "EnableNetworkIsolation", "DataCaptureConfig", "AsyncInferenceConfig"):
            if feature in spec.model | spec.config:
                raise CommandError(f"this endpoint would have {feature}, which a serverless one cannot")


def _scrape(spec: Spec, monitoring: bool) -> None:
    """Turn SageMaker's own scraping of /metrics off with the monitoring, and back on with it. It is on by default."""
    metrics = dict(spec.config.get("MetricsConfig", {}))
    if not monitoring and spec.kind != "serverless":
        metrics[_SCRAPING] = False
    elif monitoring and not spec.alerts:
        metrics.pop(_SCRAPING, None)
    _set(spec.config, "MetricsConfig", metrics)


def _monitor(spec: Spec, wishes: Overrides, name: str) -> None:
    if wishes.monitoring is not None:
        _scrape(spec, wishes.monitoring)
        spec.alerts = (spec.alerts or Alerts()) if wishes.monitoring else None
    if not spec.alerts:
        _refuse(wishes, ("alarm_topic", "latency_alarm_seconds"), "needs --monitoring")
        spec.environment.pop(variables.METRICS_ENDPOINT, None)
        return
    spec.environment[variables.METRICS_ENDPOINT] = name
    if wishes.alarm_topic is not None:
        spec.alerts.topic = wishes.alarm_topic or None
    spec.alerts.latency_seconds = wishes.latency_alarm_seconds or spec.alerts.latency_seconds
