"""Checks the image and the role before anything is created. A check that the user may not make is noted and skipped."""

import json
import re
import urllib.request

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.sizing import CUDA_LABEL, Image
from mainstay.infra.planning.spec import Json
from mainstay.installation import docs_page

_ECR = re.compile(
    r"(?P<repository>(?P<account>\d{12})\.dkr[.-]ecr(-fips)?\.(?P<region>[a-z0-9-]+)\.[a-z.]+/(?P<name>[^:@]+))"
    r"(:(?P<tag>[^@]+))?(@(?P<digest>.+))?"
)
_DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def image(aws: Aws, uri: str) -> Image:
    """Check the image, and return it pinned to its digest.

    A tag that was pushed again is then a change, and a rollback gets the old image.
    """
    if not (parts := _ECR.fullmatch(uri)):
        raise CommandError(
            f"--image must be in ECR, as ACCOUNT.dkr.ecr.{aws.region}.amazonaws.com/NAME:TAG. Given: {uri}"
        )
    if parts["region"] != aws.region:
        raise CommandError(f"the image is in {parts['region']}, and SageMaker needs it in the endpoint's {aws.region}")
    try:
        images = _look_up(aws, parts)
    except ClientError as error:
        if errors.is_denied(error):
            console.say(f"The image is not checked, and not pinned to its digest: {errors.message(error)}.")
            return Image(uri)
        if errors.code(error) != "RepositoryNotFoundException":
            raise
        images = []
    if not images:
        raise CommandError(f"ECR has no image {uri}: push it first, as {docs_page('deploy.md')} shows")
    pinned = f"{parts['repository']}@{images[0]['imageId']['imageDigest']}"
    manifest = json.loads(images[0]["imageManifest"])
    if manifest.get("mediaType") != _DOCKER_MANIFEST:
        console.say(
            f"The image is not in Docker's own format, so SageMaker may refuse it: see {docs_page('deploy.md')}."
        )
    config = _image_config(aws, parts, manifest)
    cuda = _labels(config).get(CUDA_LABEL)
    if cuda is None:
        console.say(f"The image's label {CUDA_LABEL} could not be read, so it is taken to suit this endpoint.")
    return Image(pinned, cuda, config.get("architecture"))


def labels(aws: Aws, uri: str) -> dict[str, str] | None:
    """Return the labels of an image that `image` has passed, or None if they cannot be read."""
    if not (parts := _ECR.fullmatch(uri)):
        return None
    try:
        images = _look_up(aws, parts)
    except ClientError:
        return None
    config = _image_config(aws, parts, json.loads(images[0]["imageManifest"]))
    return _labels(config) if config else None


def _labels(config: Json) -> dict[str, str]:
    return (config.get("config") or {}).get("Labels") or {}


def _repository(parts: re.Match[str]) -> Json:
    return {"registryId": parts["account"], "repositoryName": parts["name"]}


def _look_up(aws: Aws, parts: re.Match[str]) -> list[Json]:
    wanted = {"imageDigest": parts["digest"]} if parts["digest"] else {"imageTag": parts["tag"] or "latest"}
    return list(aws.call("ecr", "batch_get_image", **_repository(parts), imageIds=[wanted])["images"])


def _image_config(aws: Aws, parts: re.Match[str], manifest: Json) -> Json:
    try:
        digest = manifest["config"]["digest"]
        download = aws.call("ecr", "get_download_url_for_layer", **_repository(parts), layerDigest=digest)
        with urllib.request.urlopen(download["downloadUrl"], timeout=30) as response:
            config: Json = json.load(response)
    except (ClientError, KeyError, OSError, ValueError):
        return {}
    return config


def role_arn(endpoint_id: EndpointId, role: str) -> str:
    return role if role.startswith("arn:") else f"arn:{endpoint_id.partition}:iam::{endpoint_id.account}:role/{role}"


def role(aws: Aws, endpoint_id: EndpointId, name_or_arn: str) -> str:
    """Check the role, and return its ARN. Only IAM knows that of a role with a path, as the console makes them."""
    arn = role_arn(endpoint_id, name_or_arn)
    name = name_or_arn.rpartition("/")[2]
    if f"::{endpoint_id.account}:" not in arn:
        raise CommandError(f"the role {arn} is not in the account {endpoint_id.account}: check --role and --profile")
    try:
        reply = aws.find("iam", "get_role", RoleName=name)
    except ClientError as error:
        if not errors.is_denied(error):
            raise
        console.say(f"The role is not checked: {errors.message(error)}.")
        return arn
    if not reply:
        raise CommandError(
            f"there is no role {name} in the account {endpoint_id.account}: create it as {docs_page('deploy.md')} shows"
        )
    if "sagemaker.amazonaws.com" not in json.dumps(reply["Role"]["AssumeRolePolicyDocument"]):
        raise CommandError(f"SageMaker may not assume the role {name}: add sagemaker.amazonaws.com to its trust policy")
    return str(reply["Role"]["Arn"])
