"""Copies a model from an S3 prefix or archive into the cache, where a later start finds it unless it has changed."""

import fcntl
import shutil
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from pathlib import Path, PurePosixPath
from typing import Any

import boto3
import urllib3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from s3transfer.exceptions import S3DownloadFailedError
from s3transfer.utils import S3_RETRYABLE_DOWNLOAD_ERRORS

from mainstay.engine.checkpoint import model_files
from mainstay.engine.checkpoint.progress import Meter
from mainstay.engine.protocol.errors import StartError

CONNECTIONS = 32
ATTEMPTS = 5  # in a row that bring nothing
_UNPACKED = [*model_files.SMALL, model_files.ANY_WEIGHTS, model_files.GGUF]


class _Resumed:
    """An object's bytes, asked for again from where they broke off.

    boto3's transfer manager would need a pipe and a thread, and writes a small object into a pipe twice if it retries.
    """

    def __init__(self, get: Callable[..., Any]) -> None:
        self._get, self._body, self._done = get, get()["Body"], 0

    def read(self, size: int | None = None) -> bytes:
        for attempt in range(ATTEMPTS):
            if attempt:
                self._body.close()
                self._body = self._get(Range=f"bytes={self._done}-")["Body"]
            try:
                chunk: bytes = self._body.read(size)
            except (*S3_RETRYABLE_DOWNLOAD_ERRORS, urllib3.exceptions.SSLError) as error:
                cause = error
            else:
                self._done += len(chunk)
                return chunk
        raise Boto3Error(f"it broke off {ATTEMPTS} times at byte {self._done}: {cause}") from cause


class Copy:
    """`folder` is named after the objects' versions, so that the files of two uploads are never mixed in it."""

    def __init__(self, uri: str, cache: Path) -> None:
        self._uri = uri
        self._bucket, _, key = uri[len("s3://") :].partition("/")
        self.gguf: list[str] = []
        self.packed = key.endswith(model_files.ARCHIVES)
        with self._explained():
            self._client = boto3.client("s3", config=Config(max_pool_connections=CONNECTIONS, connect_timeout=10))
            self._objects = self._archive(key) if self.packed else self._model(key)
        versions = [self._bucket, *sorted((each["Key"], each["ETag"]) for each in self._objects.values())]
        if self.packed:  # it is unpacked only once, so a copy that kept fewer files will not do
            versions += _UNPACKED
        self.folder = cache / f"s3--{blake2b(repr(versions).encode(), digest_size=12).hexdigest()}" / "files"

    def fetch(self, patterns: list[str]) -> None:
        with self._explained():
            wanted = [name for name in self._objects if model_files.matches(name, patterns)]
            if not (missing := [name for name in wanted if not (self.folder / name).is_file()]):
                return
            size = sum(self._objects[name]["Size"] for name in missing)
            with self._scratch() as scratch, Meter(total=size, unit="B") as progress:
                for name in missing:
                    key, version = self._objects[name]["Key"], self._objects[name]["ETag"]
                    self._client.download_file(
                        self._bucket,
                        key,
                        str(scratch / "object"),
                        Callback=progress.update,
                        Config=TransferConfig(max_concurrency=CONNECTIONS),
                    )
                    # download_file takes no IfMatch, and fetches whatever is there by now.
                    self._client.head_object(Bucket=self._bucket, Key=key, IfMatch=version)
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / "object").replace(self.folder / name)

    def unpack(self) -> None:
        """While it arrives, so that the disk need not hold it twice."""
        [archive] = self._objects.values()
        with self._explained():
            if self.folder.is_dir():
                return
            with self._scratch() as scratch:
                get = partial(self._client.get_object, Bucket=self._bucket, Key=archive["Key"], IfMatch=archive["ETag"])
                with Meter.wrapattr(_Resumed(get), "read", total=archive["Size"], unit="B") as counted:
                    extract(counted, scratch)
                if not self.folder.is_dir():  # another server may have held the lock
                    scratch.rename(self.folder)

    def _archive(self, key: str) -> dict[str, Any]:
        head = self._client.head_object(Bucket=self._bucket, Key=key)
        return {key: {"Key": key, "ETag": head["ETag"], "Size": head["ContentLength"]}}

    def _model(self, key: str) -> dict[str, Any]:
        prefix, named_gguf = model_files.split_key(key)
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
        found = {each["Key"].removeprefix(prefix): each for page in pages for each in page.get("Contents", [])}
        paths, self.gguf = model_files.select(self._uri, found, named_gguf)
        return {name: found[path] for name, path in paths.items()}

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """An empty folder, held against other servers on this cache. What a killed download left there goes first."""
        scratch = self.folder.with_name("partial")
        scratch.parent.mkdir(parents=True, exist_ok=True)
        with scratch.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        model = f"the model {self._uri!r}"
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
            advice = "; the role needs s3:ListBucket and s3:GetObject, and kms:Decrypt under a KMS key" * (
                status == 403
            )
            raise StartError(f"{model} could not be read: {_one_line(error)}{advice}") from error
        except (BotoCoreError, Boto3Error, ValueError, urllib3.exceptions.SSLError) as error:
            # botocore lets a TLS failure in the middle of a body through as it is.
            raise StartError(f"{model} could not be fetched from S3: {_one_line(error)}") from error
        except tarfile.TarError as error:
            raise StartError(f"{model} is not a whole tar archive: {error}") from error
        except OSError as error:
            advice = "set HUGGINGFACE_HUB_CACHE to a folder that is writable and has room"
            raise StartError(f"{model} could not be saved: {error}; {advice}") from error


def extract(stream: Any, folder: Path) -> None:
    """Unpack a tar archive as it is read: only plain files that serving needs, and only inside `folder`."""
    with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 16) as members:
        for member in members:
            path = PurePosixPath(member.name.lstrip("/"))
            needed = model_files.matches(model_files.own_name(path), _UNPACKED)
            if needed and member.isfile() and ".." not in path.parts and (content := members.extractfile(member)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / path).open("wb") as file:
                    shutil.copyfileobj(content, file)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
