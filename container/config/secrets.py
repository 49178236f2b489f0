"""Reads the variables that `mainstay deploy` keeps in AWS Secrets Manager, such as HF_TOKEN, into the environment."""

import json
import re
from collections.abc import MutableMapping

from mainstay.engine.protocol.errors import StartError

VARIABLE = "MAINSTAY_SECRETS_ARN"

_ARN = re.compile(r"arn:aws[a-z-]*:secretsmanager:(?P<region>[a-z0-9-]+):\d{12}:secret:[\w/+=.@-]+")
_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")


def resolve(environ: MutableMapping[str, str]) -> None:
    """Replace MAINSTAY_SECRETS_ARN, if it is set, with the variables in that secret. No error quotes a value.

    A variable that is set already wins over the secret's.
    """
    arn = environ.pop(VARIABLE, "").strip()
    if not arn:
        return
    match = _ARN.fullmatch(arn)
    if not match:
        raise StartError(f"{VARIABLE} must be the ARN of a secret in AWS Secrets Manager")
    for name, value in _parse_variables(_read_secret(arn, match["region"]), arn).items():
        if not environ.get(name, "").strip():
            environ[name] = value


def _read_secret(arn: str, region: str) -> str:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, ConnectionError

    config = Config(connect_timeout=5, read_timeout=10, retries={"mode": "standard", "total_max_attempts": 4})
    failed = f"the secret {arn} ({VARIABLE}) cannot be read"
    try:
        # Not boto3's default session, which would keep these credentials although the secret may hold others.
        client = boto3.Session().client("secretsmanager", region, config=config)
        return str(client.get_secret_value(SecretId=arn).get("SecretString", ""))
    except ClientError as error:
        code = error.response["Error"]["Code"]
        remedy = "the execution role needs secretsmanager:GetSecretValue on it"
        advice = f"; {remedy}" if code.startswith("AccessDenied") else ""
        raise StartError(f"{failed}: {_one_line(error)}{advice}") from None
    except ConnectionError as error:
        advice = "a VPC needs a NAT gateway or an endpoint for Secrets Manager"
        raise StartError(f"{failed}: {_one_line(error)}; {advice}") from None
    except BotoCoreError as error:
        raise StartError(f"{failed}: {_one_line(error)}") from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")


def _parse_variables(text: str, arn: str) -> dict[str, str]:
    try:
        variables = json.loads(text)
    except ValueError:
        variables = None
    if not isinstance(variables, dict) or not all(_is_variable(name, value) for name, value in variables.items()):
        raise StartError(f'the secret {arn} must be a JSON object of variables, such as {{"HF_TOKEN": "..."}}')
    return variables


def _is_variable(name: str, value: object) -> bool:
    return bool(_NAME.fullmatch(name)) and isinstance(value, str) and "\0" not in value
