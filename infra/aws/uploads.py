"""Puts a model's folder into S3, under a prefix that its content decides, so that nothing is sent twice."""

import hashlib
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlencode

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.steps import Step, Upload, call

_ARCHIVE = "model.tar.gz"
_PART_BYTES = 64 << 20


def fingerprint(files: Mapping[str, Path]) -> str:
    """Return a hash of the files' bytes. Times and sizes tell neither a fresh checkout nor a new fine-tune apart."""
    digest = hashlib.sha256()
    with console.progress("Reading the model", sum(path.stat().st_size for path in files.values())) as bar:
        for name, path in files.items():
            digest.update(f"{name} {path.stat().st_size}\n".encode())
            with path.open("rb") as file:
                while chunk := file.read(8 << 20):
                    digest.update(chunk)
                    bar.update(len(chunk))
    return digest.hexdigest()[:16]


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def expected_owner(endpoint_id: EndpointId, bucket: str) -> dict[str, str]:
    """Return the parameter that checks the default bucket's owner. Anyone can guess its name, and make it first."""
    return {"ExpectedBucketOwner": endpoint_id.account} if bucket == endpoint_id.bucket else {}


def list_keys(aws: Aws, endpoint_id: EndpointId, bucket: str, prefix: str) -> list[str] | None:
    """Return the keys under `prefix`, or None if there is no such bucket."""
    try:
        objects = aws.paginate(
            "s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix, **expected_owner(endpoint_id, bucket)
        )
    except ClientError as error:
        if errors.is_missing(error):
            return None
        raise
    return [entry["Key"] for entry in objects]


def has_bucket(aws: Aws, endpoint_id: EndpointId, bucket: str, prefix: str) -> bool:
    """Return whether the bucket exists. It lists `prefix`, which may be all that the user is allowed."""
    query = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": 1, **expected_owner(endpoint_id, bucket)}
    return aws.find("s3", "list_objects_v2", **query) is not None


def create_default_bucket(endpoint_id: EndpointId) -> Step:
    location = {"CreateBucketConfiguration": {"LocationConstraint": endpoint_id.region}}
    where = {} if endpoint_id.region == "us-east-1" else location
    return call("s3", "create_bucket", Bucket=endpoint_id.bucket, **where)


def prepare(aws: Aws | None, endpoint_id: EndpointId, bucket: str, prefix: str) -> tuple[list[str], list[Step]]:
    """Return the keys that `prefix` has already, and the step that creates the default bucket if it is missing."""
    existing = list_keys(aws, endpoint_id, bucket, prefix) if aws else []
    if existing is not None:
        return existing, []
    if bucket != endpoint_id.bucket:
        raise CommandError(f"there is no bucket {bucket}: create it in {endpoint_id.region}, or leave out --bucket")
    return [], [create_default_bucket(endpoint_id)]


def extra_arguments(endpoint_id: EndpointId, bucket: str) -> dict[str, str]:
    """Return what each upload is sent with: the tags that mark it as ours, and the check of the bucket's owner."""
    return {"Tagging": urlencode(names.owner_tags(endpoint_id.name)), **expected_owner(endpoint_id, bucket)}


def plan(
    aws: Aws | None, endpoint_id: EndpointId, bucket: str, files: Mapping[str, Path], archive: bool, folder: str = ""
) -> tuple[str, list[Step]]:
    """Return the model's s3:// address, and the steps that upload what is not there yet.

    `folder` is where it goes among the endpoint's uploads.
    """
    # An archive has a prefix of its own, or SageMaker would copy it along with the folder.
    prefix = f"{endpoint_id.upload_prefix}{folder}{fingerprint(files)}{'-archive' if archive else ''}/"
    existing, steps = prepare(aws, endpoint_id, bucket, prefix)
    extra = extra_arguments(endpoint_id, bucket)
    if archive:
        uploads = [Upload(files, bucket, prefix + _ARCHIVE, extra, archive=True)]
    else:
        uploads = [Upload({name: path}, bucket, prefix + name, extra) for name, path in files.items()]
    # An object appears only once it is whole.
    steps += [upload for upload in uploads if upload.key not in existing]
    return f"s3://{bucket}/{prefix}{_ARCHIVE if archive else ''}", steps


def _readable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Let anyone read the entry, since a serverless container does not run as the files' owner."""
    entry.mode = 0o644
    return entry


def send(aws: Aws, upload: Upload) -> None:
    with tempfile.TemporaryDirectory(prefix="mainstay-") as scratch:
        if upload.archive:
            path = Path(scratch, _ARCHIVE)
            console.say(f"Packing {_ARCHIVE}")
            # Weights hardly compress. A Hub cache holds links, which must not be packed as such.
            with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
                for name, file in upload.files.items():
                    archive.add(file, name, filter=_readable)
        else:
            (path,) = upload.files.values()
        with console.progress(f"Uploading {path.name}", path.stat().st_size) as bar:
            config = TransferConfig(multipart_threshold=_PART_BYTES, multipart_chunksize=_PART_BYTES)
            aws.client("s3").upload_file(str(path), upload.bucket, upload.key, dict(upload.extra), bar.update, config)


def owned(aws: Aws, endpoint_id: EndpointId, buckets: set[str], folder: str = "") -> dict[str, list[str]]:
    """Return the keys of this endpoint's uploads, or of those in one folder, in these buckets and the default one."""
    keys = {bucket: _owned_keys(aws, endpoint_id, bucket, folder) for bucket in sorted(buckets)}
    if endpoint_id.bucket not in buckets:
        try:
            keys[endpoint_id.bucket] = _owned_keys(aws, endpoint_id, endpoint_id.bucket, folder)
        except ClientError as error:  # whoever may not list it has not uploaded there
            if not errors.is_denied(error):
                raise
    return keys


def _owned_keys(aws: Aws, endpoint_id: EndpointId, bucket: str, folder: str) -> list[str]:
    def tagged(key: str) -> bool:
        tags = aws.call("s3", "get_object_tagging", Bucket=bucket, Key=key)["TagSet"]
        return names.is_ours(names.tag_dict(tags), endpoint_id.name)

    return [key for key in list_keys(aws, endpoint_id, bucket, endpoint_id.upload_prefix + folder) or [] if tagged(key)]
