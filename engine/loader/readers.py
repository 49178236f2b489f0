"""Chooses the `CheckpointReader` for a checkpoint's format. A quantized one gives its matrices as `Codes`."""

from msgspec import structs

from mainstay.engine.checkpoint.identity import Originals
from mainstay.engine.loader.gguf import GgufReader
from mainstay.engine.loader.safetensors import CheckpointReader, SafetensorsReader
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.model_config import ModelConfig, Quantization
from mainstay.engine.quantization.online import QuantizingReader
from mainstay.engine.quantization.reader import QuantizedReader


def open_reader(config: EngineConfig, originals: Originals) -> CheckpointReader:
    if config.gguf:
        return GgufReader(config.gguf, originals.path)
    return open_files([originals.path(file) for file in config.weight_files], config.quantization)


def open_files(files: list[str], quantization: Quantization | None) -> SafetensorsReader:
    if not quantization:
        return SafetensorsReader(files)
    if quantization.at_load:
        return QuantizingReader(files, quantization.method)
    return QuantizedReader(files, quantization)


def with_layer_share(
    files: list[str], quantization: Quantization | None, model_config: ModelConfig
) -> Quantization | None:
    """Return `quantization` with the share of the layers' weights that the files really have quantized."""
    if not quantization or quantization.at_load:
        return quantization
    plain_weights = QuantizedReader(files, quantization).plain_layer_weights()
    all_weights = model_config.layers * model_config.layer_weights
    return structs.replace(quantization, layer_share=max(1 - plain_weights / all_weights, 0))
