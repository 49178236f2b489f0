"""Shows `deploy` what LMI keeps in a model's folder, such as serving.properties, as the server would see it."""

import tarfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from botocore.exceptions import ClientError

from mainstay.container.config.other_servers import model_folder
from mainstay.container.config.other_servers.model_folder import ModelFolder
from mainstay.engine.checkpoint import model_files
from mainstay.infra.aws import errors
from mainstay.infra.aws.session import Aws
from mainstay.infra.aws.stand_ins import OutOfSight
from mainstay.infra.aws.uploads import split_uri
from mainstay.infra.planning import variables
from mainstay.infra.planning.instances import GIB, MIB
from mainstay.infra.planning.spec import Spec

# All of an archive must be downloaded to list it. Where no variable is LMI's or vLLM's, that is worth it only for one
# that is too small to hold weights.
_LARGEST_ARCHIVE_BYTES = 2 * GIB
_ARCHIVE_WITHOUT_WEIGHTS_BYTES = 16 * MIB


class ModelFolders:
    """A `FolderReader` for an endpoint. `upload` is a model of this machine that will take the place of its data."""

    def __init__(self, aws: Aws | None, spec: Spec, upload: Path | None = None) -> None:
        self.unread: list[str] = []  # why, for each folder that only the container can see
        self._aws = aws
        self._spec = spec
        self._upload = upload

    def __call__(self, path: str) -> ModelFolder | None:
        subpath = variables.in_mount(path)
        if subpath is not None and self._upload:
            return _as_uploaded(self._upload, path, subpath)
        uri = path if subpath is None else self._spec.data_uri
        if not (uri and uri.startswith("s3://")):
            return None
        is_expected = any(map(variables.is_of_other_server, self._spec.environment))
        limit = _LARGEST_ARCHIVE_BYTES if is_expected else _ARCHIVE_WITHOUT_WEIGHTS_BYTES
        found = _in_s3(self._aws, path, uri, subpath or "", limit)
        if isinstance(found, str):
            self.unread.append(found)
            return ModelFolder(path)
        return found


def _as_uploaded(upload: Path, path: str, subpath: str) -> ModelFolder:
    """Return a folder or an archive of this machine. An upload leaves out any folder around the model's own."""
    found = model_folder.on_disk(path, upload / subpath)
    if upload.is_file() and upload.name.endswith(model_files.ARCHIVES):
        with upload.open("rb") as file, suppress(tarfile.TarError):  # the model's check will explain that
            found = model_folder.in_archive(path, file, subpath)
    return found._replace(path=path) if found else ModelFolder(path)


@cache
def _in_s3(aws: Aws | None, path: str, uri: str, subpath: str, archive_limit: int) -> ModelFolder | str | None:
    """Return the folder that the server sees at `path`, or why it cannot be read from here."""
    if not aws:
        return f"{uri} was not read"
    if uri.endswith(".gguf"):
        return ModelFolder(path, frozenset({uri.rpartition("/")[2]}))
    try:
        if uri.endswith(model_files.ARCHIVES):
            return _in_archive(aws, path, uri, subpath, archive_limit)
        return model_folder.in_s3(path, f"{uri.rstrip('/')}/{subpath}", aws.client("s3"))
    except ClientError as error:
        return f"{uri} cannot be read ({errors.message(error)})"
    except (OutOfSight, tarfile.TarError) as error:
        return f"{uri} cannot be read ({error})"


def _in_archive(aws: Aws, path: str, uri: str, subpath: str, limit_bytes: int) -> ModelFolder | None:
    bucket, key = split_uri(uri)
    if aws.call("s3", "head_object", Bucket=bucket, Key=key)["ContentLength"] > limit_bytes:
        raise OutOfSight(f"it is an archive of more than {limit_bytes // MIB} MiB")
    return model_folder.in_archive(path, aws.call("s3", "get_object", Bucket=bucket, Key=key)["Body"], subpath)
