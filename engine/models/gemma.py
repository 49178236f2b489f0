"""The Gemma model: a Llama with a norm after each sublayer too, a scaled embedding and a soft cap on its logits."""

import msgspec
import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.matmul import Packer
from mainstay.engine.layers import ops
from mainstay.engine.layers.attention import Attention
from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from mainstay.engine.layers.mlp import GatedMLP
from mainstay.engine.layers.norm import RMSNorm
from mainstay.engine.layers.rotary import RotaryEmbedding
from mainstay.engine.models.decoder import Decoder, DecoderLayer
from mainstay.engine.models.families.gemma import GemmaOptions
from mainstay.engine.protocol.model_config import ModelConfig


class SandwichNorm(RMSNorm):
    """Norms a sublayer's output, adds it to the residual, and norms that for the next sublayer, in one kernel."""

    REPLAYABLE = True  # the branch with torch's operators needs float16 activations, which a CPU never has

    def __init__(self, output_norm_name: str, name: str, config: ModelConfig) -> None:
        super().__init__(name, config)
        self.output_norm = RMSNorm(output_norm_name, config)

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        super().to_device(hardware, pack)
        self._activations = hardware.activations

    def __call__(self, hidden: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        if hidden.dtype == self._activations:
            return batch.ops.add_norm(residual, hidden, self.weight, self.eps, self.output_norm.weight)
        # `GemmaMLP` has given float32, which the fused kernel is not compiled for.
        residual += torch.rms_norm(hidden, self.weight.shape, self.output_norm.weight, self.eps)
        return super().__call__(torch.zeros_like(hidden, dtype=self._activations), residual, batch)


class GemmaMLP(GatedMLP):
    """Gives float32 where the activations are float16, which Gemma's MLP overflows."""

    REPLAYABLE = True  # as for `SandwichNorm`

    def __call__(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        if hidden.dtype != torch.float16:
            return super().__call__(hidden, batch)
        activated = ops.gated(self.gate_up_proj(hidden, batch).float(), self.gelu)
        # Each token is scaled into range for the product, which has no bias. So the weights stay in 16 bits or fewer.
        scale = activated.abs().amax(-1, keepdim=True).clamp_(min=1)
        scaled_output = self.down_proj.product(activated.div_(scale).half(), batch.adapters)
        return batch.group.all_reduce(scaled_output.float().mul_(scale))


def build(config: ModelConfig, rank: TensorParallelRank) -> Decoder:
    """Return one rank's part of the model, with no weights yet."""
    options = msgspec.convert(config.options, GemmaOptions)
    global_rotary = RotaryEmbedding(config.rotary, config.head_size)
    local_rotary = RotaryEmbedding(options.local_rotary, config.head_size) if options.local_rotary else global_rotary

    def norm_after_layer(index: int, name: str) -> SandwichNorm:
        return SandwichNorm(f"model.layers.{index}.post_feedforward_layernorm", name, config)

    def layer(index: int) -> DecoderLayer:
        prefix = f"model.layers.{index}"
        input_norm_name = f"{prefix}.input_layernorm"
        rotary = local_rotary if config.window(index) else global_rotary
        return DecoderLayer(
            input_norm=norm_after_layer(index - 1, input_norm_name) if index else RMSNorm(input_norm_name, config),
            attention=Attention(f"{prefix}.self_attn", config, rank, index, rotary),
            mlp_norm=SandwichNorm(f"{prefix}.post_attention_layernorm", f"{prefix}.pre_feedforward_layernorm", config),
            mlp=GemmaMLP(f"{prefix}.mlp", config, rank),
        )

    embedding = VocabParallelEmbedding(config, rank, scale=config.hidden_size**0.5)
    layers = [layer(index) for index in range(config.layers)]
    final_norm = norm_after_layer(config.layers - 1, "model.norm")
    lm_head = ParallelLMHead(config, rank, embedding, soft_cap=options.logit_cap)
    return Decoder(config, rank, embedding, layers, final_norm, lm_head)
