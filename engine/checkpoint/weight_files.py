"""Chooses a model's weight files among those that lie in its folder, and fetches only them."""

import glob
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mainstay.engine.checkpoint import model_files
from mainstay.engine.checkpoint.model_files import ANY_WEIGHTS, INDEX, PICKLE_INDEX, PICKLE_SINGLE, SINGLE
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.protocol.adapter import CONFIG_FILE, WEIGHT_FILES
from mainstay.engine.protocol.errors import StartError

_LFS_POINTER = b"version https://git-lfs"


def fetch(location: ModelLocation) -> list[str]:
    """Return the paths of the model's weight files, after fetching those that are not there yet."""
    with unreadable_explained():
        if location.gguf:
            names = location.gguf
            _fetch(location, names)
        else:
            folder_with_indexes = location.folder
            if location.weights_dir:
                location = ModelLocation(Path(location.weights_dir))
                model_files.refuse_adapter(location.folder, "--weights-cache-override")
            names = _fetch_weights(location, folder_with_indexes)
        return [_require_weights(location.folder, name) for name in names]


def fetch_adapter(location: ModelLocation) -> str:
    """Return the path of an adapter's weight file, after fetching it."""
    with unreadable_explained():
        for name in WEIGHT_FILES:
            if _fetch(location, [name]):
                return _require_weights(location.folder, name)
    raise StartError(f"{str(location.folder)!r} has {CONFIG_FILE}, but no {WEIGHT_FILES[0]}")


def _fetch_weights(location: ModelLocation, folder_with_indexes: Path) -> list[str]:
    """Fetch the safetensors, or else the pickles. Return their names."""
    if names := _fetch_indexed_or_single(location, folder_with_indexes / INDEX, SINGLE):
        return names
    location.fetch([ANY_WEIGHTS])
    if shards := model_files.loose_weights(path.name for path in location.folder.iterdir()):
        return shards
    if names := _fetch_indexed_or_single(location, folder_with_indexes / PICKLE_INDEX, PICKLE_SINGLE):
        return names
    raise StartError(f"{str(location.folder)!r} has no {SINGLE} and no {PICKLE_SINGLE}, nor an index of their shards")


def _fetch_indexed_or_single(location: ModelLocation, index: Path, single: str) -> list[str]:
    indexed = _indexed_shards(index)
    if indexed and _fetch(location, indexed):
        return indexed
    if _fetch(location, [single]):  # an index may be left over from before its shards were merged
        return [single]
    return indexed  # they are missing, which the caller reports


def _indexed_shards(index: Path) -> list[str]:
    if not index.exists():
        return []
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartError(f"{index.name} is not a list of shards: {error!r}") from error


def _fetch(location: ModelLocation, names: Sequence[str]) -> bool:
    """Fetch these files, unless all are there already. Return whether any of them is there afterwards."""
    paths = [location.folder / name for name in names]
    if not all(path.is_file() for path in paths):
        location.fetch([glob.escape(name) for name in names])
    return any(path.is_file() for path in paths)


def _require_weights(folder: Path, name: str) -> str:
    path = folder / name
    if not path.is_file():
        raise StartError(f"{str(folder)!r} has no {path.name}")
    with path.open("rb") as file:  # safetensors reports a file that it may not read as missing
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StartError(f"{path} is only a Git LFS pointer: run `git lfs pull` there")
    return str(path)


@contextmanager
def unreadable_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"the model cannot be read by user {os.getuid()}: {error}") from error
