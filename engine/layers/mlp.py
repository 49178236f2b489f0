"""The gated MLP (SwiGLU or GeGLU)."""

from torch import Tensor

from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.layers.base import ForwardBatch, Module
from mainstay.engine.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from mainstay.engine.loader.safetensors import CheckpointReader
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.quantization.weight import Codes


class GatedMLP(Module):
    """down(activation(gate(x)) * up(x)), split over the ranks by its width."""

    REPLAYABLE = True

    def __init__(self, prefix: str, config: ModelConfig, rank: TensorParallelRank) -> None:
        self.gelu = config.gelu
        self._hidden_size = config.hidden_size
        shard = rank.shard(config.mlp_size)
        self.gate_up_proj = ColumnParallelLinear(
            [Projection(f"{prefix}.{name}", config.mlp_size, shard) for name in ("gate_proj", "up_proj")],
            inputs=config.hidden_size,
            has_bias=config.mlp_bias,
            fused_name=f"{prefix}.gate_up_proj" if config.fused_projections else None,
        )
        self.down_proj = RowParallelLinear(
            Projection(f"{prefix}.down_proj", config.mlp_size, shard),
            outputs=config.hidden_size,
            has_bias=config.mlp_bias,
            rank=rank,
        )

    def __call__(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        gate_up = self.gate_up_proj(hidden, batch)
        activated = batch.ops.gated(gate_up, self.gelu)
        return self.down_proj(activated, batch)

    def read(self, checkpoint: CheckpointReader) -> None:
        name, size, shard, _ = self.down_proj.projection
        order = order_by_group(checkpoint, name, self._hidden_size, size)
        if order is not None:

            def reordered(projection: Projection) -> Projection:
                return projection._replace(shard=slice(0, size), picked=order[shard])

            self.gate_up_proj.projections = list(map(reordered, self.gate_up_proj.projections))
            self.down_proj.projection = reordered(self.down_proj.projection)
        super().read(checkpoint)


def order_by_group(checkpoint: CheckpointReader, down_proj: str, outputs: int, inputs: int) -> Tensor | None:
    """Return the order of the MLP's width that gathers the down projection's quantization groups, if scattered.

    GPTQ's act-order scatters them. Any order gives the same result, but in the saved one each rank would hold a few
    inputs of every group.
    """
    first_row = checkpoint.matrix(down_proj, outputs, inputs, rows=slice(0, 1))
    if isinstance(first_row, Codes) and (first_row.groups.diff() < 0).any():
        return first_row.groups.argsort(stable=True)
    return None
