"""Stores the config and the component of a release that scales to zero, in its model's tags.

Such a release is named after its model, but its AMI and routing are in a config, and its memory and time-outs in a
component that each update overwrites. A rollback needs all three.
"""

from dataclasses import replace

from mainstay.infra.planning import names
from mainstay.infra.planning.spec import Json, Spec
from mainstay.infra.planning.state import AccountState
from mainstay.infra.planning.steps import Step, add_tags

# SageMaker describes a component's container, but that comes from its model.
_NOT_PLACEMENT = ("ModelName", "StartupParameters", "Container", "InstanceType")


def with_component(spec: Spec, specification: Json | None) -> Spec:
    """Return `spec` with the time-outs and the placement of a component's specification, if there is one."""
    if not specification:
        return spec
    placement = {key: value for key, value in specification.items() if key not in _NOT_PLACEMENT}
    return replace(spec, variant=spec.variant | specification.get("StartupParameters", {}), placement=placement)


def config_of(state: AccountState, release: str) -> str | None:
    """Return the name of the config that the release last ran on, if that is recorded."""
    return state.owned.model_tags.get(release, {}).get(names.CONFIG)


def component_of(state: AccountState, release: str) -> Json | None:
    """Return the specification of the release's component, if that is recorded."""
    specification = names.unpack(state.owned.model_tags.get(release, {}), names.COMPONENT)
    return specification | {"ModelName": release} if specification else None


def as_tags(spec: Spec, config: str) -> dict[str, str]:
    """Return the tags for `spec` on `config`. The other kinds need none, since their config is the release."""
    if spec.kind != "scale-to-zero":
        return {}
    return {names.CONFIG: config} | names.pack(spec.component(""), names.COMPONENT)


def write(state: AccountState, spec: Spec, release: str, config: str) -> list[Step]:
    """Return the step that brings the model's tags up to date. A model that is yet to be made gets them then."""
    if spec.kind != "scale-to-zero" or release not in state.owned.models or config_of(state, release) == config:
        return []
    tags = {names.CONFIG: config} if component_of(state, release) else as_tags(spec, config)
    return add_tags(state.owned.models[release]["ModelArn"], tags)
