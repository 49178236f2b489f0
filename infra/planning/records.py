"""The record of a release that scales to zero, in its model's tags.

Such a release is named after its model, but its AMI and routing are in a config, and its memory and time-outs in a
component that each update overwrites. A rollback needs all three.
"""

from dataclasses import replace

from mainstay.infra.planning import names
from mainstay.infra.planning.live import Live
from mainstay.infra.planning.spec import Json, Spec
from mainstay.infra.planning.steps import Step, call

# SageMaker describes a component's container, but that comes from its model.
_NOT_PLACEMENT = ("ModelName", "StartupParameters", "Container", "InstanceType")


def with_component(spec: Spec, specification: Json | None) -> Spec:
    """Return `spec` with the time-outs and the placement of a component's specification, if there is one."""
    if not specification:
        return spec
    placement = {key: value for key, value in specification.items() if key not in _NOT_PLACEMENT}
    return replace(spec, variant=spec.variant | specification.get("StartupParameters", {}), placement=placement)


def config_of(live: Live, release: str) -> str | None:
    """Return the name of the config that the release last ran on, if that is recorded."""
    return live.around.model_tags.get(release, {}).get(names.CONFIG)


def component_of(live: Live, release: str) -> Json | None:
    """Return the specification of the release's component, if that is recorded."""
    specification = names.unpack(live.around.model_tags.get(release, {}), names.COMPONENT)
    return specification | {"ModelName": release} if specification else None


def as_tags(spec: Spec, config: str) -> dict[str, str]:
    """Return the record of `spec` on `config`. For the other kinds the config is the release, and says it all."""
    if spec.kind != "scale-to-zero":
        return {}
    return {names.CONFIG: config} | names.pack(spec.component(""), names.COMPONENT)


def write(live: Live, spec: Spec, release: str, config: str) -> list[Step]:
    """Return the step that brings the record up to date. A model that is yet to be made gets it then."""
    if spec.kind != "scale-to-zero" or release not in live.around.models or config_of(live, release) == config:
        return []
    tags = {names.CONFIG: config} if component_of(live, release) else as_tags(spec, config)
    return [call("sagemaker", "add_tags", ResourceArn=live.around.models[release]["ModelArn"], Tags=names.listed(tags))]
