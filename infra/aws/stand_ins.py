"""Stands a temporary folder in for a model in S3 or on the Hub: with its small files, and sparse files for its weights.

The server's own code then reads the model, and its weights are not downloaded.
"""

import os
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub
from botocore.exceptions import ClientError
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mainstay.container.config import arguments
from mainstay.engine.checkpoint import archives, hub, model_files, resolve
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.errors import StartError
from mainstay.infra import console
from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.aws.uploads import split_uri
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import variables
from mainstay.infra.planning.instances import GIB, MIB
from mainstay.infra.planning.spec import Spec

_LFS_POINTER_BYTES = 128
# Twice what a GGUF header takes with the largest vocabulary that is served.
_HEAD_BYTES = 32 * MIB
_PICKLE_BYTES = 8 * MIB  # enough to list 50,000 tensors
# An archive has no index, so all of it must be downloaded to see any of it.
_LARGEST_ARCHIVE_BYTES = 2 * GIB
_UNCHECKED = "--skip-checks deploys it unchecked"

# Gives a file by its name: all of it, or only the bytes in a range.
Reader = Callable[[str, range | None], bytes]


class OutOfSight(Exception):
    """A model that only the container can read. The message says so."""

    def __init__(self, message: str, size_bytes: int | None = None) -> None:
        super().__init__(message)
        self.size_bytes = size_bytes


@contextmanager
def opened(aws: Aws | None, spec: Spec, named_files: Sequence[str]) -> Iterator["StandIns"]:
    """Yield the stand-ins of an endpoint's models. A refusal that names one of their folders is made to name its model.

    `named_files` are the paths in the container that settings name. Without `aws`, only the Hub can be asked.
    """
    with tempfile.TemporaryDirectory(prefix="mainstay-") as scratch:
        stand_ins = StandIns(aws, spec, named_files, Path(scratch).resolve())
        try:
            yield stand_ins
        except StartError as error:
            message = str(error)
            for folder, model in stand_ins.models.items():
                message = message.replace(str(folder), model.rstrip("/"))
            raise StartError(message) from error


