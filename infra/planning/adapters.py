"""Plans the adding and the removal of an adapter component. A run that is cut short leaves what the next can finish."""

import re
from typing import NamedTuple

from mainstay.engine.checkpoint.lora import AdapterError, SavedModule, Shapes
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names, removal, variables
from mainstay.infra.planning.spec import Json, Spec, specification_of
from mainstay.infra.planning.state import Endpoint
from mainstay.infra.planning.steps import Step, Wait, call
from mainstay.infra.planning.variables import ADAPTER_ROUTES

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
# In every family that has these names, they read the hidden state.
_READS_HIDDEN = re.compile(r"\.\d+\.(self_attn\.(q|k|v|qkv)_proj|mlp\.(gate|up|gate_up)_proj)$")


class AdapterComponent(NamedTuple):
    """An adapter inference component, as it was observed."""

    name: str
    endpoint: str
    base: str
    artifact_url: str
    status: str
    failure: str | None
    is_managed: bool  # Mainstay made it for its endpoint

    @classmethod
    def of(cls, description: Json, tags: names.Tags) -> "AdapterComponent":
        specification = specification_of(description)
        return cls(
            name=description["InferenceComponentName"],
            endpoint=description["EndpointName"],
            base=specification["BaseInferenceComponentName"],
            artifact_url=specification.get("Container", {}).get("ArtifactUrl", ""),
            status=description["InferenceComponentStatus"],
            failure=description.get("FailureReason"),
            is_managed=names.is_ours(tags, description["EndpointName"]),
        )


def upload_folder(adapter: str) -> str:
    """Return where an adapter's archives are, under its endpoint's uploads."""
    return f"adapters/{adapter}/"


def add(endpoint: str, name: str, artifact_url: str, old: AdapterComponent | None, tags: names.Tags) -> list[Step]:
    """Return the steps that create the adapter, update it, or make it anew after a failure. `tags` are the user's."""
    container = {"ArtifactUrl": artifact_url}
    wait = Wait("component", name, release=artifact_url)
    if old and old.status != "Failed":
        update = {"InferenceComponentName": name, "Specification": {"Container": container}}
        return (
            []
            if old.artifact_url == artifact_url
            else [call("sagemaker", "update_inference_component", **update), wait]
        )
    create = call(
        "sagemaker",
        "create_inference_component",
        InferenceComponentName=name,
        EndpointName=endpoint,
        Specification={"BaseInferenceComponentName": endpoint, "Container": container},
        Tags=names.tag_list({**tags, **names.owner_tags(endpoint)}),
    )
    return [*(removal.delete_component(name) if old else []), create, wait]


def turn_routes_on(spec: Spec, deployed: Spec | None) -> None:
    """Have a component's server take adapters, unless its variables say otherwise.

    `deployed` is what the endpoint runs now. It is not given new containers for this alone.
    """
    is_unchanged = deployed is not None and deployed.model == spec.model
    is_set = variables.first_set(spec.secrets | spec.environment, *variables.names_of("adapter_routes"))
    if spec.kind == "scale-to-zero" and not (is_unchanged or is_set):
        spec.environment[ADAPTER_ROUTES] = "true"


def require_base(endpoint: Endpoint) -> None:
    """Raise unless the endpoint has a component of Mainstay's that is in service."""
    name = endpoint.name
    if endpoint.spec.kind != "scale-to-zero":
        raise CommandError(
            f"SageMaker adds adapters only to an inference component, and {name} has none: make one with `mainstay"
            f" deploy NEW --from-endpoint {name} --scale-to-zero`, or deploy with --env LORA_ADAPTERS=NAME=SOURCE"
        )
    if not endpoint.component or endpoint.has_failed:
        raise CommandError(f"the component {name} has failed or is missing: run `mainstay deploy {name}` first")


def check_fit(modules: dict[str, SavedModule], shapes: Shapes, base: ModelConfig) -> None:
    """Refuse an adapter for a base of another depth or width. The server checks every shape when it registers one."""
    for path, module in modules.items():
        if (layer := _LAYER.match(path)) and int(layer[1]) >= base.layers:
            raise AdapterError(f"it has {path}, but the model has {base.layers} layers: is it for another base?")
        if module.a and _READS_HIDDEN.search(path) and (inputs := shapes[module.a][-1]) != base.hidden_size:
            raise AdapterError(
                f"its {path} takes {inputs} inputs, but the model's takes {base.hidden_size}: is it for another base?"
            )


def effect_of_deploy(deployed: Spec, spec: Spec) -> str | None:
    """Return how a deploy would harm the adapters that the endpoint has, if it would."""
    if deployed.model == spec.model:
        return None
    if not variables.server_settings(spec.secrets | spec.environment)[0].has_adapter_routes:
        return f"With {ADAPTER_ROUTES} off, SageMaker cannot register these adapters on the new containers"
    if deployed.model_source != spec.model_source:
        return "These adapters will run on the new model, though they were added to the old one"
    return None
