"""The interface between a model and the rest of the engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.matmul import Matmul
from mainstay.engine.kv_cache.spec import CacheSpec, spec_of
from mainstay.engine.layers.base import BatchAdapters, ForwardBatch, Module
from mainstay.engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from mainstay.engine.layers.linear import Linear
from mainstay.engine.loader.safetensors import CheckpointReader
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.vision.base import VisionTower


class Model(Module, ABC):
    """One rank's part of a model. It holds no KV cache and no state of any request.

    It is built without weights, and `engine.loader` fills its children one after another.
    """

    config: ModelConfig  # with the sizes that this rank sees
    rank: TensorParallelRank
    hardware: Hardware  # set once the weights are on the device
    layers: Sequence[Module]  # those of its children that a load's progress counts
    embedding: VocabParallelEmbedding  # only adapters need these two
    lm_head: ParallelLMHead
    tower: VisionTower | None = None  # on rank 0, if images are served; the loader adds it

    @abstractmethod
    def forward(self, batch: ForwardBatch) -> Tensor:
        """Write every token to the KV cache, and return the final hidden states at `batch.output_indices`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of this rank's part of the vocabulary."""

    def adapted_logits(self, hidden: Tensor, adapters: BatchAdapters) -> Tensor:
        """Return `logits` for rows of which some have an adapter."""
        return self.lm_head(hidden, adapters)

    def cache_specs(self, dtype: str) -> list[CacheSpec]:
        """Return what each layer keeps in the KV cache."""
        return [spec_of(shape, dtype) for shape in self.config.cache_shapes]

    def matmuls(self) -> list[Matmul]:
        """Return the matrix multiplications, so that the kernels of the quantized ones can be checked and chosen."""
        return [module.matmul for module in self.modules() if isinstance(module, Linear)]

    def can_capture(self, fused_kernels: tuple[str, ...]) -> bool:
        """Return whether, with these Triton kernels, a decode never waits for the device, as a CUDA graph requires."""
        return True

    def named_as_expected(self, checkpoint: CheckpointReader) -> CheckpointReader:
        """Return the checkpoint under the names that the model's children ask for."""
        return checkpoint
