"""An endpoint's settings, existing or wanted. They are in the API's own terms, so unknown fields are kept too.

A release is one version of what the containers run: a SageMaker model, with the settings that take new containers to
change. A fleet is the instances of one endpoint config.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from mainstay.infra.planning import instances, names, variables
from mainstay.infra.planning.instances import MIB, Machine

Json = dict[str, Any]
Kind = Literal["instances", "scale-to-zero", "serverless"]

DOWNLOAD_TIMEOUT = "ModelDataDownloadTimeoutInSeconds"
STARTUP_TIMEOUT = "ContainerStartupHealthCheckTimeoutInSeconds"
PROVISION_TIMEOUT = "VariantInstanceProvisionTimeoutInSeconds"
POOLS = "InstancePools"
ASYNC = "AsyncInferenceConfig"
# With inference components the config repeats these of the model's.
ROLE_AND_NETWORK = ("ExecutionRoleArn", "VpcConfig", "EnableNetworkIsolation")
RESOURCES = "ComputeResourceRequirements"
MEMORY = "MinMemoryRequiredInMb"
# SageMaker holds back an undocumented part of an instance's memory, and has refused a component that asked for half.
# A copy that takes all of the GPUs has its instance to itself, whatever it reserves.
GPU_COPY_MEMORY_MB = 1024
# Without GPUs only the memory keeps copies apart. A third lets at most two share an instance, so each has half.
CPU_COPY_RESERVES = 1 / 3
CPU_COPY_HAS = 1 / 2


def set_field(fields: Json, key: str, value: object) -> None:
    """Set `key`, but leave it alone for None and remove it for an empty value."""
    if value:
        fields[key] = value
    elif value is not None:
        fields.pop(key, None)


def instance_types_of(variant: Json) -> list[str]:
    """Return the instance types of a config's variant, the preferred one first. A serverless variant has none."""
    pools = sorted(variant.get(POOLS, []), key=lambda pool: pool["Priority"])
    return [host["InstanceType"] for host in pools or [variant] if "InstanceType" in host]


def specification_of(component: Json) -> Json:
    """Return a described component's Specification, or what its Specifications for several types have in common."""
    if not (specifications := component.get("Specifications")):
        return dict(component.get("Specification", {}))
    first = {key: value for key, value in specifications[0].items() if key != "InstanceType"}
    return first | {RESOURCES: _in_common([each.get(RESOURCES, {}) for each in specifications])}


def _in_common(several: list[Json]) -> Json:
    return {key: value for key, value in several[0].items() if all(other.get(key) == value for other in several)}


