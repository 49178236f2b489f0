"""Reads a model with the server's own code, from a folder, S3 or the Hub, without downloading its weights.

A remote model is read from a stand-in: a temporary folder with its small files, and sparse files for its weights.
"""

import os
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

import huggingface_hub
from botocore.exceptions import ClientError
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mainstay.container.config import arguments
from mainstay.container.config.arguments import model_source
from mainstay.container.config.settings import Settings
from mainstay.engine.checkpoint import hub, model_files, resolve, s3, weight_blocks
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.errors import StartError
from mainstay.infra import console
from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import variables
from mainstay.infra.planning.instances import GIB, MIB
from mainstay.infra.planning.sizing import ModelSize
from mainstay.infra.planning.spec import Spec

_LFS_POINTER_BYTES = 128
# Twice what a GGUF header takes with the largest vocabulary that is served.
_HEAD_BYTES = 32 * MIB
# An archive has no index, so all of it must be downloaded to see any of it.
_LARGEST_ARCHIVE_BYTES = 2 * GIB
_UNCHECKED = "--skip-checks deploys it unchecked"

# Gives a file by its name: all of it, or with a number only that many of its first bytes.
Reader = Callable[[str, int | None], bytes]


def _read(source: ModelLocation, settings: Settings) -> ModelSize:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it would warn that there is no torch
    from mainstay.engine.checkpoint import description  # transformers takes seconds to import

    model = description.read(source, settings.quantize, settings.model_impl)
    files = description.fetch_weights(source)
    config = weight_blocks.with_block_bytes(model.model_config, files, model.quantization)
    return ModelSize(sum(Path(file).stat().st_size for file in files), config, model.quantization)


def local_path(model: str | None) -> Path | None:
    """Return the folder or GGUF file that `--model` names, unless it is on the Hub or in S3."""
    if not model or model.startswith("s3://"):
        return None
    path = Path(model).expanduser()
    if path.is_dir() or (path.is_file() and path.match(model_files.GGUF)):
        return path
    if path.exists():
        raise CommandError(f"--model {model} is a file, and no .gguf; name the folder that holds its config.json")
    if re.match(r"[./~]", model):
        raise CommandError(f"--model {model}: there is no such folder")
    return None


def in_folder(path: Path, settings: Settings, checked: bool) -> tuple[dict[str, Path], ModelSize]:
    """Return the files that the server needs of a folder or a GGUF file, by name, and what is known of the weights.

    Folders often hold the weights twice, and a trainer's state besides.
    """
    settings = replace(settings, model_id=str(path))
    source = resolve.locate(model_source(settings))
    if not source.gguf:  # even unchecked, since the upload would leave an adapter's weights behind
        model_files.require_config(source.folder)
    weights = _read(source, settings) if checked else ModelSize()
    files = [Path(file) for file in resolve.fetch_weight_files(source)]
    if not source.gguf:
        if strays := [file for file in files if file.parent != source.folder]:
            raise CommandError(f"the shard {strays[0]} is not beside its {model_files.INDEX}: move it there")
        files = model_files.small_files(source.folder) + files
    by_name = {model_files.own_name(file): file for file in files}
    return by_name, weights._replace(size_bytes=sum(file.stat().st_size for file in files))


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def remote(aws: Aws | None, spec: Spec, settings: Settings) -> ModelSize:
    """Read the model that the container would load. Without `aws`, only the Hub can be asked."""
    model = settings.model_id
    uri = model
    subpath = ""
    mounted = (model + "/").startswith(variables.MOUNT + "/")
    if mounted:
        if not spec.data_uri:
            raise CommandError(f"the model is to be in {model}, but nothing is put there: pass --model")
        subpath = model.removeprefix(variables.MOUNT).strip("/")
        uri = spec.data_uri + subpath if spec.data_uri.endswith("/") else spec.data_uri
    elif not model.startswith(("s3://", "/")):
        return _on_hub(spec, settings)._replace(container_fetches=True)
    if not (aws and uri.startswith("s3://")):
        console.say(f"{uri} cannot be read from here, so whether the model fits is not checked.")
        return ModelSize()
    try:
        is_archive = uri.endswith(model_files.ARCHIVES)
        weights = _in_archive(aws, uri, subpath, settings) if is_archive else _in_s3(aws, uri, mounted, settings)
    except ClientError as error:
        raise CommandError(f"{uri} cannot be read ({errors.message(error)}); {_UNCHECKED}") from error
    return weights._replace(container_fetches=not mounted)


@contextmanager
def _stand_in(model: str) -> Iterator[Path]:
    """Yield an empty folder. A refusal that names it is made to name the model."""
    with tempfile.TemporaryDirectory(prefix="mainstay-") as scratch:
        folder = Path(scratch).resolve()
        try:
            yield folder
        except StartError as error:
            raise StartError(str(error).replace(str(folder), model.rstrip("/"))) from error


