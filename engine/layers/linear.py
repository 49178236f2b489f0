"""Linear layers under tensor parallelism. Each knows which slice of the checkpoint's matrix is its own."""

from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.matmul import Matmul, Packer
from mainstay.engine.layers.base import BatchAdapters, ForwardBatch, Module
from mainstay.engine.loader.safetensors import WHOLE, CheckpointReader
from mainstay.engine.quantization.weight import Weight, fuse


class Projection(NamedTuple):
    """A matrix of the checkpoint, and the part of its split dimension that this rank takes."""

    name: str
    size: int
    shard: slice
    picked: Tensor | slice = WHOLE  # the units of that part that it keeps, in their order

    def units(self) -> Tensor:
        return torch.arange(self.size)[self.shard][self.picked]


class SavedPart(NamedTuple):
    """Which rows and columns of one of the checkpoint's matrices a layer holds. An adapter is cut alike."""

    path: str
    outputs: int
    inputs: int
    rows: Tensor
    columns: Tensor


class Linear(Module):
    """A matrix multiplication, with an optional bias."""

    matmul: Matmul  # set by `to_device`
    has_row_for_each_token = True  # if not, nobody knows whose adapter a row needs

    def __init__(self) -> None:
        # These two are in host memory between `read` and `to_device`.
        self.weights: list[Weight] = []  # several where their formats differ; their outputs lie side by side
        self.bias: Tensor | None = None

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        self.matmul = pack(self.weights, self.bias, hardware)
        self.weights = []
        self.bias = None

    def own_tensors(self) -> dict[str, Tensor]:
        return self.matmul.tensors()

    def saved_parts(self) -> list[SavedPart]:
        """Return the matrices whose outputs lie side by side in this layer, if adapters may change them."""
        return []

    def product(self, x: Tensor, adapters: BatchAdapters | None) -> Tensor:
        """Return the matmul's result, with each row's adapter applied."""
        out = self.matmul(x)
        if adapters:
            adapters.adapt_product(self, x, out)
        return out


class ColumnParallelLinear(Linear):
    """Projections that share an input, merged into one product and split over the ranks by their outputs."""

    REPLAYABLE = True

    def __init__(self, projections: list[Projection], inputs: int, has_bias: bool, fused_name: str | None) -> None:
        """Declare the layer. With a `fused_name`, the checkpoint holds all the projections in that one matrix."""
        super().__init__()
        self.projections = projections
        self._inputs = inputs
        self._has_bias = has_bias
        self._fused_name = fused_name

    def read(self, checkpoint: CheckpointReader) -> None:
        saved = _within_fused(self._fused_name, self.projections) if self._fused_name else self.projections
        matrices = []
        biases = []
        for name, size, shard, picked in saved:
            matrices.append(checkpoint.matrix(name, size, self._inputs, rows=shard)[picked, WHOLE])
            if self._has_bias:
                biases.append(checkpoint.take(f"{name}.bias", size)[shard][picked])
        self.weights = fuse(matrices)
        self.bias = torch.cat(biases) if biases else None

    def saved_parts(self) -> list[SavedPart]:
        columns = torch.arange(self._inputs)
        if not self._fused_name:
            return [SavedPart(each.name, each.size, self._inputs, each.units(), columns) for each in self.projections]
        saved = _within_fused(self._fused_name, self.projections)
        rows = torch.cat([projection.units() for projection in saved])
        return [SavedPart(self._fused_name, saved[0].size, self._inputs, rows, columns)]

    def __call__(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.product(hidden, batch.adapters)


class RowParallelLinear(Linear):
    """A projection that is split over the ranks by its inputs. The ranks' results are summed."""

    REPLAYABLE = True

    def __init__(self, projection: Projection, outputs: int, has_bias: bool, rank: TensorParallelRank) -> None:
        super().__init__()
        self.projection = projection
        self._outputs = outputs
        self._has_bias = has_bias
        self._adds_bias = rank.rank == 0  # or the sum would hold it several times

    def read(self, checkpoint: CheckpointReader) -> None:
        name, size, shard, picked = self.projection
        bias = checkpoint.take(f"{name}.bias", self._outputs) if self._has_bias else None
        matrix = checkpoint.matrix(name, self._outputs, size, columns=shard)
        self.weights = fuse([matrix[WHOLE, picked]])
        self.bias = bias if self._adds_bias else None

    def saved_parts(self) -> list[SavedPart]:
        saved = self.projection
        return [SavedPart(saved.name, self._outputs, saved.size, torch.arange(self._outputs), saved.units())]

    def __call__(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return batch.group.all_reduce(self.product(hidden, batch.adapters))


def _within_fused(fused_name: str, projections: list[Projection]) -> list[Projection]:
    """Return the same shards, as slices of the one matrix that holds all the projections."""
    total = sum(projection.size for projection in projections)
    moved = []
    offset = 0
    for _, size, shard, picked in projections:
        moved.append(Projection(fused_name, total, slice(offset + shard.start, offset + shard.stop), picked))
        offset += size
    return moved
