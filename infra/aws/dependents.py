"""Finds another endpoint that depends on what `delete` would remove. It would fail when it next starts an instance."""

from collections.abc import Iterator

from mainstay.infra.aws import observe
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import secrets
from mainstay.infra.planning.state import AccountState


def check_none(aws: Aws, state: AccountState, endpoint_stays: bool) -> None:
    """Raise if another endpoint uses what this one owns.

    With `endpoint_stays`, the endpoint itself is given back to its owner, and so counts as another.
    """
    endpoint_id = state.endpoint_id
    owned = state.owned
    for summary in aws.paginate("sagemaker", "list_endpoints", "Endpoints"):
        other = summary["EndpointName"]
        if other == endpoint_id.name and not endpoint_stays:
            continue
        for dependency in _dependencies(aws, other):
            if dependency in owned.models or dependency in owned.configs:
                raise CommandError(
                    f"the endpoint {other} also runs {dependency}: move it to a model of its own, or delete it first"
                )
            if endpoint_id.upload_bucket(dependency) or secrets.number_of(endpoint_id, dependency):
                raise CommandError(
                    f"the endpoint {other} also reads {dependency}: give it a copy of its own, or delete it first"
                )


def _dependencies(aws: Aws, name: str) -> Iterator[str]:
    """Yield the models and configs that an endpoint runs or is moving to, and the addresses and ARNs in them."""
    endpoint = observe.describe_endpoint(aws, name)
    if not endpoint:
        return
    pending = endpoint.get("PendingDeploymentSummary", {}).get("EndpointConfigName")
    config_names = list(filter(None, [endpoint["EndpointConfigName"], pending]))
    configs = [aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=config) for config in config_names]
    components = []
    if not all(config and "ModelName" in config["ProductionVariants"][0] for config in configs):
        components = [observe.describe_component(aws, component) for component in observe.components_on(aws, name)]
    models = sorted(
        {text for key, text in _strings([configs, components]) if key in ("ModelName", "ModelNameOverride")}
    )
    yield from models
    yield from config_names
    described = [aws.find("sagemaker", "describe_model", ModelName=model) for model in models]
    yield from (text for _, text in _strings([described, components]) if text.startswith(("s3://", "arn:")))


def _strings(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in a description, at any depth, with its field's name."""
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _strings(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, key)
    elif isinstance(value, str):
        yield key, value
