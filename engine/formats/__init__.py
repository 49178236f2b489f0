"""Checkpoint formats. Each is a `Source`, and each quantized one gives its matrices as `Codes`."""

from msgspec import structs

from engine.formats.at_load import QuantizedAtLoad
from engine.formats.checkpoint import QuantizedWeights
from engine.formats.gguf import GgufWeights
from engine.identity import Originals
from engine.settings import Architecture, EngineSettings, Quantization
from engine.weights import Source, Weights


def open_source(settings: EngineSettings, originals: Originals) -> Source:
    if settings.gguf:
        return GgufWeights(settings.gguf, originals.path)
    return open_files([originals.path(file) for file in settings.weight_files], settings.quantization)


def open_files(files: list[str], quantization: Quantization | None) -> Weights:
    if not quantization:
        return Weights(files)
    return (
        QuantizedAtLoad(files, quantization.method) if quantization.at_load else QuantizedWeights(files, quantization)
    )


def measured(files: list[str], quantization: Quantization | None, shape: Architecture) -> Quantization | None:
    """With the share of the layers that the checkpoint really has quantized."""
    if not quantization or quantization.at_load:
        return quantization
    plain = QuantizedWeights(files, quantization).plain_layer_weights()
    return structs.replace(quantization, layer_share=max(1 - plain / (shape.layers * shape.layer_weights), 0))
