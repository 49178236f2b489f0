"""The interface between a model and the rest of the engine."""

from typing import Protocol

from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.matmul import Matmul
from mainstay.engine.kv_cache.spec import CacheSpec
from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.protocol.model_config import ModelConfig


class Model(Protocol):
    """One rank's part of a model, with its weights on the device. It holds no KV cache and no state of any request."""

    config: ModelConfig  # with the sizes that this rank sees
    rank: TensorParallelRank
    hardware: Hardware

    def cache_specs(self, dtype: str) -> list[CacheSpec]:
        """Return what each layer keeps in the KV cache."""

    def named_tensors(self) -> dict[str, Tensor]:
        """Return the weights in the form that the kernels read."""

    def matmuls(self) -> list[Matmul]:
        """Return the matrix multiplications, so that the kernels of the quantized ones can be checked and chosen."""

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Write every token to the KV cache, and return the final hidden states at `batch.output_indices`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of this rank's part of the vocabulary."""
