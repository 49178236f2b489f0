"""Checkpoint formats. Each is a `Source`, and each quantized one gives its matrices as `Codes`."""

from engine.settings import EngineSettings
from engine.weights import Source, Weights


def open_source(settings: EngineSettings) -> Source:
    return Weights(settings.weight_files)
