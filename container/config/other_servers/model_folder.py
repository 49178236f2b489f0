"""What LMI and vLLM's image read in a model's folder besides the model: serving.properties, code and adapters."""

import tarfile
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from mainstay.engine.protocol.adapter import CONFIG_FILE
from mainstay.engine.protocol.errors import StartError

PROPERTIES = "serving.properties"
CODE = "model.py"

_LISTED = ("*", "*/*", "adapters/*/*", "*/adapters/*/*")


class ModelFolder(NamedTuple):
    """A folder's listing, and its serving.properties."""

    path: str  # as the server sees it, or an s3:// address
    files: frozenset[str] = frozenset()  # relative to `path`
    properties_file: bytes | None = None

    @property
    def holds_model(self) -> bool:
        return any(name in ("config.json", CONFIG_FILE) or name.endswith(".gguf") for name in self.files)

    @property
    def adapters(self) -> dict[str, str]:
        """The folder of each adapter under `adapters/`, by its name."""
        split = (name.split("/") for name in sorted(self.files))
        names = [parts[1] for parts in split if parts[0] == "adapters" and parts[2:] == [CONFIG_FILE]]
        return {name: f"{self.path}/adapters/{name}" for name in names if not name.startswith(".")}

    @property
    def code_files(self) -> list[str]:
        """The model's and its adapters' handlers."""
        candidates = (CODE, *(f"adapters/{name}/{CODE}" for name in self.adapters))
        return [name for name in candidates if name in self.files]

    def properties(self) -> dict[str, str]:
        """Return the entries of serving.properties that have a value."""
        if self.properties_file is None:
            return {}
        import javaproperties

        try:
            entries = javaproperties.loads(self.properties_file.decode("utf-8-sig", errors="replace"))
        except ValueError as error:
            raise StartError(f"{self.path}/{PROPERTIES} cannot be read: {error}") from None
        if not all(key.isprintable() for key in entries):
            raise StartError(f"{self.path}/{PROPERTIES} cannot be read: it is not text in UTF-8")
        return {key: value.strip() for key, value in entries.items() if value.strip()}


# Gives the folder at a path or an s3:// address, or None if nothing is there.
FolderReader = Callable[[str], ModelFolder | None]


def listed(path: str, files: Collection[str], read_file: Callable[[str], bytes]) -> ModelFolder | None:
    """Return the folder that has these files. As on LMI, one that holds only a subfolder stands for that."""
    if not files:
        return None
    visible = [name for name in files if not name.startswith(".")]
    tops = {name.partition("/")[0] for name in visible}
    is_nested = len(tops) == 1 and tops.isdisjoint(visible)
    prefix = f"{tops.pop()}/" if is_nested else ""
    inner = frozenset(name.removeprefix(prefix) for name in visible)
    properties_file = read_file(prefix + PROPERTIES) if PROPERTIES in inner else None
    return ModelFolder(f"{path.rstrip('/')}/{prefix}".rstrip("/"), inner, properties_file)


def on_disk(path: str, folder: Path) -> ModelFolder | None:
    """Read a folder of this machine, which the server sees at `path`."""
    files = [file.relative_to(folder).as_posix() for each in _LISTED for file in folder.glob(each) if file.is_file()]
    return listed(path, files, lambda name: (folder / name).read_bytes())


def in_s3(path: str, uri: str, client: Any) -> ModelFolder | None:
    """Read an S3 prefix, which the server sees at `path`."""
    bucket, _, key = uri.partition("://")[2].partition("/")
    prefix = f"{key.rstrip('/')}/".lstrip("/")
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
    files = [key.removeprefix(prefix) for key in keys if not key.endswith("/")]
    return listed(path, files, lambda name: client.get_object(Bucket=bucket, Key=prefix + name)["Body"].read())


def in_archive(path: str, stream: Any, subfolder: str) -> ModelFolder | None:
    """Read a folder of a tar archive, which the server sees at `path`."""
    contents = {}
    with tarfile.open(fileobj=stream, mode="r|*") as members:
        for member in members:
            name = PurePosixPath(member.name.lstrip("/"))
            if member.isfile() and name.is_relative_to(subfolder):
                file = members.extractfile(member) if name.name == PROPERTIES else None
                contents[str(name.relative_to(subfolder))] = file.read() if file else b""
    return listed(path, contents, contents.__getitem__)


def read(path: str) -> ModelFolder | None:
    """The server's own `FolderReader`."""
    if not path.startswith("s3://"):
        try:
            return on_disk(path, Path(path).expanduser())
        except (OSError, RuntimeError) as error:
            raise StartError(f"the model's folder {path!r} cannot be read: {error}") from None
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return in_s3(path, path, boto3.client("s3", config=Config(connect_timeout=10)))
    except (BotoCoreError, ClientError) as error:
        raise StartError(f"{path} cannot be read: {' '.join(str(error).split())}") from None
