"""Reads adapter components from the account, and the server's refusals of them from its log."""

from botocore.exceptions import ClientError

from mainstay.infra.aws import container_log, errors, observe, waiting
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names
from mainstay.infra.planning.adapters import AdapterComponent
from mainstay.infra.planning.spec import Json, specification_of

_REFUSAL = '"Adapter call refused"'


def _read(aws: Aws, description: Json) -> AdapterComponent | None:
    if "BaseInferenceComponentName" not in specification_of(description):
        return None
    return AdapterComponent.of(description, observe.tags_of(aws, description["InferenceComponentArn"]))


def on_endpoint(aws: Aws, endpoint: str) -> list[AdapterComponent]:
    """Return the endpoint's adapters, whoever made them, by name."""
    others = sorted(set(observe.components_on(aws, endpoint)) - {endpoint})
    adapters = (_read(aws, observe.describe_component(aws, name) or {}) for name in others)
    return [adapter for adapter in adapters if adapter]


def own(aws: Aws, endpoint: str, name: str) -> AdapterComponent | None:
    """Return the endpoint's adapter of this name, or None. Raises if any other component has the name."""
    if not (description := observe.describe_component(aws, name)):
        return None
    adapter = _read(aws, description)
    if not adapter or adapter.endpoint != endpoint:
        raise CommandError(
            f"{name} is a component of the endpoint {description['EndpointName']}, and no adapter of {endpoint}'s."
            " All components of a region share their names"
        )
    if not adapter.is_managed:
        raise CommandError(f"the adapter {name} is not tagged {names.OWNER}={endpoint}, so Mainstay leaves it alone")
    return adapter


def settled(aws: Aws, adapter: AdapterComponent) -> AdapterComponent | None:
    """Wait for any change of the adapter to end, since SageMaker takes no other meanwhile. Return what is left."""
    if adapter.status not in waiting.BUSY:
        return adapter
    description = waiting.until_settled(lambda: observe.describe_component(aws, adapter.name), "the adapter")
    return _read(aws, description or {})


def refusals(aws: Aws, endpoint: str, since: float) -> list[str]:
    """Return the lines in which the endpoint's servers have refused to register an adapter."""
    try:
        lines = container_log.search(aws, [container_log.group(endpoint, component=True)], since, _REFUSAL)
        return [line.as_text() for line in lines][-container_log.LAST_LINES :]
    except ClientError as error:
        return [] if errors.is_missing(error) else [f"(they could not be read: {errors.message(error)})"]