def _read_listed(
    model: str, sizes: Mapping[str, int], gguf: Sequence[str], read: Reader, settings: Settings
) -> ModelSize:
    """Read a model whose files have these names and sizes."""

    def fetch(patterns: list[str]) -> None:
        for name, size in sizes.items():
            file = folder / name
            if not model_files.matches(name, patterns) or ".." in PurePosixPath(name).parts or file.exists():
                continue
            file.parent.mkdir(parents=True, exist_ok=True)
            if model_files.matches(name, model_files.SMALL):
                file.write_bytes(read(name, None))
            else:
                file.write_bytes(_header(name, read) if size else b"")
                os.truncate(file, size)

    with _stand_in(model) as folder:
        if not gguf:
            fetch(model_files.SMALL)
        return _read(ModelLocation(folder, fetch=fetch, gguf=gguf), settings)


def _header(name: str, read: Reader) -> bytes:
    """Return the start of a weight file, as far as it describes the tensors."""
    if model_files.matches(name, [model_files.GGUF]):
        return read(name, _HEAD_BYTES)
    start = read(name, _LFS_POINTER_BYTES)
    end = 8 + int.from_bytes(start[:8], "little")  # of safetensors' header, which follows its length
    return read(name, end) if len(start) < end <= _HEAD_BYTES else start


def _in_archive(aws: Aws, uri: str, subpath: str, settings: Settings) -> ModelSize:
    """Read a model from a tar archive in S3. `subpath` is the path in it that the container is told to load."""
    bucket, key = split_uri(uri)
    size = aws.call("s3", "head_object", Bucket=bucket, Key=key)["ContentLength"]
    if size > _LARGEST_ARCHIVE_BYTES:
        console.say(
            f"{uri} is an archive of more than {_LARGEST_ARCHIVE_BYTES // GIB} GiB, so its model is not checked before"
            " the container starts. A folder or an S3 prefix would be."
        )
        return ModelSize(size)
    console.say(f"{uri} is an archive, so all {size // MIB} MiB of it are read to check it.")
    with _stand_in(uri) as folder:
        try:
            s3.extract(aws.call("s3", "get_object", Bucket=bucket, Key=key)["Body"], folder)
        except tarfile.TarError as error:
            raise CommandError(f"{uri} is not a whole tar archive: {error}") from error
        if not (folder / subpath).exists():
            raise CommandError(f"{uri} holds no model in {subpath}")
        weights = _read(resolve.locate(ModelSource(str(folder / subpath))), settings)
    return weights._replace(size_bytes=size)


def _in_s3(aws: Aws, uri: str, mounted: bool, settings: Settings) -> ModelSize:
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

    def read(name: str, max_bytes: int | None) -> bytes:
        part = {"Range": f"bytes=0-{max_bytes - 1}"} if max_bytes else {}
        return bytes(aws.call("s3", "get_object", Bucket=bucket, Key=prefix + paths[name], **part)["Body"].read())

    weights = _read_listed(uri, {name: sizes[path] for name, path in paths.items()}, gguf, read, settings)
    return weights._replace(size_bytes=sum(sizes.values())) if copies_all else weights


def _on_hub(spec: Spec, settings: Settings) -> ModelSize:
    if spec.model.get("EnableNetworkIsolation"):
        raise CommandError(
            f"the container has no network, so it cannot fetch {settings.model_id}: pass a folder or s3:// as --model"
        )
    model, _, gguf_choice = settings.model_id.partition(":")
    # With the container's token and not the user's, so that what passes here will pass there.
    token = arguments.hub_token(spec.environment) or False

    def read(name: str, max_bytes: int | None) -> bytes:
        with _hub_explained(model, settings.revision):
            if not max_bytes:
                return Path(huggingface_hub.hf_hub_download(model, name, revision=info.sha, token=token)).read_bytes()
            return _head(huggingface_hub.hf_hub_url(model, name, revision=info.sha), token, max_bytes)

    def size_of(name: str) -> int:
        with _hub_explained(model, settings.revision):
            url = huggingface_hub.hf_hub_url(model, name, revision=info.sha)
            return huggingface_hub.get_hf_file_metadata(url, token=token).size or 0

    with _hub_explained(model, settings.revision):
        info = huggingface_hub.model_info(
            model, revision=settings.revision, token=token, timeout=30, files_metadata=True
        )
        if info.gated:  # a copy in this machine's cache would hide a refusal
            huggingface_hub.auth_check(model, token=token)
    sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or []}
    gguf = hub.gguf_in_repository(model, sizes, gguf_choice)
    if any(sibling.size is None for sibling in info.siblings or []):  # as a mirror may do
        sizes |= {name: size_of(name) for name in sizes if name in gguf or name.endswith(".safetensors")}
    return _read_listed(model, sizes, gguf, read, settings)._replace(commit=info.sha)


def _head(url: str, token: str | bool, max_bytes: int) -> bytes:
    """Return a file's first bytes, also from a server that sends it all."""
    headers = build_hf_headers(token=token) | {"Range": f"bytes=0-{max_bytes - 1}"}
    with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=30) as reply:
        huggingface_hub.hf_raise_for_status(reply)
        return next(reply.iter_bytes(max_bytes), b"")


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
