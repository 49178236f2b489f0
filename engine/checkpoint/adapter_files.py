"""Fetches and reads an adapter that requests are to name. `serve` and `mainstay adapter add` share it."""

from pathlib import Path
from typing import NamedTuple

from mainstay.engine.checkpoint import lora, model_files, resolve, tensor_headers, weight_files
from mainstay.engine.checkpoint.lora import AdapterError, LoraConfig, SavedModule, Shapes
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.adapter import CONFIG_FILE


class SavedAdapter(NamedTuple):
    """An adapter's files, by peft's names, and what they say without their values being read."""

    files: dict[str, Path]
    config: LoraConfig
    shapes: Shapes
    modules: dict[str, SavedModule]


def fetch(source: ModelSource, max_rank: int | None) -> SavedAdapter:
    """Fetch the adapter from wherever a model can be, and refuse it if it is of a kind that is not served."""
    location = _locate(source)
    with weight_files.unreadable_explained():
        config_file = location.folder / CONFIG_FILE
        config = lora.read_config(config_file.read_bytes())
        weights = Path(weight_files.fetch_adapter(location))
        shapes = {name: tensor.shape for name, tensor in tensor_headers.read([str(weights)]).items()}
    files = {CONFIG_FILE: config_file, weights.name: weights}
    return SavedAdapter(files, config, shapes, lora.saved_modules(config, shapes, max_rank))


def _locate(source: ModelSource) -> ModelLocation:
    found = resolve.find(source)
    if not any(Path(path).name == CONFIG_FILE for path in found.paths):
        raise AdapterError(f"{source.model_id!r} has no {CONFIG_FILE}, which peft's save_pretrained writes")
    folders = model_files.find_layout(source.model_id, found.paths).adapters
    if len(folders) != 1:
        raise AdapterError(f"{source.model_id!r} holds a model, and adapters in its subfolders: name the folder of one")
    return found.subfolder(folders[0])
