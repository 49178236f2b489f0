"""Finds a model's files, in a folder, on S3 or on the Hugging Face Hub, and downloads only those that are needed."""

import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path

import structlog
from huggingface_hub import constants

from mainstay.engine.checkpoint import hub, model_files
from mainstay.engine.checkpoint.model_files import ANY_WEIGHTS, INDEX, SINGLE, SMALL
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.errors import StartError

log = structlog.get_logger(target="fetch")

_LFS_POINTER = b"version https://git-lfs"


def locate(source: ModelSource) -> ModelLocation:
    """Return the model's local folder, with everything in it but the weights."""
    name = source.model_id
    try:
        if name.lower().startswith("s3://"):
            return _from_s3(source)
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for a user who has no home)
        if path.is_dir():
            return _from_folder(path.resolve(), name, advice="name the file of one")
        if path.match(model_files.GGUF):
            if path.exists():
                return ModelLocation(path.absolute().parent, gguf=model_files.gguf_parts(path.name))
            may_be_hub_id = ":" in name or len(path.parts) == 2
            if not may_be_hub_id:
                raise StartError(f"there is no file {name!r}; one on the Hub is named as owner/name:FILE")
        if path.exists():
            raise StartError(f"the model {name!r} is a file, and no .gguf; name the folder that holds its config.json")
    except OSError as error:
        raise _unreadable(error) from error
    return hub.locate_repository(source)


def _from_folder(folder: Path, model_id: str, advice: str) -> ModelLocation:
    """Find the model in a folder or below it. `advice` is for a user whose folder holds several GGUF models."""
    has_config = any((folder / name).exists() for name in model_files.CONFIGS)
    safetensors = [path.name for path in folder.glob(ANY_WEIGHTS)]
    paths = safetensors if has_config and safetensors else model_files.paths_below(folder)
    if gguf := model_files.find_gguf(model_id, paths, advice):
        return ModelLocation(folder, gguf=gguf)
    if has_config:
        return ModelLocation(folder)
    subfolder = folder / model_files.find_model(model_id, paths)
    log.info("Found the model in a subfolder", folder=str(subfolder))
    return ModelLocation(subfolder)


def _from_s3(source: ModelSource) -> ModelLocation:
    from mainstay.engine.checkpoint.s3 import LocalCopy  # boto3 would slow every other start

    copy = LocalCopy(source.model_id, Path(source.cache_dir or constants.HF_HUB_CACHE).expanduser())
    if copy.is_archive:
        copy.unpack()
        return _from_folder(copy.folder, source.model_id, advice="pack only one")
    copy.fetch(SMALL)
    return ModelLocation(copy.folder, fetch=copy.fetch, gguf=copy.gguf)


def fetch_weight_files(location: ModelLocation) -> list[str]:
    """Return the paths of the model's weight files, after fetching those that are not there yet."""
    try:
        if location.gguf:
            names = location.gguf
            _fetch(location, names)
        else:
            indexed = _indexed_shards(location.folder / INDEX)
            if location.weights_dir:
                location = ModelLocation(Path(location.weights_dir))
                model_files.refuse_adapter(location.folder)
            names = _fetch_safetensors(location, indexed)
        for name in names:
            _require_weights(location.folder, name)
    except OSError as error:
        raise _unreadable(error) from error
    return [str(location.folder / name) for name in names]


def _fetch_safetensors(location: ModelLocation, indexed: list[str]) -> list[str]:
    """Fetch the index's shards, or else the single file, or else whatever shards there are. Return their names."""
    if indexed and _fetch(location, indexed):
        return indexed
    if _fetch(location, [SINGLE]):  # an index may be left over from before its shards were merged
        return [SINGLE]
    if indexed:  # they are missing, which the caller reports
        return indexed
    location.fetch([ANY_WEIGHTS])
    if shards := model_files.loose_weights(path.name for path in location.folder.iterdir()):
        return shards
    raise StartError(
        f"{str(location.folder)!r} has no {SINGLE}; weights are read from safetensors or GGUF only, never from a pickle"
    )


def _indexed_shards(index: Path) -> list[str]:
    if not index.exists():
        return []
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartError(f"{INDEX} is not a list of shards: {error!r}") from error


def _fetch(location: ModelLocation, names: Sequence[str]) -> bool:
    """Fetch these files, unless all are there already. Return whether any of them is there afterwards."""
    paths = [location.folder / name for name in names]
    if not all(path.is_file() for path in paths):
        location.fetch([glob.escape(name) for name in names])
    return any(path.is_file() for path in paths)


def _require_weights(folder: Path, name: str) -> None:
    path = folder / name
    if not path.is_file():
        raise StartError(f"{str(folder)!r} has no {path.name}")
    with path.open("rb") as file:  # safetensors reports a file that it may not read as missing
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StartError(f"{path} is only a Git LFS pointer: run `git lfs pull` there")


def _unreadable(error: OSError) -> StartError:
    return StartError(f"the model cannot be read by user {os.getuid()}: {error}")
