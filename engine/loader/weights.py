"""Builds a model and fills it from a checkpoint, one part at a time, so that the host need not hold it all."""

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from types import ModuleType

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.matmul import Packer, packed
from mainstay.engine.layers.base import Module
from mainstay.engine.loader.safetensors import CheckpointReader
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.model_config import ModelConfig

_TOWER_MODULE = "mainstay.engine.vision.tower"


def model_module(config: ModelConfig) -> ModuleType:
    """Import and return the module that builds the config's model."""
    return import_module(f"mainstay.engine.models.{config.model}")


def import_code(config: ModelConfig) -> None:
    """Import all that builds the model. transformers takes seconds, and a model that needs none of it is spared."""
    model_module(config)
    if config.vision:
        import_module(_TOWER_MODULE)


def build(config: ModelConfig, rank: TensorParallelRank) -> Model:
    """Return the model that the config names, with no weights yet."""
    model: Model = model_module(config).build(config, rank)
    if config.vision and rank.rank == 0:
        model.tower = import_module(_TOWER_MODULE).TransformersTower(config.vision)
    return model


def read(model: Model, checkpoint: CheckpointReader) -> Iterator[Module]:
    """Read each of the model's parts into host memory, and yield it. At the end, refuse an unexpected tensor."""
    renamed = model.named_as_expected(checkpoint)
    for part in model.children().values():
        part.read(checkpoint if part is model.tower else renamed)
        yield part
    renamed.check_all_taken()


def to_device(
    model: Model,
    parts: Iterable[Module],
    hardware: Hardware,
    on_part: Callable[[], None] = lambda: None,
    pack: Packer = packed,
) -> Model:
    """Put the weights of the model's `parts` on the device, in their final form, and return the model."""
    for part in parts:
        part.to_device(hardware, pack)
        on_part()
    model.hardware = hardware
    return model
