"""The steps that start new containers on an endpoint that exists: its fleet's update, or its component's."""

from dataclasses import replace
from typing import NamedTuple

from infra.planning import deployment, names, removal
from infra.planning.deployment import Guard
from infra.planning.live import Endpoint, Live
from infra.planning.spec import Scaling, Spec
from infra.planning.steps import Step, Wait, Watch, call


class Target(NamedTuple):
    """What an endpoint is to be, with the names of its model and config."""

    spec: Spec
    release: str
    config: str


def changes_type(old: Endpoint, spec: Spec) -> bool:
    return old.spec.variant.get("InstanceType") != spec.variant.get("InstanceType")


def keeps_count(old: Endpoint, spec: Spec) -> bool:
    """Say whether a new fleet takes the live count, rather than its config's, which may be long out of date."""
    if spec.kind != "instances":
        return spec.kind == "scale-to-zero"
    if old.spec.count == 0:  # an idle asynchronous endpoint, where no instance would prove the release
        return False
    return spec.count == old.spec.count or not changes_type(old, spec)


def first_count(live: Live, config: str, spec: Spec) -> int:
    """Return how many instances the config of that name starts, be it there already or yet to be made from `spec`."""
    existing = live.around.configs.get(config)
    return int(existing["ProductionVariants"][0].get("InitialInstanceCount", 1)) if existing else max(spec.count, 1)


def fleet_size(live: Live, old: Endpoint, target: Target, guard: Guard) -> int:
    """Return how many instances the new fleet has."""
    spec = target.spec
    if not keeps_count(old, spec):
        return first_count(live, target.config, spec)
    # A step is a share of the fleet, so a fleet that is to grow does that first.
    grows_first = guard.shift != deployment.ALL_AT_ONCE and old.status == "InService"
    return max(spec.count, old.spec.count) if grows_first else old.spec.count


def resize(old: Endpoint, config: str, count: int) -> list[Step]:
    capacity = {"VariantName": old.spec.variant["VariantName"], "DesiredInstanceCount": count}
    update = {"EndpointName": old.name, "DesiredWeightsAndCapacities": [capacity]}
    return [
        call("sagemaker", "update_endpoint_weights_and_capacities", **update),
        Wait("endpoint", old.name, config, count),
    ]


def fleet(old: Endpoint, target: Target, count: int, guard: Guard, alarms: list[str]) -> list[Step]:
    """Update the endpoint to a fleet of `count`. Without `alarms` it is unwatched, and as fast as its quota allows."""
    spec, retain = target.spec, keeps_count(old, target.spec)
    steps = (
        resize(old, old.config_name, count) if spec.kind == "instances" and retain and count > old.spec.count else []
    )
    update = {"EndpointName": old.name, "EndpointConfigName": target.config, "RetainAllVariantProperties": retain}
    guard = deployment.fitted(guard, count)
    if alarms:
        update["DeploymentConfig"] = deployment.for_fleet(guard, spec, count, alarms)
    elif guard.shift == deployment.ROLLING:  # there may be no room for a second fleet
        update["DeploymentConfig"] = deployment.for_fleet(replace(guard, bake_seconds=0), spec, count, [])
    return [*steps, call("sagemaker", "update_endpoint", **update), Wait("endpoint", old.name, target.config)]


def new_component(name: str, spec: Spec, release: str) -> list[Step]:
    create = call(
        "sagemaker",
        "create_inference_component",
        InferenceComponentName=name,
        EndpointName=name,
        VariantName=spec.variant["VariantName"],
        Specification=spec.component(release),
        RuntimeConfig={"CopyCount": 1},  # to see that it starts; scaling takes it away once it is idle
        Tags=names.listed(spec.tags | names.marks(name)),
    )
    return [create, Wait("component", name, release)]


def component_anew(old: Endpoint, target: Target) -> list[Step]:
    first = removal.component(old.name) if old.component else []
    return first + new_component(old.name, target.spec, target.release)


def without_scale_in(scaling: Scaling) -> Scaling:
    """Return the scaling that leaves an idle copy running while it proves an update."""
    return replace(scaling, suspended=scaling.suspended | {"DynamicScalingInSuspended": True})


def first_copy(old: Endpoint) -> list[Step]:
    start = {"InferenceComponentName": old.name, "DesiredRuntimeConfig": {"CopyCount": 1}}
    return [
        call("sagemaker", "update_inference_component_runtime_config", **start),
        Wait("component", old.name, old.release, 1),
    ]


def component(old: Endpoint, target: Target, guard: Guard, alarms: list[str]) -> list[Step]:
    """Update the component. SageMaker rolls at most half of the copies at a time, so fewer than two get no policy."""
    update = {"InferenceComponentName": old.name, "Specification": target.spec.component(target.release)}
    if old.copies == 0:
        update["RuntimeConfig"] = {"CopyCount": 1}
    if old.copies > 1 and alarms:
        update["DeploymentConfig"] = deployment.for_component(guard, target.spec, old.copies, alarms)
    proof = 1 if old.copies < 2 else None
    return [
        call("sagemaker", "update_inference_component", **update),
        Wait("component", old.name, target.release, proof),
    ]


def bake(old: Endpoint, former: str, guard: Guard, alarms: list[str]) -> Watch:
    """Watch a lone copy from here, since SageMaker does not, and return to the release `former` if an alarm fires."""
    back = {"InferenceComponentName": old.name, "Specification": old.spec.component(former)}
    undo = (call("sagemaker", "update_inference_component", **back), Wait("component", old.name, former))
    return Watch(old.name, tuple(alarms), guard.bake_seconds, former, undo)
