"""Reads a model with the server's own code, from this machine, S3 or the Hub, and lists the files to upload of it."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mainstay.container.config.arguments import config_overrides, model_source
from mainstay.container.config.settings import Settings
from mainstay.engine.checkpoint import adapter_files, fine_tune, model_files, resolve, weight_files
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.adapter import CONFIG_FILE
from mainstay.engine.protocol.errors import StartError
from mainstay.infra import console
from mainstay.infra.aws import stand_ins
from mainstay.infra.aws.session import Aws
from mainstay.infra.aws.stand_ins import OutOfSight, StandIns
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import variables
from mainstay.infra.planning.sizing import ModelSize
from mainstay.infra.planning.spec import Spec


class LocalModel(NamedTuple):
    """A model on this machine."""

    files: dict[str, Path]  # those that the server needs, by their paths in the upload
    weights: ModelSize
    has_base: bool = False  # it is an adapter, and its base is among the files


def local_path(model: str | None) -> Path | None:
    """Return the folder, archive or GGUF file that `--model` names, unless it is on the Hub or in S3."""
    if not model or model.startswith("s3://"):
        return None
    path = Path(model).expanduser()
    if path.is_dir() or (path.is_file() and (path.match(model_files.GGUF) or path.name.endswith(model_files.ARCHIVES))):
        return path
    if path.exists():
        raise CommandError(
            f"--model {model} is a file, but no .gguf or tar archive; name the folder that holds its config.json"
        )
    if re.match(r"[./~]", model):
        raise CommandError(f"--model {model}: there is no such folder")
    return None


def in_folder(
    path: Path, settings: Settings, checked: bool, aws: Aws | None = None, spec: Spec | None = None
) -> LocalModel:
    """Read a model of this machine. `aws` and `spec` serve to read the base of an adapter, where that is elsewhere.

    Only what the server needs is uploaded: folders often hold the weights twice, and a trainer's state besides.
    """
    source = model_source(settings)._replace(model_id=str(path), cache_dir=_unpacking_folder())
    found = resolve.find(source)
    named_paths = config_overrides(settings).paths
    named_files = {name: found.folder / name for name in map(variables.in_mount, named_paths) if name}
    weights = ModelSize()
    with stand_ins.opened(aws, spec or Spec(), named_paths) as remote_models:

        def find_base(base: ModelSource) -> ModelLocation:
            if base_path := _base_on_this_machine(base.model_id, found.folder):
                return resolve.find(base._replace(model_id=str(base_path)))
            return _find_remote_base(remote_models, base)

        parts = fine_tune.split(found, source, find_base)
        if parts.base and _base_on_this_machine(parts.base.model_id, found.folder):
            parts = fine_tune.Parts(fine_tune.join(parts, find_base), parts.adapter)
        if checked:
            try:
                location = fine_tune.join(parts, find_base)
                weights = _read(location, settings, lambda name: named_files[name].read_bytes())
                weights = _with_base_pin(weights, parts, location)
            except OutOfSight as reason:
                console.say(str(reason))
    files = _files_to_upload(parts) | {name: file for name, file in named_files.items() if file.is_file()}
    files |= _files_of_adapters(found.folder, source, settings)
    if parts.base:  # the container fetches that, so the upload's size would say too little
        return LocalModel(files, weights._replace(container_fetches=True))
    size_bytes = sum(file.stat().st_size for file in files.values())
    return LocalModel(files, weights._replace(size_bytes=size_bytes), has_base=parts.adapter is not None)


def remote(aws: Aws | None, spec: Spec, settings: Settings) -> ModelSize:
    """Read the model that the container would load. Without `aws`, only the Hub can be asked."""
    source = model_source(settings)._replace(sees_server_paths=False)
    with stand_ins.opened(aws, spec, config_overrides(settings).paths) as models:
        try:
            return _read_remote(models, source, settings)
        except OutOfSight as reason:
            console.say(str(reason))
            return ModelSize(reason.size_bytes, container_fetches=variables.in_mount(source.model_id) is None)


def _read_remote(models: StandIns, source: ModelSource, settings: Settings) -> ModelSize:
    found = models.find(source)
    find_base = partial(_find_remote_base, models)
    parts = fine_tune.split(found, source, find_base)
    location = fine_tune.join(parts, find_base)
    weights = _with_base_pin(_read(location, settings, models.read_mounted), parts, location)
    is_all_copied = any(location.folder.is_relative_to(folder) for folder in models.copied_bytes)
    size_bytes = sum(models.copied_bytes.values()) + (0 if is_all_copied else weights.size_bytes or 0)
    sources = [source, parts.base] if parts.base else [source]
    fetches = any(variables.in_mount(each.model_id) is None for each in sources)
    return weights._replace(size_bytes=size_bytes, container_fetches=fetches, commit=found.sha)


def _find_remote_base(models: StandIns, base: ModelSource) -> ModelLocation:
    """Return the stand-in of an adapter's base that the container would fetch."""
    if variables.in_mount(base.model_id) is None and Path(base.model_id).expanduser().exists():
        raise StartError(f"{base.model_id} is on this machine, and is uploaded only with an adapter that is too")
    try:
        return models.find(base)
    except CommandError as error:  # so that it is told as a fault of the base
        raise StartError(str(error)) from error