class StandIns:
    """The models that an endpoint's container would fetch, or find in its model's folder."""

    def __init__(self, aws: Aws | None, spec: Spec, named_files: Sequence[str], scratch: Path) -> None:
        self.models: dict[Path, str] = {}  # by the folder that stands for each
        self.copied_bytes: dict[Path, int] = {}  # likewise, where all of an archive or a prefix is copied
        self._aws = aws
        self._spec = spec
        self._named_files = [name for name in map(variables.in_mount, named_files) if name]
        self._scratch = scratch
        self._unpacked_mount: Path | None = None

    def find(self, source: ModelSource) -> ModelLocation:
        """Do as `resolve.find` would in the container."""
        model = source.model_id
        subpath = variables.in_mount(model)
        uri = model
        if subpath is not None:
            if not (uri := self._spec.data_uri or ""):
                raise CommandError(f"the model is to be in {model}, but nothing is put there: pass --model")
            uri += subpath if uri.endswith("/") else ""
        elif not model.startswith(("s3://", "/")):
            return self._on_hub(source)
        if not (self._aws and uri.startswith("s3://")):
            raise OutOfSight(f"{uri} cannot be read from here, so whether the model fits is not checked.")
        with _s3_explained(uri):
            if uri.endswith(model_files.ARCHIVES):
                return self._in_archive(self._aws, uri, subpath)
            return self._in_s3(self._aws, uri, mounted=subpath is not None)

    def read_mounted(self, name: str) -> bytes:
        """Return a file that SageMaker puts into the model's folder. Call `find` first."""
        if self._unpacked_mount:
            return (self._unpacked_mount / name).read_bytes()
        if not self._spec.data_uri:
            raise FileNotFoundError(f"nothing is put into {variables.MOUNT}")
        if not (self._aws and self._spec.data_uri.endswith("/")):
            raise OutOfSight(f"{variables.MOUNT}/{name} cannot be read from here, so the model is not checked.")
        uri = self._spec.data_uri + name
        bucket, key = split_uri(uri)
        with _s3_explained(uri):
            return bytes(self._aws.call("s3", "get_object", Bucket=bucket, Key=key)["Body"].read())

    def _new_folder(self, model: str) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self.models[folder] = model
        return folder

    def _listed(self, model: str, sizes: Mapping[str, int], gguf: Sequence[str], read: Reader) -> ModelLocation:
        """Return the stand-in of a model whose files have these names and sizes."""
        folder = self._new_folder(model)

        def fetch(patterns: list[str]) -> None:
            for name, size in sizes.items():
                file = folder / name
                if not model_files.matches(name, patterns) or ".." in PurePosixPath(name).parts or file.exists():
                    continue
                file.parent.mkdir(parents=True, exist_ok=True)
                if model_files.matches(model_files.own_name(file), model_files.SMALL):
                    file.write_bytes(read(name, None))
                else:
                    file.write_bytes(_header(name, read) if size else b"")
                    os.truncate(file, size)

        def read_range(file: str, start: int, size: int) -> bytes:
            return read(Path(file).relative_to(folder).as_posix(), range(start, start + size))

        if not gguf:
            fetch(model_files.SMALL)
        return ModelLocation(folder, fetch=fetch, gguf=gguf, paths=list(sizes), read_range=read_range)

    def _in_archive(self, aws: Aws, uri: str, subpath: str | None) -> ModelLocation:
        """Unpack a tar archive in S3. If it is mounted, `subpath` is where in it the container is told to look."""
        bucket, key = split_uri(uri)
        size = aws.call("s3", "head_object", Bucket=bucket, Key=key)["ContentLength"]
        if size > _LARGEST_ARCHIVE_BYTES:
            raise OutOfSight(
                f"{uri} is an archive of more than {_LARGEST_ARCHIVE_BYTES // GIB} GiB, so its model is not checked"
                " before the container starts. A folder or an S3 prefix would be.",
                size,
            )
        console.say(f"{uri} is an archive, so all {size // MIB} MiB of it are read to check it.")
        folder = self._new_folder(uri)
        try:
            body = aws.call("s3", "get_object", Bucket=bucket, Key=key)["Body"]
            archives.extract(body, folder, also=self._named_files)
        except tarfile.TarError as error:
            raise CommandError(f"{uri} is not a whole tar archive: {error}") from error
        if subpath is not None:
            self._unpacked_mount = folder
        self.copied_bytes[folder] = size
        if not (folder / (subpath or "")).exists():
            raise CommandError(f"{uri} holds no model in {subpath}")
        return resolve.find(ModelSource(str(folder / (subpath or ""))))

    def _in_s3(self, aws: Aws, uri: str, mounted: bool) -> ModelLocation:
        bucket, key = split_uri(uri)
        prefix, named_gguf = model_files.split_key(key)
        entries = aws.paginate("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix)
        sizes: Mapping[str, int] = {entry["Key"].removeprefix(prefix): entry["Size"] for entry in entries}
        copies_all = mounted and not named_gguf
        if copies_all and (markers := [name for name in sizes if name.endswith("/") or not name]):
            raise CommandError(
                f"SageMaker fails on the empty folder object s3://{bucket}/{prefix}{markers[0]}: delete that one"
            )
        paths, gguf = model_files.select(uri, sizes, named_gguf)
        if mounted and named_gguf and len(gguf) > 1:
            raise CommandError(
                f"{uri} is one part of a model, and SageMaker would copy no other: name a prefix that has all"
            )

        def read(name: str, part: range | None) -> bytes:
            options = {} if part is None else _range_header(part)
            with _s3_explained(uri):
                reply = aws.call("s3", "get_object", Bucket=bucket, Key=prefix + paths[name], **options)
            return bytes(reply["Body"].read())

        location = self._listed(uri, {name: sizes[path] for name, path in paths.items()}, gguf, read)
        if copies_all:
            self.copied_bytes[location.folder] = sum(sizes.values())
        return location

    def _on_hub(self, source: ModelSource) -> ModelLocation:
        if self._spec.model.get("EnableNetworkIsolation"):
            raise CommandError(
                f"the container has no network, so it cannot fetch {source.model_id}: pass a folder or s3:// as --model"
            )
        model, _, gguf_choice = source.model_id.partition(":")
        # With the container's token and not the user's, so that what passes here will pass there.
        token = arguments.hub_token(self._spec.environment) or False

        def read(name: str, part: range | None) -> bytes:
            with _hub_explained(model, source.revision):
                if part is not None:
                    return _read_url(huggingface_hub.hf_hub_url(model, name, revision=info.sha), token, part)
                return Path(huggingface_hub.hf_hub_download(model, name, revision=info.sha, token=token)).read_bytes()

        def size_of(name: str) -> int:
            with _hub_explained(model, source.revision):
                url = huggingface_hub.hf_hub_url(model, name, revision=info.sha)
                return huggingface_hub.get_hf_file_metadata(url, token=token).size or 0

        with _hub_explained(model, source.revision):
            info = huggingface_hub.model_info(
                model, revision=source.revision, token=token, timeout=30, files_metadata=True
            )
            if info.gated:  # a copy in this machine's cache would hide a refusal
                huggingface_hub.auth_check(model, token=token)
        sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or []}
        gguf = hub.gguf_in_repository(model, sizes, gguf_choice)
        if any(sibling.size is None for sibling in info.siblings or []):  # as a mirror may do
            weights = [name for name in sizes if model_files.matches(PurePosixPath(name).name, model_files.WEIGHTS)]
            sizes |= {name: size_of(name) for name in sizes if name in gguf or name in weights}
        return self._listed(model, sizes, gguf, read)._replace(sha=info.sha)