def _copy_resources(machine: Machine) -> Json:
    """Return what a component's copy reserves by default."""
    if machine.gpus:
        return {MEMORY: GPU_COPY_MEMORY_MB, "NumberOfAcceleratorDevicesRequired": machine.gpus}
    return {MEMORY: int(machine.memory_bytes * CPU_COPY_RESERVES) // MIB}


@dataclass
class Scaling:
    """Autoscaling settings. The fields' names are stored in tags and shown by `status --json`.

    Policies and scheduled actions are by name, each with the arguments that create it.
    """

    least: int
    most: int
    policies: dict[str, Json] = field(default_factory=dict)
    schedules: dict[str, Json] = field(default_factory=dict)
    suspended: dict[str, bool] = field(default_factory=dict)

    def clamp(self, count: int) -> int:
        return min(max(count, self.least), self.most)


@dataclass
class Alerts:
    """The settings of the CloudWatch alarms."""

    topic: str | None = None
    latency_seconds: float = 10.0
    backlog_seconds: float = 1800.0  # takes the place of the latency on an asynchronous endpoint


@dataclass
class Spec:
    """All that deploy sets for an endpoint: its model, endpoint config, production variant, scaling and alarms."""

    kind: Kind = "instances"
    model: Json = field(default_factory=lambda: {"PrimaryContainer": {"Environment": {}}})
    config: Json = field(default_factory=dict)  # without its variant
    variant: Json = field(default_factory=lambda: {"VariantName": "AllTraffic"})  # without its model and count
    count: int = 1
    scaling: Scaling | None = None
    alerts: Alerts | None = None  # None is no metrics, alarms or dashboard
    tags: dict[str, str] = field(default_factory=dict)
    placement: Json = field(default_factory=dict)  # a component's specification, without its model and time-outs
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # the variables in Secrets Manager, once read

    @property
    def container(self) -> Json:
        container: Json = self.model["PrimaryContainer"]
        return container

    @property
    def environment(self) -> dict[str, str]:
        environment: dict[str, str] = self.container["Environment"]
        return environment

    @property
    def data_uri(self) -> str | None:
        """What SageMaker puts into /opt/ml/model."""
        source = self.container.get("ModelDataSource", {}).get("S3DataSource", {})
        uri: str | None = source.get("S3Uri") or self.container.get("ModelDataUrl")
        return uri

    @property
    def model_source(self) -> tuple[str | None, str]:
        """The model data in S3, and the model id that the server is given."""
        return self.data_uri, variables.model_id(self.environment)

    @property
    def is_async(self) -> bool:
        """Whether its calls go through SageMaker's queue. Its kind is then "instances"."""
        return ASYNC in self.config

    @property
    def tag_format(self) -> int:
        """The format of the endpoint's tags. A Mainstay of the first would break a queue's scaling and alarms."""
        return names.FORMAT if self.is_async or POOLS in self.variant else names.FIRST_FORMAT

    @property
    def instance_types(self) -> list[str]:
        return instance_types_of(self.variant)

    @property
    def machines(self) -> list[Machine]:
        """What one copy of the server has to itself, on each of the instance types."""
        if self.kind == "serverless":
            megabytes = self.variant["ServerlessConfig"]["MemorySizeInMB"]
            return [Machine(f"a serverless endpoint of {megabytes} MB", megabytes * MIB)]
        return [self._share_of(instances.machine(name)) for name in self.instance_types]

    def _share_of(self, machine: Machine) -> Machine:
        if self.kind == "scale-to-zero" and not machine.gpus:
            reserved = self.placement.get(RESOURCES, {}).get(MEMORY, 0) * MIB
            return machine._replace(memory_bytes=max(reserved, int(machine.memory_bytes * CPU_COPY_HAS)))
        return machine

    @property
    def release_content(self) -> list[Json]:
        """All that takes new containers to change."""
        return [self.model, self.component("")] if self.kind == "scale-to-zero" else [self.model, self.fleet_config]

    @property
    def fleet_config(self) -> Json:
        """The endpoint config, without the model's name and the count."""
        if self.kind != "scale-to-zero":
            return self.config | {"ProductionVariants": [self.variant]}
        most = self.scaling.most if self.scaling else 1
        # A rolling update starts half of the copies anew before it stops the old ones.
        managed = {"Status": "ENABLED", "MinInstanceCount": 0, "MaxInstanceCount": most + math.ceil(most / 2)}
        variant = {key: value for key, value in self.variant.items() if key not in (DOWNLOAD_TIMEOUT, STARTUP_TIMEOUT)}
        shared = {key: self.model[key] for key in ROLE_AND_NETWORK if key in self.model}
        return self.config | shared | {"ProductionVariants": [variant | {"ManagedInstanceScaling": managed}]}

    def component(self, model_name: str) -> Json:
        """Return the inference component's Specification. With instance pools, it is the part that all types share."""
        resources = _in_common([_copy_resources(instances.machine(name)) for name in self.instance_types])
        return self.placement | {
            "ModelName": model_name,
            RESOURCES: resources | self.placement.get(RESOURCES, {}),
            "StartupParameters": {
                key: self.variant[key] for key in (DOWNLOAD_TIMEOUT, STARTUP_TIMEOUT) if key in self.variant
            },
        }

    def component_arguments(self, specification: Json) -> Json:
        """Return the argument that gives a component this specification. Instance pools take one for each type."""
        if POOLS not in self.variant:
            return {"Specification": specification}
        specifications = []
        for name in self.instance_types:
            resources = _copy_resources(instances.machine(name)) | specification[RESOURCES]
            specifications.append({"InstanceType": name, **specification, RESOURCES: resources})
        return {"Specifications": specifications}

    def model_arguments(self, release: str) -> Json:
        """Return the arguments of CreateModel."""
        release_variable = {variables.METRICS_RELEASE: release} if self.alerts else {}
        container = self.container | {"Environment": self.environment | release_variable}
        return {"ModelName": release, **self.model, "PrimaryContainer": container}

    def config_arguments(self, name: str) -> Json:
        """Return the arguments of CreateEndpointConfig."""
        variant = dict(self.fleet_config["ProductionVariants"][0])
        if self.kind != "scale-to-zero":
            variant["ModelName"] = name
        if self.kind != "serverless":
            variant["InitialInstanceCount"] = max(self.count, 1)
        return {"EndpointConfigName": name, **self.fleet_config, "ProductionVariants": [variant]}

    def release_name(self, endpoint: str) -> str:
        return names.by_content(endpoint, self.release_content)

    def config_name(self, endpoint: str) -> str:
        return (
            names.by_content(endpoint, self.fleet_config)
            if self.kind == "scale-to-zero"
            else self.release_name(endpoint)
        )


def _flatten(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(inner, f"{path}.{key}" if path else key)
    elif value is not None:
        yield path, value if isinstance(value, str) else json.dumps(value, default=str)


def _scaling_settings(scaling: Scaling) -> Json:
    policies = {
        name: policy.get(f"{policy['PolicyType']}PolicyConfiguration") for name, policy in scaling.policies.items()
    }
    return {"Min": scaling.least, "Max": scaling.most} | policies | scaling.schedules


def _alarm_settings(alerts: Alerts, is_async: bool) -> Json:
    limit = {"BacklogSeconds": alerts.backlog_seconds} if is_async else {"LatencySeconds": alerts.latency_seconds}
    return {"Topic": alerts.topic, **limit}


def _settings(spec: Spec) -> dict[str, str]:
    model = {key: value for key, value in spec.model.items() if key != "PrimaryContainer"}
    ours = {
        "Instances": spec.count if spec.kind == "instances" and not spec.scaling else None,
        "Scaling": spec.scaling and _scaling_settings(spec.scaling),
        "Alarms": spec.alerts and _alarm_settings(spec.alerts, spec.is_async),
        POOLS: ", ".join(spec.instance_types) if POOLS in spec.variant else None,
        "Tags": spec.tags,
        "MemoryMb": spec.component("")[RESOURCES].get(MEMORY) if spec.kind == "scale-to-zero" else None,
    }
    container = spec.container | {"Environment": spec.secrets | spec.environment}
    return dict(_flatten({"Kind": spec.kind} | container | model | spec.config | spec.variant | ours, ""))


def differences(before: Spec | None, after: Spec) -> list[Json]:
    """Return the settings that differ. Secrets are compared, and then hidden."""
    old = _settings(before) if before else {}
    new = _settings(after)
    stored = {f"Environment.{name}" for name in (*after.secrets, *(before.secrets if before else ()))}

    def shown(path: str, value: str | None) -> str | None:
        if value is None or not path.startswith("Environment."):
            return value
        return variables.HIDDEN if path in stored or variables.is_secret(path, value) else value

    changed = (path for path in new | old if old.get(path) != new.get(path))
    return [{"setting": path, "from": shown(path, old.get(path)), "to": shown(path, new.get(path))} for path in changed]
