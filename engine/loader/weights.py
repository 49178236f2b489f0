"""Builds a built-in model and fills it from a checkpoint, one part at a time, so that the host need not hold it all."""

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module

from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.matmul import Packer, packed
from mainstay.engine.layers.base import Module
from mainstay.engine.loader.safetensors import WHOLE, CheckpointReader
from mainstay.engine.models.decoder import Decoder
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.quantization.weight import Codes

# Beside a vision tower, the text model and its LM head have been saved under two pairs of names.
_NESTED_NAMES = [
    {"model": "language_model.model", "lm_head": "language_model.lm_head"},
    {"model": "model.language_model", "lm_head": "lm_head"},
]


def build(config: ModelConfig, rank: TensorParallelRank) -> Decoder:
    """Return the model that the config names, with no weights yet."""
    model: Decoder = import_module(f"mainstay.engine.models.{config.model}").build(config, rank)
    return model


def read(model: Decoder, checkpoint: CheckpointReader) -> Iterator[Module]:
    """Read each of the model's parts into host memory, and yield it. At the end, refuse an unexpected tensor."""
    checkpoint = text_model(checkpoint)
    for part in model.children().values():
        part.read(checkpoint)
        yield part
    checkpoint.check_all_taken()


def to_device(
    model: Decoder,
    parts: Iterable[Module],
    hardware: Hardware,
    on_part: Callable[[], None] = lambda: None,
    pack: Packer = packed,
) -> Decoder:
    """Put the weights of the model's `parts` on the device, in their final form, and return the model."""
    for part in parts:
        part.to_device(hardware, pack)
        on_part()
    model.hardware = hardware
    return model


def text_model(checkpoint: CheckpointReader) -> CheckpointReader:
    """Return the checkpoint, with its text model under the usual names even if that was saved beside a vision tower."""
    for names in _NESTED_NAMES:
        if f"{names['model']}.norm.weight" in checkpoint:
            return _Renamed(checkpoint, names)
    return checkpoint


class _Renamed:
    """A checkpoint, with the first component of each name replaced."""

    def __init__(self, checkpoint: CheckpointReader, names: dict[str, str]) -> None:
        self._checkpoint = checkpoint
        self._names = names

    def __contains__(self, name: str) -> bool:
        return self._saved_name(name) in self._checkpoint

    def take(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.take(self._saved_name(name), *shape)

    def matrix(
        self, module: str, outputs: int, inputs: int, rows: slice = WHOLE, columns: slice = WHOLE
    ) -> Tensor | Codes:
        return self._checkpoint.matrix(self._saved_name(module), outputs, inputs, rows, columns)

    def check_all_taken(self) -> None:
        self._checkpoint.check_all_taken()

    def _saved_name(self, name: str) -> str:
        first, dot, rest = name.partition(".")
        return self._names[first] + dot + rest
