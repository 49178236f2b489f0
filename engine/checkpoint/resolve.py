"""Finds a model's files: in a folder, in an archive, on S3 or on the Hugging Face Hub."""

import os
from pathlib import Path

from huggingface_hub import constants

from mainstay.engine.checkpoint import archives, fine_tune, hub, model_files, weight_files
from mainstay.engine.checkpoint.model_files import ANY_WEIGHTS, ARCHIVES, SMALL
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.errors import StartError


def locate(source: ModelSource) -> ModelLocation:
    """Return the model's local folder, with everything in it but the weights. For an adapter that is its base's."""
    return fine_tune.join(fine_tune.split(find(source), source, find), find)


def find(source: ModelSource) -> ModelLocation:
    """Return the folder that a model id stands for. It may hold a model, an adapter, or both."""
    name = source.model_id
    cache = Path(source.cache_dir or constants.HF_HUB_CACHE).expanduser()
    with weight_files.unreadable_explained():
        if name.lower().startswith("s3://"):
            return _from_s3(name, cache)
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for a user who has no home)
        if path.is_dir():
            return _from_folder(path.resolve(), name, cache, advice="name the file of one")
        if path.name.endswith(ARCHIVES):
            if not path.exists():
                raise StartError(f"there is no file {name!r}")
            return _from_folder(archives.unpack(path, cache), name, cache, advice="pack only one")
        if path.match(model_files.GGUF):
            if path.exists():
                return ModelLocation(path.absolute().parent, gguf=model_files.gguf_parts(path.name))
            may_be_hub_id = ":" in name or len(path.parts) == 2
            if not may_be_hub_id:
                raise StartError(f"there is no file {name!r}; one on the Hub is named as owner/name:FILE")
        if path.exists():
            raise StartError(
                f"the model {name!r} is a file, but no .gguf or tar archive; name the folder that holds its config.json"
            )
    return hub.locate_repository(source)


def _from_folder(folder: Path, model_id: str, cache: Path, advice: str) -> ModelLocation:
    """List a folder, or else the one archive in it. `advice` is for a user whose folder holds several GGUF models."""
    paths = model_files.paths_below(folder)
    has_config = any((folder / name).exists() for name in model_files.CONFIGS)
    safetensors = [path.name for path in folder.glob(ANY_WEIGHTS)]
    if gguf := model_files.find_gguf(model_id, safetensors if has_config and safetensors else paths, advice):
        return ModelLocation(folder, gguf=gguf)
    if archive := model_files.lone_archive(paths):
        return _from_folder(archives.unpack(folder / archive, cache), model_id, cache, advice="pack only one")
    return ModelLocation(folder, paths=paths)


def _from_s3(uri: str, cache: Path) -> ModelLocation:
    from mainstay.engine.checkpoint.s3 import LocalCopy  # boto3 would slow every other start

    copy = LocalCopy(uri, cache)
    if copy.is_archive:
        copy.unpack()
        return _from_folder(copy.folder, uri, cache, advice="pack only one")
    copy.fetch(SMALL)
    return ModelLocation(copy.folder, fetch=copy.fetch, gguf=copy.gguf, paths=copy.paths)
