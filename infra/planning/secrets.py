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


def name(endpoint_id: EndpointId, number: int) -> str:
    """Return a secret's name. It has a number, since a hash would let a weak password be guessed from it."""
    return f"mainstay/{endpoint_id.name}/variables.{number}"


def arn(endpoint_id: EndpointId, number: int) -> str:
    """Return a secret's ARN without the random suffix, so that it is known beforehand. AWS takes either form."""
    partition, region, account, _ = endpoint_id
    return f"arn:{partition}:secretsmanager:{region}:{account}:secret:{name(endpoint_id, number)}"


def made_by_deploy(secret_arn: str) -> bool:
    return bool(_OURS.fullmatch(secret_arn))


def number_of(endpoint_id: EndpointId, secret_arn: str) -> int:
    """Return which of this endpoint's secrets that is, or 0 if it is none of them."""
    match = _OURS.fullmatch(secret_arn)
    return int(match[1]) if match and secret_arn.startswith(arn(endpoint_id, int(match[1]))) else 0


def newly_secret(pairs: Iterable[tuple[str, str]], deployed: Mapping[str, str]) -> set[str]:
    """Return the names of the variables that look secret, except those already deployed with the same value."""
    public = (*variables.MODEL, *variables.REVISION)  # a Hub id may begin like a token
    return {
        key
        for key, value in dict(pairs).items()
        if value.strip() and variables.is_secret(key, value) and key not in public and deployed.get(key) != value
    }


def create(endpoint_id: EndpointId, number: int, values: Mapping[str, str], tags: Mapping[str, str]) -> Call:
    return call(
        SERVICE,
        "create_secret",
        Name=name(endpoint_id, number),
        Description=f"Variables of the SageMaker endpoint {endpoint_id.name}. Change them with `mainstay deploy`.",
        SecretString=json.dumps(values, sort_keys=True),
        Tags=names.tag_list({**tags, **names.owner_tags(endpoint_id.name)}),
    )


def grant(secret_arn: str, policy: Json, role: str) -> list[Step]:
    """Add `role` to those that the secret's `policy` lets read it. Earlier roles stay, for rollbacks."""
    others = []
    granted = []
    for statement in _as_list(policy.get("Statement", [])):
        if statement.get("Sid") == _STATEMENT:
            granted += _as_list(statement["Principal"]["AWS"])
        else:
            others.append(statement)
    if role in granted:
        return []
    # A deleted role is left as an id, which is refused.
    roles = [principal for principal in granted if principal.startswith("arn:")]
    document = json.dumps(read_policy([*roles, role], others))
    return [call(SERVICE, "put_resource_policy", SecretId=secret_arn, ResourcePolicy=document)]


def read_policy(roles: list[str], other_statements: Iterable[Json] = ()) -> Json:
    """Return a secret's resource policy, which lets these roles read it."""
    ours = {"Sid": _STATEMENT, "Effect": "Allow", "Principal": {"AWS": roles}, "Action": READ, "Resource": "*"}
    return {"Version": "2012-10-17", "Statement": [*other_statements, ours]}


def _as_list(one_or_many: Any) -> list[Any]:
    return one_or_many if isinstance(one_or_many, list) else [one_or_many]
