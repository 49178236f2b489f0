"""Checkpoint formats. Each is a `CheckpointReader`, and each quantized one gives its matrices as `Codes`."""

from msgspec import structs

from mainstay.engine.checkpoint.identity import Originals
from mainstay.engine.loader.gguf import GgufReader
from mainstay.engine.loader.safetensors import CheckpointReader, SafetensorsReader
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.model_config import ModelConfig, Quantization
from mainstay.engine.quantization.online import QuantizingReader
from mainstay.engine.quantization.reader import QuantizedReader


def open_reader(settings: EngineConfig, originals: Originals) -> CheckpointReader:
    if settings.gguf:
        return GgufReader(settings.gguf, originals.path)
    return open_files([originals.path(file) for file in settings.weight_files], settings.quantization)


def open_files(files: list[str], quantization: Quantization | None) -> SafetensorsReader:
    if not quantization:
        return SafetensorsReader(files)
    return (
        QuantizingReader(files, quantization.method) if quantization.at_load else QuantizedReader(files, quantization)
    )


def measured(files: list[str], quantization: Quantization | None, shape: ModelConfig) -> Quantization | None:
    """With the share of the layers that the checkpoint really has quantized."""
    if not quantization or quantization.at_load:
        return quantization
    plain = QuantizedReader(files, quantization).plain_layer_weights()
    return structs.replace(quantization, layer_share=max(1 - plain / (shape.layers * shape.layer_weights), 0))
