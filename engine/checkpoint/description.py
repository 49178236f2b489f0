"""Describes a model from its config, tokenizer and weight headers. `serve` and `deploy` share it."""

from pathlib import Path
from typing import NamedTuple

from msgspec import structs
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from mainstay.engine.checkpoint import footprint, hf_config, quantization_config, resolve
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.models import families
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import TRANSFORMERS, GgufLayout, ModelConfig, Quantization
from mainstay.engine.protocol.model_info import ModelInfo


class ModelDescription(NamedTuple):
    """All that is known of a model before its weights are loaded."""

    model_config: ModelConfig  # for the engine
    info: ModelInfo  # for the handler
    tokenizer: Tokenizer
    saved_dtype: str | None
    quantization: Quantization | None  # as it will be served
    gguf: GgufLayout | None = None


def read(location: ModelLocation, quantize: str | None, model_impl: str = "auto") -> ModelDescription:
    """Describe the model, or refuse it. Only a GGUF model's weights are fetched for this."""
    if location.gguf and model_impl == TRANSFORMERS:
        raise StartError("--model-impl is transformers, but a GGUF file is served only by native models")
    if location.gguf:
        return _read_gguf(location, quantize)
    config = hf_config.read_config(location.folder)
    model_config = families.describe(config, model_impl)
    quantization = quantization_config.choose(quantize, quantization_config.read(location.folder))
    tokenizer, info = hf_config.read_tokenizer(location, config)
    return ModelDescription(model_config, info, tokenizer, hf_config.saved_dtype(config), quantization)


def _read_gguf(location: ModelLocation, quantize: str | None) -> ModelDescription:
    # Their libraries would slow every other start.
    from mainstay.engine.checkpoint.gguf import config as gguf_config
    from mainstay.engine.checkpoint.gguf import header as gguf_header
    from mainstay.engine.checkpoint.gguf import tokenizer as gguf_tokenizer

    header = gguf_header.read(resolve.fetch_weight_files(location))
    model_config = gguf_config.describe(header)
    tokenizer, info = gguf_tokenizer.read(header.metadata, model_config.vocab_size)
    info = structs.replace(info, sha=location.sha, pipeline_tag=location.pipeline_tag)
    layout = gguf_config.layout(header, model_config)
    quantization = quantization_config.choose(quantize, footprint.of_gguf(layout))
    return ModelDescription(model_config, info, tokenizer, gguf_config.saved_dtype(header), quantization, layout)


def fetch_weights(location: ModelLocation) -> list[str]:
    """Fetch the weight files and return their paths. One that is truncated, or is no safetensors, is refused."""
    files = resolve.fetch_weight_files(location)
    if location.gguf:  # `read` has checked these
        return files
    for file in files:
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            raise StartError(f"{Path(file).name} is not a whole safetensors file: {error}") from error
    return files
