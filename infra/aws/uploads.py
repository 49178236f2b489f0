"""Puts a model's folder into S3, under a prefix that its content decides, so that nothing is sent twice."""

import hashlib
import tarfile
import tempfile
from pathlib import Path
from urllib.parse import urlencode

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from mainstay.engine.checkpoint.model_files import own_name
from mainstay.infra import console
from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.steps import Step, Upload, call

_ARCHIVE = "model.tar.gz"
_PART_BYTES = 64 << 20


def fingerprint(files: list[Path]) -> str:
    """Of the bytes, since times and sizes tell neither a fresh checkout nor a new fine-tune from the last one."""
    digest = hashlib.sha256()
    with console.progress("Reading the model", sum(path.stat().st_size for path in files)) as bar:
        for path in files:
            digest.update(f"{own_name(path)} {path.stat().st_size}\n".encode())
            with path.open("rb") as file:
                while chunk := file.read(8 << 20):
                    digest.update(chunk)
                    bar.update(len(chunk))
    return digest.hexdigest()[:16]


def _owner(place: EndpointId, bucket: str) -> dict[str, str]:
    """Anyone can guess the default bucket's name, and could have made it first."""
    return {"ExpectedBucketOwner": place.account} if bucket == place.bucket else {}


def stored(aws: Aws, place: EndpointId, bucket: str, prefix: str) -> dict[str, int] | None:
    """The size of each object; None if there is no such bucket."""
    try:
        listed = aws.every("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix, **_owner(place, bucket))
    except ClientError as error:
        if errors.is_missing(error):
            return None
        raise
    return {each["Key"]: each["Size"] for each in listed}


def plan(aws: Aws | None, place: EndpointId, bucket: str, files: list[Path], archive: bool) -> tuple[str, list[Step]]:
    """Where the model will be, and what is still to be done for that."""
    # Apart, or SageMaker would copy the archive along with the folder.
    prefix = f"{place.uploads}{fingerprint(files)}{'-archive' if archive else ''}/"
    there = stored(aws, place, bucket, prefix) if aws else {}
    steps: list[Step] = []
    if there is None:
        if bucket != place.bucket:
            raise CommandError(f"there is no bucket {bucket}: create it in {place.region}, or leave out --bucket")
        where = {"CreateBucketConfiguration": {"LocationConstraint": place.region}}
        steps.append(call("s3", "create_bucket", Bucket=bucket, **({} if place.region == "us-east-1" else where)))
    extra = {"Tagging": urlencode(names.marks(place.name)), **_owner(place, bucket)}
    if archive:
        uploads = [Upload(tuple(files), bucket, prefix + _ARCHIVE, extra, archive=True)]
    else:
        uploads = [Upload((path,), bucket, prefix + own_name(path), extra) for path in files]
    # An object appears only once it is whole.
    steps += [upload for upload in uploads if upload.key not in (there or {})]
    return f"s3://{bucket}/{prefix}{_ARCHIVE if archive else ''}", steps


def _readable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """A serverless container does not run as the files' owner."""
    entry.mode = 0o644
    return entry


def send(aws: Aws, upload: Upload) -> None:
    with tempfile.TemporaryDirectory(prefix="mainstay-") as scratch:
        path = upload.files[0]
        if upload.archive:
            path = Path(scratch, _ARCHIVE)
            console.say(f"Packing {_ARCHIVE}")
            # Weights hardly compress. A Hub cache holds links, which must not be packed as such.
            with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
                for file in upload.files:
                    archive.add(file, own_name(file), filter=_readable)
        with console.progress(f"Uploading {path.name}", path.stat().st_size) as bar:
            config = TransferConfig(multipart_threshold=_PART_BYTES, multipart_chunksize=_PART_BYTES)
            aws.client("s3").upload_file(str(path), upload.bucket, upload.key, dict(upload.extra), bar.update, config)


def ours(aws: Aws, place: EndpointId, bucket: str) -> list[str]:
    """The keys of this endpoint's uploads."""

    def tagged(key: str) -> bool:
        tags = aws.call("s3", "get_object_tagging", Bucket=bucket, Key=key)["TagSet"]
        return names.is_ours(names.mapped(tags), place.name)

    return [key for key in stored(aws, place, bucket, place.uploads) or {} if tagged(key)]
