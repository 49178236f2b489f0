"""`mainstay token`: prints a bearer token for SageMaker's OpenAI route. It is a presigned URL, so no call is made."""

import argparse
import base64

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import NoCredentialsError

from mainstay.infra import console
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import options
from mainstay.infra.errors import CommandError

DEFAULT_SECONDS = 3600
MAX_SECONDS = 43200

_HOST = "sagemaker.amazonaws.com"  # in every region
_PREFIX = "sagemaker-api-key-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser, name_is_optional=True)
    add = parser.add_argument
    add("--component", type=options.name, metavar="NAME", help="an inference component or adapter of the endpoint")
    seconds = options.whole(1, MAX_SECONDS)
    add("--seconds", type=seconds, default=DEFAULT_SECONDS, help=f"how long it is valid; default: {DEFAULT_SECONDS}")


def run(arguments: argparse.Namespace) -> int:
    if arguments.component and not arguments.name:
        raise CommandError("--component goes with the endpoint's name. It changes the base URL, and not the token")
    aws = Aws(arguments.profile, arguments.region)
    token = bearer_token(aws, arguments.seconds)
    base_url = _base_url(aws, arguments.name, arguments.component) if arguments.name else None
    if arguments.json:
        console.show_json({"token": token, "seconds": arguments.seconds, "region": aws.region, "base_url": base_url})
        return 0
    console.show(token)
    if base_url:
        console.say(f"Its base URL: {base_url}")
    return 0


def bearer_token(aws: Aws, seconds: int) -> str:
    """Return a token that has all of these credentials' rights to invoke endpoints in the region."""
    credentials = aws.session.get_credentials()
    if credentials is None:
        raise NoCredentialsError
    call = AWSRequest("POST", f"https://{_HOST}/", {"host": _HOST}, params={"Action": "CallWithBearerToken"})
    SigV4QueryAuth(credentials.get_frozen_credentials(), "sagemaker", aws.region, seconds).add_auth(call)
    presigned = call.url.removeprefix("https://") + "&Version=1"
    return _PREFIX + base64.b64encode(presigned.encode()).decode()


def _base_url(aws: Aws, name: str, component: str | None) -> str:
    runtime_url = aws.client("sagemaker-runtime").meta.endpoint_url.rstrip("/")
    of_component = f"/inference-components/{component}" if component else ""
    return f"{runtime_url}/endpoints/{name}{of_component}/openai/v1"
