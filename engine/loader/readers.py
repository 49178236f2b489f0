"""Checkpoint formats. Each is a `CheckpointReader`, and each quantized one gives its matrices as `Codes`."""

from msgspec import structs

from engine.checkpoint.identity import Originals
from engine.loader.gguf import GgufReader
from engine.loader.safetensors import CheckpointReader, SafetensorsReader
from engine.protocol.config import EngineConfig
from engine.protocol.model_config import ModelConfig, Quantization
from engine.quantization.online import QuantizingReader
from engine.quantization.reader import QuantizedReader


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
