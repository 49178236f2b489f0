"""transformers' own image processor and vision tower, whichever code runs the text model."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.matmul import Packer
from mainstay.engine.loader.safetensors import CheckpointReader, SafetensorsReader
from mainstay.engine.models.transformers import skeleton
from mainstay.engine.models.transformers.checkpoint import ConvertedCheckpoint, Naming
from mainstay.engine.protocol.vision import VisionConfig
from mainstay.engine.vision.base import VisionTower

_BASE = "model"  # the base model's name in the whole
_NOTHING = "(?!)"


class TransformersTower(VisionTower):
    """Holds transformers' base model without its text model."""

    def __init__(self, config: VisionConfig) -> None:
        self._family = family = config.family
        whole = skeleton.build(config.config_json, attention="sdpa", experts="eager", with_towers=True)
        naming = Naming.of(whole, unused=())
        self._net = whole.get_submodule(_BASE)
        skeleton.remove(self._net, tuple(name for name, _ in self._net.named_children() if name not in family.TOWER))
        wanted = self._net.state_dict(prefix=f"{_BASE}.")
        self._naming: Naming | None = naming._replace(wanted=wanted, tied={}, ignored=_NOTHING)
        processor_class = getattr(transformers, family.PROCESSORS[whole.config.model_type])
        self._processor = processor_class.from_dict(config.processor_settings)

    def read(self, checkpoint: CheckpointReader) -> None:
        assert isinstance(checkpoint, SafetensorsReader)
        assert self._naming
        converted = ConvertedCheckpoint(checkpoint, self._naming)
        self._naming = None  # or it would be kept, and unpickled in each heal
        for path, module in self._net.named_modules(prefix=_BASE):
            for name, unread in skeleton.saved_tensors(module).items():
                skeleton.set_tensor(module, name, converted.take(f"{path}.{name}", *unread.shape))

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        """Put the matrices in the weights' dtype, and all else in the activations'. On a GPU the two are the same."""
        self._device = hardware.device
        for module in self._net.modules():
            for name, tensor in skeleton.saved_tensors(module).items():
                is_matrix = type(module) is nn.Linear and name == "weight"
                dtype = hardware.dtype if is_matrix else hardware.activations
                skeleton.set_tensor(module, name, tensor.to(hardware.device, dtype, copy=True))
            for name, buffer in list(skeleton.computed_buffers(module)):
                skeleton.set_tensor(module, name, buffer.to(hardware.device))
        self._activations = hardware.activations

    def own_tensors(self) -> dict[str, Tensor]:
        return {
            f"{path}.{name}": tensor
            for path, module in self._net.named_modules()
            for name, tensor in skeleton.saved_tensors(module).items()
        }

    def process(self, image: Image, is_resized: bool) -> dict[str, Any]:
        options = self._family.processor_options()
        return dict(self._processor([image], do_resize=not is_resized, return_tensors="np", **options))

    def encode(self, inputs: dict[str, Any]) -> Iterator[Tensor]:
        on_device = {name: torch.as_tensor(values, device=self._device) for name, values in inputs.items()}
        on_device["pixel_values"] = on_device["pixel_values"].to(self._activations)
        for layers in self._family.features(self._net, on_device):
            yield torch.cat(layers, 1).to(self._activations)
