"""Self-attention as a model has it: the projections, QK-norm and RoPE. An attention back end does the rest."""

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.matmul import Packer
from mainstay.engine.layers.base import ForwardBatch, Module
from mainstay.engine.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from mainstay.engine.layers.norm import read_norm
from mainstay.engine.layers.ops import HeadNorms
from mainstay.engine.layers.rotary import Angles, RotaryEmbedding
from mainstay.engine.loader.safetensors import CheckpointReader
from mainstay.engine.protocol.model_config import ModelConfig


class Attention(Module):
    """Grouped-query attention, split over the ranks by whole heads."""

    REPLAYABLE = True

    def __init__(
        self, prefix: str, config: ModelConfig, rank: TensorParallelRank, index: int, rotary: RotaryEmbedding
    ) -> None:
        self.layer = AttentionLayer.of(tensor_parallel.local(config, rank.world_size), index)
        self.rotary = rotary
        self.qk_norm: HeadNorms | None = None
        self._prefix = prefix
        self._config = config

        def by_heads(name: str, heads: int) -> Projection:
            return Projection(f"{prefix}.{name}", heads * config.head_size, rank.shard(heads, config.head_size))

        self.qkv_proj = ColumnParallelLinear(
            [
                by_heads("q_proj", config.heads),
                by_heads("k_proj", config.kv_heads),
                by_heads("v_proj", config.kv_heads),
            ],
            inputs=config.hidden_size,
            has_bias=config.qkv_bias,
            fused_name=f"{prefix}.qkv_proj" if config.fused_projections else None,
        )
        self.o_proj = RowParallelLinear(
            by_heads("o_proj", config.heads), outputs=config.hidden_size, has_bias=config.out_bias, rank=rank
        )

    def __call__(self, hidden: Tensor, angles: Angles, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch).view(len(hidden), -1, self.layer.head_size)
        back_end, metadata = batch.attention_of(self.layer)
        attended = back_end.forward_fused(qkv, angles, self.qk_norm, self.layer, metadata)
        return self.o_proj(attended, batch)

    def read(self, checkpoint: CheckpointReader) -> None:
        super().read(checkpoint)
        config = self._config
        if config.qk_norm:
            q_norm = read_norm(checkpoint, f"{self._prefix}.q_norm", config.head_size, config)
            k_norm = read_norm(checkpoint, f"{self._prefix}.k_norm", config.head_size, config)
            self.qk_norm = HeadNorms(torch.stack([q_norm, k_norm]), config.norm_eps)

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        super().to_device(hardware, pack)
        self.rotary.move_to(hardware.device)
        if self.qk_norm:
            self.qk_norm = self.qk_norm._replace(weights=self.qk_norm.weights.to(hardware.device))

    def own_tensors(self) -> dict[str, Tensor]:
        return {"qk_norm": self.qk_norm.weights} if self.qk_norm else {}
