"""The one reading of a model, which `serve` and `deploy` share. It needs no torch, and none of the weights' values."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from container import checkpoint, hub, quantization
from container.hub import Source
from container.settings import Settings
from engine import footprint
from engine.settings import Architecture, GgufLayout, Quantization, StartError
from handler.settings import ModelCard


class Model(NamedTuple):
    architecture: Architecture
    saved_dtype: str | None
    quantization: Quantization | None  # as it will be served
    tokenizer: Tokenizer
    card: ModelCard
    gguf: GgufLayout | None = None


def read(source: Source, settings: Settings) -> Model:
    """Describe the model, or refuse it. Only a GGUF model's weights are fetched for this."""
    if source.gguf:
        return _read_gguf(source, settings)
    config = checkpoint.read_config(source.folder)
    architecture = checkpoint.describe(config)
    form = quantization.choose(settings.quantize, quantization.read(source.folder))
    tokenizer, card = checkpoint.read_tokenizer(source, config)
    return Model(architecture, checkpoint.saved_dtype(config), form, tokenizer, card)


def whole_weights(source: Source, settings: Settings) -> list[str]:
    """Fetch the weight files, and refuse one that is cut or is no safetensors. `read` has done that for GGUF."""
    files = hub.weight_files(source, settings)
    if source.gguf:
        return files
    for file in files:
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            raise StartError(f"{Path(file).name} is not a whole safetensors file: {error}") from error
    return files


def _read_gguf(source: Source, settings: Settings) -> Model:
    from container.gguf import model  # its libraries would slow every other start

    found = model.read(source, hub.weight_files(source, settings))
    form = quantization.choose(settings.quantize, footprint.of_gguf(found.layout))
    return Model(found.architecture, found.saved_dtype, form, found.tokenizer, found.card, found.layout)
