"""Turns what boto3 raises into one line that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from boto3.exceptions import Boto3Error, S3UploadFailedError
from botocore import exceptions
from botocore.exceptions import BotoCoreError, ClientError

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import secrets
from mainstay.installation import docs_page

_DENIED = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "403")
_BAD_CREDENTIALS = (
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
)
_MISSING = ("ResourceNotFound", "ResourceNotFoundException", "NoSuchBucket", "NoSuchKey", "NoSuchEntity", "404")
_SECRET_OPERATIONS = ("CreateSecret", "DescribeSecret", "GetResourcePolicy", "PutResourcePolicy")
_SIGN_IN = "sign in (`aws configure` or `aws sso login`), or pass --profile"


def code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def message(error: ClientError) -> str:
    return " ".join(str(error.response.get("Error", {}).get("Message") or code(error)).split()).rstrip(".")


def is_denied(error: ClientError) -> bool:
    return code(error) in _DENIED


def is_missing(error: ClientError) -> bool:
    # SageMaker has no code for it.
    return code(error) in _MISSING or (code(error).startswith("Validation") and "Could not find" in message(error))


def explain(error: Exception) -> str:
    if isinstance(error, S3UploadFailedError) and isinstance(error.__context__, ClientError):
        error = error.__context__  # boto3's wrapper has no code
    if isinstance(error, exceptions.NoCredentialsError):
        return f"no AWS credentials were found: {_SIGN_IN}"
    if isinstance(error, exceptions.NoRegionError):
        return "no AWS region is set: pass --region, or set AWS_DEFAULT_REGION"
    if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
        return "the AWS sign-in has expired: run `aws sso login`"
    if isinstance(error, exceptions.ProfileNotFound):
        return f"{error}: `aws configure list-profiles` shows those that exist"
    if isinstance(error, exceptions.ConnectionError):
        return f"{error}: check the network and the region"
    if not isinstance(error, ClientError):
        return " ".join(str(error).split())
    failure = f"{error.operation_name} failed: {message(error)}"
    if code(error) in _BAD_CREDENTIALS:
        return f"AWS refused the credentials ({code(error)}): {_SIGN_IN}"
    if code(error) == "ResourceLimitExceeded":
        return (
            f"{failure}. Ask for more under Service Quotas > Amazon SageMaker, or choose another --instance-type;"
            " an update needs room for the old and the new instances at once, or for one batch with --rolling-percent"
        )
    if is_denied(error) and error.operation_name in _SECRET_OPERATIONS:
        grants = ", ".join(
            f"secretsmanager:{action}" for action in (*_SECRET_OPERATIONS, "TagResource", "GetSecretValue")
        )
        return f"{failure}. Secret variables need {grants} on the secrets mainstay/*. {secrets.OPT_OUT}"
    if is_denied(error):
        return f"{failure}. The permissions that are needed are listed in {docs_page('deploy.md')}"
    if "Could not assume role" in message(error) or "execution role" in message(error).lower():
        return f"{failure}. Check --role against {docs_page('deploy.md')}"
    return failure


@contextmanager
def explained() -> Iterator[None]:
    """Turn the errors of AWS and of the operating system into `CommandError`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (BotoCoreError, ClientError, Boto3Error, OSError) as error:
        raise CommandError(explain(error)) from error
