"""Copies a model from an S3 prefix or archive into the cache, where a later start finds it unless it has changed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import boto3
import urllib3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from s3transfer.exceptions import S3DownloadFailedError
from s3transfer.utils import S3_RETRYABLE_DOWNLOAD_ERRORS

from mainstay.engine.checkpoint import archives, model_files
from mainstay.engine.checkpoint.progress import Meter
from mainstay.engine.protocol.errors import StartError

_CONNECTIONS = 32
_ATTEMPTS = 5  # in a row that bring nothing


class _S3Object(NamedTuple):
    key: str
    etag: str
    size_bytes: int


class _ResumingStream:
    """Reads an object, and after a broken connection asks for it again from the same byte.

    boto3's transfer manager would need a pipe and a thread, and writes a small object into a pipe twice if it retries.
    """

    def __init__(self, get_object: Callable[..., Any]) -> None:
        self._get_object = get_object
        self._body = get_object()["Body"]
        self._offset = 0

    def read(self, size: int | None = None) -> bytes:
        for attempt in range(_ATTEMPTS):
            if attempt > 0:
                self._body.close()
                self._body = self._get_object(Range=f"bytes={self._offset}-")["Body"]
            try:
                chunk: bytes = self._body.read(size)
            except (*S3_RETRYABLE_DOWNLOAD_ERRORS, urllib3.exceptions.SSLError) as error:
                cause = error
            else:
                self._offset += len(chunk)
                return chunk
        raise Boto3Error(f"it broke off {_ATTEMPTS} times at byte {self._offset}: {cause}") from cause


class LocalCopy:
    """The cache's copy of a model on S3, which `fetch` fills from a prefix, or `unpack` from an archive.

    Its `folder` is named after the objects' ETags, so that the files of two uploads are never mixed in it.
    """

    def __init__(self, uri: str, cache: Path) -> None:
        self._uri = uri
        self._bucket, _, key = uri[len("s3://") :].partition("/")
        self.gguf: list[str] = []  # the names of a GGUF model's parts
        self.is_archive = key.endswith(model_files.ARCHIVES)
        with self._as_start_errors():
            self._client = boto3.client("s3", config=Config(max_pool_connections=_CONNECTIONS, connect_timeout=10))
            if self.is_archive:
                head = self._client.head_object(Bucket=self._bucket, Key=key)
                self._objects = {key: _S3Object(key, head["ETag"], head["ContentLength"])}
            else:
                prefix, named_gguf = model_files.split_key(key)
                listing = self._list(prefix)
                paths, self.gguf = model_files.select(uri, listing, named_gguf)
                self._objects = {name: listing[path] for name, path in paths.items()}
        self.folder = cache / f"s3--{self._version_hash()}" / "files"
        self.paths = list(self._objects)  # in the folder, once they are fetched

    def fetch(self, patterns: list[str]) -> None:
        """Download the objects that match and are not in the folder yet."""
        with self._as_start_errors():
            wanted = [name for name in self._objects if model_files.matches(name, patterns)]
            missing = [name for name in wanted if not (self.folder / name).is_file()]
            if not missing:
                return
            size_bytes = sum(self._objects[name].size_bytes for name in missing)
            with archives.scratch_beside(self.folder) as scratch, Meter(total=size_bytes, unit="B") as progress:
                for name in missing:
                    key, etag, _ = self._objects[name]
                    self._client.download_file(
                        self._bucket,
                        key,
                        str(scratch / "object"),
                        Callback=progress.update,
                        Config=TransferConfig(max_concurrency=_CONNECTIONS),
                    )
                    # download_file takes no IfMatch, and fetches whatever is there by now.
                    self._client.head_object(Bucket=self._bucket, Key=key, IfMatch=etag)
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / "object").replace(self.folder / name)

    def unpack(self) -> None:
        """Unpack the archive while it arrives, so that the disk need not hold it twice."""
        [archive] = self._objects.values()
        with self._as_start_errors():
            if self.folder.is_dir():
                return
            with archives.scratch_beside(self.folder) as scratch:
                get = partial(self._client.get_object, Bucket=self._bucket, Key=archive.key, IfMatch=archive.etag)
                with Meter.wrapattr(_ResumingStream(get), "read", total=archive.size_bytes, unit="B") as stream:
                    archives.extract(stream, scratch)
                if not self.folder.is_dir():  # another server may have held the lock
                    scratch.rename(self.folder)

    def _list(self, prefix: str) -> dict[str, _S3Object]:
        """Return the objects under a prefix, by their paths below it."""
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
        return {
            entry["Key"].removeprefix(prefix): _S3Object(entry["Key"], entry["ETag"], entry["Size"])
            for page in pages
            for entry in page.get("Contents", [])
        }

    def _version_hash(self) -> str:
        versions = [self._bucket, *sorted((key, etag) for key, etag, _ in self._objects.values())]
        if self.is_archive:  # it is unpacked only once, so a copy that kept fewer files will not do
            versions += archives.UNPACKED
        return archives.version_hash(versions)

    @contextmanager
    def _as_start_errors(self) -> Iterator[None]:
        """Turn a failure of S3, the archive or the disk into one line that names its remedy."""
        model = f"the model {self._uri!r}"
        with archives.as_start_errors(model), self._as_s3_errors(model):
            yield

    @staticmethod
    @contextmanager
    def _as_s3_errors(model: str) -> Iterator[None]:
        changed = f"{model} changed while it was being fetched: start again once its upload has ended"
        try:
            yield
        except NoCredentialsError as error:
            raise StartError(f"{model} needs AWS credentials: give the container a role or the AWS_ keys") from error
        except S3DownloadFailedError as error:  # between two parts of one file; it is no Boto3Error
            raise StartError(changed) from error
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 412:
                raise StartError(changed) from error
            message = f"{model} could not be read: {_one_line(error)}"
            if status == 403:
                message += "; the role needs s3:ListBucket and s3:GetObject, and kms:Decrypt under a KMS key"
            raise StartError(message) from error
        except (BotoCoreError, Boto3Error, ValueError, urllib3.exceptions.SSLError) as error:
            # botocore lets a TLS failure in the middle of a body through as it is.
            raise StartError(f"{model} could not be fetched from S3: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
