"""The steps that start new containers on an endpoint that exists: its fleet's update, or its component's."""

from dataclasses import replace
from typing import NamedTuple

from mainstay.infra.planning import deployment, names, records, removal
from mainstay.infra.planning.deployment import RolloutPolicy
from mainstay.infra.planning.live import Endpoint, Live
from mainstay.infra.planning.spec import Scaling, Spec
from mainstay.infra.planning.steps import Call, Step, Wait, Watch, call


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


def fleet_size(live: Live, old: Endpoint, target: Target, guard: RolloutPolicy) -> int:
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


def fleet(old: Endpoint, target: Target, count: int, guard: RolloutPolicy, alarms: list[str]) -> list[Step]:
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


def copies_noted(old: Endpoint) -> dict[str, str]:
    """Return the tag that keeps the count of copies while there is no component to ask."""
    return {names.COPIES: str(old.copies)} if old.copies > 1 else {}


def new_component(name: str, spec: Spec, release: str, copies: int) -> list[Step]:
    """Create the component with at least one copy, to see that it starts. Scaling takes that away once it is idle."""
    copies = min(copies, spec.scaling.most) if spec.scaling else copies
    create = call(
        "sagemaker",
        "create_inference_component",
        InferenceComponentName=name,
        EndpointName=name,
        VariantName=spec.variant["VariantName"],
        Specification=spec.component(release),
        RuntimeConfig={"CopyCount": max(copies, 1)},
        Tags=names.listed(spec.tags | names.marks(name)),
    )
    return [create, Wait("component", name, release)]


def component_anew(old: Endpoint, target: Target) -> list[Step]:
    first = removal.component(old.name) if old.component else []
    return first + new_component(old.name, target.spec, target.release, old.copies)


def without_scale_in(scaling: Scaling) -> Scaling:
    """Return the scaling that leaves an idle copy running while it proves an update."""
    return replace(scaling, suspended=scaling.suspended | {"DynamicScalingInSuspended": True})


def first_copy(old: Endpoint) -> list[Step]:
    start = {"InferenceComponentName": old.name, "DesiredRuntimeConfig": {"CopyCount": 1}}
    return [
        call("sagemaker", "update_inference_component_runtime_config", **start),
        Wait("component", old.name, old.release, 1),
    ]


def component(old: Endpoint, target: Target, guard: RolloutPolicy, alarms: list[str]) -> list[Step]:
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


def goes_by_copies(step: Call) -> bool:
    """Say whether the call is right only for the number of copies that it was planned for."""
    return step.operation in ("update_inference_component", "update_inference_component_runtime_config")


def for_copies(step: Call, copies: int) -> Call:
    """Return such a call as it must be now that the component has `copies`. It never takes one away."""
    parameters = dict(step.parameters)
    if "DesiredRuntimeConfig" in parameters:
        return step._replace(parameters=parameters | {"DesiredRuntimeConfig": {"CopyCount": max(copies, 1)}})
    parameters.pop("RuntimeConfig", None)
    if copies == 0:
        parameters["RuntimeConfig"] = {"CopyCount": 1}
    if (rolling := parameters.pop("DeploymentConfig", None)) and copies > 1:
        policy = rolling["RollingUpdatePolicy"] | deployment.batch_of(copies)
        parameters["DeploymentConfig"] = rolling | {"RollingUpdatePolicy": policy}
    return step._replace(parameters=parameters)


def bake(live: Live, old: Endpoint, former: str, guard: RolloutPolicy, alarms: list[str]) -> Watch:
    """Watch a lone copy from here, since SageMaker does not, and return to the release `former` if an alarm fires."""
    specification = records.component_of(live, former) or old.spec.component(former)
    back = {"InferenceComponentName": old.name, "Specification": specification}
    undo = (call("sagemaker", "update_inference_component", **back), Wait("component", old.name, former))
    return Watch(old.name, tuple(alarms), guard.bake_seconds, former, undo)
