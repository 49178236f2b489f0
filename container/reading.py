"""The one reading of a model, which `serve` and `deploy` share. It needs no torch, and none of the weights' values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenizers import Tokenizer

from container import checkpoint, hub, model_files, quantization
from container.hub import Source
from container.settings import Settings
from engine import footprint
from engine.settings import Architecture, GgufLayout, Quantization
from handler.settings import ModelCard


class Model(NamedTuple):
    architecture: Architecture
    saved_dtype: str | None
    quantization: Quantization | None  # as it will be served
    read_tokenizer: Callable[[], tuple[Tokenizer, ModelCard]]
    gguf: GgufLayout | None = None


def read(source: Source, settings: Settings) -> Model:
    """Describe the model, or refuse it. Only a GGUF model's weights are fetched for this."""
    if source.gguf:
        return _read_gguf(source, settings)
    config = checkpoint.read_config(source.folder)
    architecture = checkpoint.describe(config)
    form = quantization.choose(settings.quantize, quantization.read(source.folder))
    model_files.require_tokenizer(source.folder)
    return Model(architecture, checkpoint.saved_dtype(config), form, partial(checkpoint.read_tokenizer, source, config))


def _read_gguf(source: Source, settings: Settings) -> Model:
    from container.gguf import model  # its libraries would slow every other start

    found = model.read(source, hub.weight_files(source, settings))
    form = quantization.choose(settings.quantize, footprint.of_gguf(found.layout))
    return Model(found.architecture, found.saved_dtype, form, lambda: (found.tokenizer, found.card), found.layout)
