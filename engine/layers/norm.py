"""RMSNorm, fused with the addition to the residual stream."""

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.matmul import Packer
from mainstay.engine.layers.base import ForwardBatch, Module
from mainstay.engine.loader.safetensors import CheckpointReader
from mainstay.engine.protocol.model_config import ModelConfig


def residual_dtype(config: ModelConfig, hardware: Hardware) -> torch.dtype:
    """Return the dtype of the residual stream, which the norms' weights have too."""
    return torch.float32 if config.float32_residual else hardware.activations


def read_norm(checkpoint: CheckpointReader, name: str, size: int, config: ModelConfig) -> Tensor:
    """Return a norm's weight in float32, since 16 bits would round the sum with its offset."""
    return checkpoint.take(f"{name}.weight", size).float() + config.norm_offset


class RMSNorm(Module):
    """Adds a sublayer's output to the residual in place, and returns the residual normed."""

    REPLAYABLE = True

    weight: Tensor

    def __init__(self, name: str, config: ModelConfig) -> None:
        self.eps = config.norm_eps
        self._name = name
        self._config = config

    def __call__(self, hidden: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        return batch.ops.add_norm(residual, hidden, self.weight, self.eps, None)

    def read(self, checkpoint: CheckpointReader) -> None:
        super().read(checkpoint)
        self.weight = read_norm(checkpoint, self._name, self._config.hidden_size, self._config)

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        super().to_device(hardware, pack)
        self.weight = self.weight.to(hardware.device, residual_dtype(self._config, hardware))

    def own_tensors(self) -> dict[str, Tensor]:
        return {"weight": self.weight}
