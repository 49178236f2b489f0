"""Reads an endpoint's secrets, and plans the one that a release needs."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names, secrets
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.secrets import SERVICE
from mainstay.infra.planning.spec import Json, Spec
from mainstay.infra.planning.steps import Step


class Stored(NamedTuple):
    """The secret that a release starts from."""

    arn: str
    values: dict[str, str]
    unreadable: str | None = None  # why there are no values
    gone: bool = False


def read(aws: Aws | None, arn: str) -> Stored:
    """Return the secret's variables, or why they cannot be read. An empty `arn` is no secret."""
    if not arn:
        return Stored("", {})
    if not aws:
        return Stored(arn, {}, unreadable="there are no AWS credentials")
    if f":{SERVICE}:{aws.region}:" not in arn:
        return Stored(arn, {}, unreadable=f"it is no secret's ARN in {aws.region}")
    try:
        text = aws.call(SERVICE, "get_secret_value", SecretId=arn).get("SecretString", "")
    except ClientError as error:
        if errors.is_denied(error):
            return Stored(arn, {}, unreadable=f"you lack {secrets.READ} on it")
        if errors.is_missing(error) or errors.code(error) == "InvalidRequestException":  # which is, scheduled to go
            return Stored(arn, {}, unreadable="it has been deleted", gone=True)
        raise
    try:
        values = json.loads(text)
    except ValueError:
        values = None
    if not isinstance(values, dict) or not all(isinstance(value, str) for value in values.values()):
        raise CommandError(
            f"the secret {arn} is not a JSON object of variables: mend it, or pass --unset {secrets.VARIABLE}"
        )
    console.hide({f"{key}_SECRET": value for key, value in values.items()})
    return Stored(arn, values)


def _describe(aws: Aws, endpoint_id: EndpointId, number: int) -> Json | None:
    """Describe a secret by name, since a listing lags by minutes and needs a grant on all of the account's."""
    return aws.find(SERVICE, "describe_secret", SecretId=secrets.name(endpoint_id, number))


def _is_ours(endpoint_id: EndpointId, secret: Json) -> bool:
    return "DeletedDate" not in secret and names.is_ours(names.tag_dict(secret.get("Tags", [])), endpoint_id.name)


def plan(aws: Aws | None, endpoint_id: EndpointId, spec: Spec, after: int) -> tuple[str, list[Step]]:
    """Return the ARN of a secret that holds `spec.secrets`, numbered above `after`, and the steps that it needs."""
    role = spec.model["ExecutionRoleArn"]
    number = after + 1
    while aws and (secret := _describe(aws, endpoint_id, number)):
        arn = secrets.arn(endpoint_id, number)
        if (
            _is_ours(endpoint_id, secret) and read(aws, arn).values == spec.secrets
        ):  # from a run that was cut short or failed
            return arn, grant(aws, arn, role)
        number += 1
    arn = secrets.arn(endpoint_id, number)
    return arn, [secrets.create(endpoint_id, number, spec.secrets, spec.tags), *secrets.grant(arn, {}, role)]


def grant(aws: Aws, arn: str, role: str) -> list[Step]:
    policy = aws.call(SERVICE, "get_resource_policy", SecretId=arn).get("ResourcePolicy") or "{}"
    return secrets.grant(arn, json.loads(policy), role)


def owned_arns(aws: Aws, endpoint_id: EndpointId, models: Iterable[Json]) -> list[str]:
    """Return the ARNs of this endpoint's secrets: those of its `models`, and any that never came to be used."""
    arns = (model.get("PrimaryContainer", {}).get("Environment", {}).get(secrets.VARIABLE, "") for model in models)
    highest = max((secrets.number_of(endpoint_id, arn) for arn in arns), default=0)
    try:
        return [secret["ARN"] for secret in _existing(aws, endpoint_id, highest) if _is_ours(endpoint_id, secret)]
    except ClientError as error:
        if errors.is_denied(error) and not highest:  # whoever may not look has made none
            return []
        raise


def _existing(aws: Aws, endpoint_id: EndpointId, highest: int) -> Iterator[Json]:
    for number in itertools.count(1):
        if secret := _describe(aws, endpoint_id, number):
            yield secret
        elif number > highest:
            return
