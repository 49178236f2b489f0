"""The decoder-only transformer that the built-in models are built on: embedding, layers, final norm and LM head."""

from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.cpu.matmul import CpuMatmul
from mainstay.engine.layers.attention import Attention
from mainstay.engine.layers.base import ForwardBatch, Module
from mainstay.engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from mainstay.engine.layers.mlp import GatedMLP
from mainstay.engine.layers.norm import RMSNorm, residual_dtype
from mainstay.engine.layers.rotary import Angles, RotaryEmbedding
from mainstay.engine.loader.nested import text_model
from mainstay.engine.loader.safetensors import CheckpointReader
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.model_config import ModelConfig


class LayerInputs(NamedTuple):
    """What the first decoder layer is given."""

    hidden: Tensor
    residual: Tensor
    angles: dict[RotaryEmbedding, Angles]

    def tensors(self) -> list[Tensor]:
        angles = [tensor for pair in self.angles.values() for tensor in pair]
        return [self.hidden, self.residual, *angles]


class DecoderLayer(Module):
    """A pre-norm transformer block. Each norm first adds the previous sublayer's output to `residual`, in place."""

    REPLAYABLE = True

    def __init__(self, input_norm: RMSNorm, attention: Attention, mlp_norm: RMSNorm, mlp: GatedMLP) -> None:
        self.input_norm = input_norm
        self.attention = attention
        self.mlp_norm = mlp_norm
        self.mlp = mlp

    def attend(self, hidden: Tensor, residual: Tensor, angles: Angles, batch: ForwardBatch) -> Tensor:
        hidden = self.input_norm(hidden, residual, batch)
        return self.attention(hidden, angles, batch)

    def feed_forward(self, hidden: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        hidden = self.mlp_norm(hidden, residual, batch)
        return self.mlp(hidden, batch)


class Decoder(Model):
    """A native `Model`."""

    layers: list[DecoderLayer]

    def __init__(
        self,
        config: ModelConfig,
        rank: TensorParallelRank,
        embedding: VocabParallelEmbedding,
        layers: list[DecoderLayer],
        final_norm: RMSNorm,
        lm_head: ParallelLMHead,
    ) -> None:
        self.config = tensor_parallel.local(config, rank.world_size)
        self.rank = rank
        # The parts are loaded in this order.
        self.embedding = embedding
        self.lm_head = lm_head
        self.final_norm = final_norm
        self.layers = layers
        self._rotaries = list(dict.fromkeys(layer.attention.rotary for layer in layers))

    def named_as_expected(self, checkpoint: CheckpointReader) -> CheckpointReader:
        return text_model(checkpoint)

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self.run_layers(self.embed(batch), batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def embed(self, batch: ForwardBatch) -> LayerInputs:
        """Look up the tokens, and work out RoPE's angles once for all layers."""
        hidden = batch.with_images(self.embedding(batch))
        residual = torch.zeros_like(hidden, dtype=residual_dtype(self.config, self.hardware))
        angles = {
            rotary: rotary.angles(batch.positions, batch.use_long_rope, hidden.dtype) for rotary in self._rotaries
        }
        return LayerInputs(hidden, residual, angles)

    def run_layers(self, inputs: LayerInputs, batch: ForwardBatch) -> Tensor:
        """Run the decoder layers and the final norm."""
        hidden, residual, angles = inputs
        for layer in self.layers:
            hidden = layer.attend(hidden, residual, angles[layer.attention.rotary], batch)
            if layer is self.layers[-1] and batch.output_indices is not None:
                # All keys and values are stored now, so the rest is needed only for the tokens that give logits.
                hidden = hidden[batch.output_indices]
                residual = residual[batch.output_indices]
                batch = batch.of_outputs()
                if not len(hidden):
                    return hidden
            hidden = layer.feed_forward(hidden, residual, batch)
            batch.on_layer()
        return self.final_norm(hidden, residual, batch)

    def can_replay(self) -> bool:
        """Return whether `run_layers` calls only compiled CPU kernels, which are all that a CPU graph records."""
        recorded = [module for part in (*self.layers, self.final_norm) for module in part.modules()]
        return (
            self.rank.world_size == 1
            and all(module.is_replayable() for module in recorded)
            and all(isinstance(matmul, CpuMatmul) for matmul in self.matmuls())
        )
