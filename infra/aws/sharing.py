"""Finds another endpoint that depends on what `delete` would remove. It would fail when it next starts an instance."""

from collections.abc import Iterator

from mainstay.infra.aws import observe
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import secrets
from mainstay.infra.planning.live import Live


def check_unshared(aws: Aws, live: Live, endpoint_stays: bool) -> None:
    """With `endpoint_stays`, the endpoint itself is given back to its owner, and so counts as another."""
    place, ours = live.place, live.around
    for listed in aws.every("sagemaker", "list_endpoints", "Endpoints"):
        other = listed["EndpointName"]
        if other == place.name and not endpoint_stays:
            continue
        for text in _dependencies(aws, other):
            if text in ours.models or text in ours.configs:
                raise CommandError(
                    f"the endpoint {other} also runs {text}: move it to a model of its own, or delete it first"
                )
            if place.upload_bucket(text) or secrets.number_of(place, text):
                raise CommandError(
                    f"the endpoint {other} also reads {text}: give it a copy of its own, or delete it first"
                )


def _dependencies(aws: Aws, name: str) -> Iterator[str]:
    """Yield the models and configs that an endpoint runs or is moving to, and the addresses and ARNs in them."""
    endpoint = observe.describe_endpoint(aws, name)
    if not endpoint:
        return
    pending = endpoint.get("PendingDeploymentSummary", {}).get("EndpointConfigName")
    config_names = [each for each in (endpoint["EndpointConfigName"], pending) if each]
    configs = [aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=each) for each in config_names]
    components = []
    if not all(config and "ModelName" in config["ProductionVariants"][0] for config in configs):
        components = [observe.describe_component(aws, each) for each in observe.components_on(aws, name)]
    models = sorted({text for key, text in _texts([configs, components]) if key in ("ModelName", "ModelNameOverride")})
    yield from models
    yield from config_names
    described = [aws.find("sagemaker", "describe_model", ModelName=each) for each in models]
    yield from (text for _, text in _texts([described, components]) if text.startswith(("s3://", "arn:")))


def _texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in a description, at any depth, with its field's name."""
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _texts(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner, key)
    elif isinstance(value, str):
        yield key, value