def _read(location: ModelLocation, settings: Settings, read_mounted: Callable[[str], bytes]) -> ModelSize:
    """Describe a model as the server would. `read_mounted` gives a file by its path in SageMaker's model folder."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it would warn that there is no torch
    from mainstay.engine.checkpoint import description  # transformers takes seconds to import

    def read_file(path: str) -> bytes | None:
        if name := variables.in_mount(path):
            return read_mounted(name)
        if Path(path).expanduser().exists():
            raise CommandError(
                f"{path} is a file of this machine, which the container will not have: put it into the model's folder,"
                f" and name it as {variables.MOUNT}/{Path(path).name}"
            )
        console.say(f"{path} cannot be read from here, so it is not checked. It must be in the image.")
        return None

    overrides = config_overrides(settings)._replace(read_file=read_file)
    model = description.fetch_weights(
        location, description.read(location, settings.quantize, settings.model_impl, overrides)
    )
    return ModelSize(sum(Path(file).stat().st_size for file in model.files), model.model_config, model.quantization)


def _with_base_pin(weights: ModelSize, parts: fine_tune.Parts, location: ModelLocation) -> ModelSize:
    """Note the commit of an adapter's base, if that is on the Hub."""
    return (
        weights._replace(base_pin=f"{parts.base.model_id}@{location.sha}") if parts.base and location.sha else weights
    )


def _unpacking_folder() -> str:
    """Return a folder for archives that lasts until the upload has ended."""
    folder = tempfile.mkdtemp(prefix="mainstay-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _base_on_this_machine(name: str, model_folder: Path) -> Path | None:
    if (subpath := variables.in_mount(name)) is not None:
        return model_folder / subpath
    path = Path(name).expanduser()
    return path if path.exists() else None


def _files_to_upload(parts: fine_tune.Parts) -> dict[str, Path]:
    """Return the files by their paths in the upload. A base goes into the subfolder that declares it to be one."""
    model_own = _files_of_model(parts.model) if parts.model else {}
    if not (adapter := parts.adapter):
        return model_own
    of_the_base = ("config.json", *model_files.INDEXES)
    adapter_own = [file for file in model_files.small_files(adapter.folder) if file.name not in of_the_base]
    adapter_own.append(Path(weight_files.fetch_adapter(adapter)))
    in_subfolder = {f"{model_files.BASE_FOLDERS[0]}/{name}": file for name, file in model_own.items()}
    return {model_files.own_name(file): file for file in adapter_own} | in_subfolder


def _files_of_adapters(folder: Path, source: ModelSource, settings: Settings) -> dict[str, Path]:
    """Return the files of the adapters that LORA_ADAPTERS names in the model's folder, by their paths in the upload."""
    files: dict[str, Path] = {}
    for subpath in filter(None, (variables.in_mount(entry.source) for entry in settings.lora_adapters)):
        path = folder / subpath
        if not path.exists():
            raise CommandError(f"LORA_ADAPTERS names {variables.MOUNT}/{subpath}, but there is no {path}")
        saved = adapter_files.fetch(source._replace(model_id=str(path)), settings.max_lora_rank)
        files |= (
            {subpath: path} if path.is_file() else {f"{subpath}/{name}": file for name, file in saved.files.items()}
        )
    return files


def _files_of_model(model: ModelLocation) -> dict[str, Path]:
    files = [Path(file) for file in weight_files.fetch(model)]
    if not model.gguf:
        if strays := [file for file in files if file.parent != model.folder]:
            raise CommandError(f"the shard {strays[0]} is not beside its {model_files.INDEX}: move it there")
        files = [file for file in model_files.small_files(model.folder) if file.name != CONFIG_FILE] + files
    return {model_files.own_name(file): file for file in files}
