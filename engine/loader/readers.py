"""Chooses the `CheckpointReader` for a checkpoint's format. A quantized one gives its matrices as `Codes`."""

from msgspec import structs

from mainstay.engine.checkpoint.identity import Originals
from mainstay.engine.loader.gguf import GgufReader
from mainstay.engine.loader.merging import MergingReader
from mainstay.engine.loader.safetensors import CheckpointReader, SafetensorsReader
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.online import QuantizingReader
from mainstay.engine.quantization.reader import QuantizedReader


def open_reader(config: EngineConfig, originals: Originals) -> CheckpointReader:
    if config.gguf:
        return GgufReader(config.gguf, originals.path)
    reader = open_files([originals.path(file) for file in config.weight_files], config.quantization)
    if not (adapter := config.merged_adapter):
        return reader
    return MergingReader(reader, structs.replace(adapter, file=originals.path(adapter.file)), config.quantization)


def open_files(files: list[str], quantization: Quantization | None) -> SafetensorsReader:
    if not quantization:
        return SafetensorsReader(files)
    if quantization.at_load:
        return QuantizingReader(files, quantization.method)
    return QuantizedReader(files, quantization)