def _header(name: str, read: Reader) -> bytes:
    """Return the start of a weight file, as far as it describes the tensors."""
    if model_files.matches(name, [model_files.GGUF]):
        return read(name, range(_HEAD_BYTES))
    if name.endswith(".bin"):
        return read(name, range(_PICKLE_BYTES))
    start = read(name, range(_LFS_POINTER_BYTES))
    end = 8 + int.from_bytes(start[:8], "little")  # of safetensors' header, which follows its length
    return read(name, range(end)) if len(start) < end <= _HEAD_BYTES else start


def _range_header(part: range) -> dict[str, str]:
    return {"Range": f"bytes={part.start}-{part.stop - 1}"}


def _read_url(url: str, token: str | bool, part: range) -> bytes:
    """Return part of a file, also from a server that sends it all."""
    headers = build_hf_headers(token=token) | _range_header(part)
    with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=30) as reply:
        huggingface_hub.hf_raise_for_status(reply)
        to_skip = 0 if reply.status_code == 206 else part.start
        content = bytearray()
        for chunk in reply.iter_bytes(MIB):
            content += chunk[to_skip:]
            to_skip = max(to_skip - len(chunk), 0)
            if len(content) >= len(part):
                break
        return bytes(content[: len(part)])


@contextmanager
def _s3_explained(uri: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        raise CommandError(f"{uri} cannot be read ({errors.message(error)}); {_UNCHECKED}") from error


@contextmanager
def _hub_explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.HFValidationError:
        raise CommandError(
            f"the model {model!r} is not a folder, an s3:// address or a Hub id such as owner/name"
        ) from None
    except hub_errors.GatedRepoError:
        raise CommandError(f"{model} is gated: accept its terms on the Hub, and pass --env HF_TOKEN") from None
    except hub_errors.RevisionNotFoundError:
        raise CommandError(f"{model} has no revision {revision!r}") from None
    except hub_errors.RepositoryNotFoundError:
        raise CommandError(
            f"{model} is not a folder and is not on the Hub; if it is private, pass --env HF_TOKEN"
        ) from None
    except Exception as error:  # the network, the disk, or the Hub itself
        cause = " ".join(str(error).split())
        raise CommandError(
            f"{model} is not a folder and could not be read on the Hub ({cause}); {_UNCHECKED}"
        ) from error
