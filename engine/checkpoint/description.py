"""The one reading of a model, which `serve` and `deploy` share. It needs no torch, and none of the weights' values."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from mainstay.engine.checkpoint import footprint, hf_config, hub, quantization_config
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import GgufLayout, ModelConfig, Quantization
from mainstay.engine.protocol.model_info import ModelInfo


class ModelDescription(NamedTuple):
    model_config: ModelConfig
    saved_dtype: str | None
    quantization: Quantization | None  # as it will be served
    tokenizer: Tokenizer
    card: ModelInfo
    gguf: GgufLayout | None = None


def read(source: ModelLocation, quantize: str | None) -> ModelDescription:
    """Describe the model, or refuse it. Only a GGUF model's weights are fetched for this."""
    if source.gguf:
        return _read_gguf(source, quantize)
    config = hf_config.read_config(source.folder)
    model_config = hf_config.describe(config)
    form = quantization_config.choose(quantize, quantization_config.read(source.folder))
    tokenizer, card = hf_config.read_tokenizer(source, config)
    return ModelDescription(model_config, hf_config.saved_dtype(config), form, tokenizer, card)


def whole_weights(source: ModelLocation) -> list[str]:
    """Fetch the weight files, and refuse one that is cut or is no safetensors. `read` has done that for GGUF."""
    files = hub.weight_files(source)
    if source.gguf:
        return files
    for file in files:
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            raise StartError(f"{Path(file).name} is not a whole safetensors file: {error}") from error
    return files


def _read_gguf(source: ModelLocation, quantize: str | None) -> ModelDescription:
    from mainstay.engine.checkpoint.gguf import model  # its libraries would slow every other start

    found = model.read(source, hub.weight_files(source))
    form = quantization_config.choose(quantize, footprint.of_gguf(found.layout))
    return ModelDescription(found.model_config, found.saved_dtype, form, found.tokenizer, found.card, found.layout)
