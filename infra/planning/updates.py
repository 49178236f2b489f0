"""The calls that replace an endpoint's containers: UpdateEndpoint for its fleet, or an inference component's update."""

from dataclasses import replace
from typing import NamedTuple

from mainstay.infra.planning import deployment_config, names, release_tags
from mainstay.infra.planning.deployment_config import RolloutPolicy
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import AccountState, Endpoint
from mainstay.infra.planning.steps import Bake, Call, Step, Wait, call


class Target(NamedTuple):
    """What an endpoint is to be, with the names of its model and config."""

    spec: Spec
    release: str
    config: str


def changes_type(old: Endpoint, spec: Spec) -> bool:
    return old.spec.instance_types != spec.instance_types


def keeps_count(old: Endpoint, spec: Spec) -> bool:
    """Return whether a new fleet takes the current count, rather than its config's, which may be long out of date."""
    if spec.kind != "instances":
        return spec.kind == "scale-to-zero"
    if old.spec.count == 0:  # an idle asynchronous endpoint, where no instance would prove the release
        return False
    return spec.count == old.spec.count or not changes_type(old, spec)


def initial_count(state: AccountState, config: str, spec: Spec) -> int:
    """Return the InitialInstanceCount of the config of that name, whether it exists or will be made from `spec`."""
    existing = state.owned.configs.get(config)
    return int(existing["ProductionVariants"][0].get("InitialInstanceCount", 1)) if existing else max(spec.count, 1)


def fleet_size(state: AccountState, old: Endpoint, target: Target, policy: RolloutPolicy) -> int:
    """Return how many instances the new fleet has."""
    spec = target.spec
    if not keeps_count(old, spec):
        return initial_count(state, target.config, spec)
    # A step is a share of the fleet, so a fleet that is to grow does that first.
    grows_first = policy.shift != deployment_config.ALL_AT_ONCE and old.status == "InService"
    return max(spec.count, old.spec.count) if grows_first else old.spec.count


def resize(old: Endpoint, config: str, count: int) -> list[Step]:
    capacity = {"VariantName": old.spec.variant["VariantName"], "DesiredInstanceCount": count}
    update = {"EndpointName": old.name, "DesiredWeightsAndCapacities": [capacity]}
    return [
        call("sagemaker", "update_endpoint_weights_and_capacities", **update),
        Wait("endpoint", old.name, config, capacity=count),
    ]


def update_endpoint(old: Endpoint, target: Target, count: int, policy: RolloutPolicy, alarms: list[str]) -> list[Step]:
    """Return the steps to a new fleet of `count`. Without `alarms` it does not bake, and is as fast as quota allows."""
    spec = target.spec
    retain = keeps_count(old, spec)
    steps: list[Step] = []
    if spec.kind == "instances" and retain and count > old.spec.count:
        steps += resize(old, old.config_name, count)
    update = {"EndpointName": old.name, "EndpointConfigName": target.config, "RetainAllVariantProperties": retain}
    policy = deployment_config.fitted(policy, count)
    if alarms:
        update["DeploymentConfig"] = deployment_config.for_fleet(policy, spec, count, alarms)
    elif policy.shift == deployment_config.ROLLING:  # there may be no room for a second fleet
        update["DeploymentConfig"] = deployment_config.for_fleet(
            replace(policy, bake_seconds=0), spec, count, alarms=[]
        )
    return [*steps, call("sagemaker", "update_endpoint", **update), Wait("endpoint", old.name, target.config)]


def copy_count_tag(old: Endpoint) -> dict[str, str]:
    """Return the tag that stores the copy count while there is no component to ask."""
    return {names.COPIES: str(old.copies)} if old.copies > 1 else {}


def create_component(name: str, spec: Spec, release: str, copies: int) -> list[Step]:
    """Return the steps that create the component. It gets at least one copy, to show that the release starts.

    Autoscaling takes that copy away once it is idle.
    """
    copies = min(copies, spec.scaling.most) if spec.scaling else copies
    create = call(
        "sagemaker",
        "create_inference_component",
        InferenceComponentName=name,
        EndpointName=name,
        VariantName=spec.variant["VariantName"],
        **spec.component_arguments(spec.component(release)),
        RuntimeConfig={"CopyCount": max(copies, 1)},
        Tags=names.tag_list(spec.tags | names.owner_tags(name)),
    )
    return [create, Wait("component", name, release)]


def start_first_copy(old: Endpoint) -> list[Step]:
    start = {"InferenceComponentName": old.name, "DesiredRuntimeConfig": {"CopyCount": 1}}
    return [
        call("sagemaker", "update_inference_component_runtime_config", **start),
        Wait("component", old.name, old.release, capacity=1),
    ]


def update_component(old: Endpoint, target: Target, policy: RolloutPolicy, alarms: list[str]) -> list[Step]:
    specification = target.spec.component(target.release)
    parameters = {"InferenceComponentName": old.name, **target.spec.component_arguments(specification)}
    if alarms:
        parameters["DeploymentConfig"] = deployment_config.for_component(policy, target.spec, old.copies, alarms)
    update = for_copies(call("sagemaker", "update_inference_component", **parameters), old.copies)
    return [update, Wait("component", old.name, target.release, capacity=1 if old.copies < 2 else None)]


def depends_on_copies(step: Call) -> bool:
    """Return whether the call is right for only one copy count, and so must go through `for_copies` when it is sent."""
    return step.operation in ("update_inference_component", "update_inference_component_runtime_config")


def for_copies(step: Call, copies: int) -> Call:
    """Return a component's update, adjusted to a component that has `copies`. It never takes a copy away.

    With no copy it starts one. SageMaker rolls at most half of the copies at a time, so fewer than two get no policy.
    """
    parameters = dict(step.parameters)
    if "DesiredRuntimeConfig" in parameters:
        return step._replace(parameters=parameters | {"DesiredRuntimeConfig": {"CopyCount": max(copies, 1)}})
    parameters.pop("RuntimeConfig", None)
    config = parameters.pop("DeploymentConfig", None)
    if copies == 0:
        parameters["RuntimeConfig"] = {"CopyCount": 1}
    elif copies > 1 and config:
        rolling = config["RollingUpdatePolicy"] | deployment_config.rolling_batch(copies)
        parameters["DeploymentConfig"] = config | {"RollingUpdatePolicy": rolling}
    return step._replace(parameters=parameters)


def bake(state: AccountState, old: Endpoint, previous: str, policy: RolloutPolicy, alarms: list[str]) -> Bake:
    """Return the step that bakes a lone copy, which SageMaker does not do. An alarm rolls it back to `previous`."""
    specification = release_tags.component_of(state, previous) or old.spec.component(previous)
    back = {"InferenceComponentName": old.name, **old.spec.component_arguments(specification)}
    undo = (call("sagemaker", "update_inference_component", **back), Wait("component", old.name, previous))
    return Bake(old.name, tuple(alarms), policy.bake_seconds, previous, undo)
