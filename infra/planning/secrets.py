"""Which variables go to Secrets Manager, and the calls that put them there.

A secret is never edited: other values make the next one, so that a rollback finds those of its release.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mainstay.infra.planning import names, variables
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import Json
from mainstay.infra.planning.steps import Call, Step, call

VARIABLE = "MAINSTAY_SECRETS_ARN"
IMAGE_LABEL = "mainstay.secrets"
SERVICE = "secretsmanager"
READ = "secretsmanager:GetSecretValue"
OPT_OUT = "--plain-secrets instead keeps the variables in the model, where DescribeModel shows it"

_OURS = re.compile(r"arn:[^:]+:secretsmanager:[^:]+:\d{12}:secret:mainstay/[^/]+/variables\.(\d+)(-\w{6})?")
_STATEMENT = "MainstayExecutionRoles"


def name(place: EndpointId, number: int) -> str:
    """Numbered, since a hash would let a weak password be guessed from the name."""
    return f"mainstay/{place.name}/variables.{number}"


def arn(place: EndpointId, number: int) -> str:
    """Without the random suffix, so that it is known before the secret exists. Secrets Manager takes either form."""
    return f"arn:{place.partition}:secretsmanager:{place.region}:{place.account}:secret:{name(place, number)}"


def made_by_deploy(secret_arn: str) -> bool:
    return bool(_OURS.fullmatch(secret_arn))


def number_of(place: EndpointId, secret_arn: str) -> int:
    """Return which of this endpoint's secrets that is, or 0 if it is none of them."""
    found = _OURS.fullmatch(secret_arn)
    return int(found[1]) if found and secret_arn.startswith(arn(place, int(found[1]))) else 0


def newly_secret(given: Iterable[tuple[str, str]], deployed: Mapping[str, str]) -> set[str]:
    """Return the names of the `given` variables that look secret, but for those that are deployed as they are."""
    public = (*variables.MODEL, *variables.REVISION)  # a Hub id may begin like a token
    return {
        key
        for key, value in dict(given).items()
        if value.strip() and variables.is_secret(key, value) and key not in public and deployed.get(key) != value
    }


def create(place: EndpointId, number: int, values: Mapping[str, str], tags: Mapping[str, str]) -> Call:
    return call(
        SERVICE,
        "create_secret",
        Name=name(place, number),
        Description=f"Variables of the SageMaker endpoint {place.name}. Change them with `mainstay deploy`.",
        SecretString=json.dumps(values, sort_keys=True),
        Tags=names.listed({**tags, **names.marks(place.name)}),
    )


def grant(secret_arn: str, policy: Json, role: str) -> list[Step]:
    """Add `role` to those that the secret's `policy` lets read it. Earlier roles stay, for rollbacks."""
    statements = _several(policy.get("Statement", []))
    others = [each for each in statements if each.get("Sid") != _STATEMENT]
    granted = [one for each in statements if each not in others for one in _several(each["Principal"]["AWS"])]
    if role in granted:
        return []
    roles = [each for each in granted if each.startswith("arn:")]  # a deleted role is left as an id, which is refused
    ours = {"Sid": _STATEMENT, "Effect": "Allow", "Principal": {"AWS": [*roles, role]}, "Action": READ, "Resource": "*"}
    document = json.dumps({"Version": "2012-10-17", "Statement": [*others, ours]})
    return [call(SERVICE, "put_resource_policy", SecretId=secret_arn, ResourcePolicy=document)]


def _several(one_or_many: Any) -> list[Any]:
    return one_or_many if isinstance(one_or_many, list) else [one_or_many]
