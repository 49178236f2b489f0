"""The Llama model, which also serves Mistral, Qwen2, Qwen3 and Phi-3."""

from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.layers.attention import Attention
from mainstay.engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from mainstay.engine.layers.mlp import GatedMLP
from mainstay.engine.layers.norm import RMSNorm
from mainstay.engine.layers.rotary import RotaryEmbedding
from mainstay.engine.models.decoder import Decoder, DecoderLayer
from mainstay.engine.protocol.model_config import ModelConfig


def build(config: ModelConfig, rank: TensorParallelRank) -> Decoder:
    """Return one rank's part of the model, with no weights yet. Each layer is told its name in the checkpoint."""
    rotary = RotaryEmbedding(config.rotary, config.head_size)
    embedding = VocabParallelEmbedding(config, rank)
    layers = [
        DecoderLayer(
            input_norm=RMSNorm(f"model.layers.{index}.input_layernorm", config),
            attention=Attention(f"model.layers.{index}.self_attn", config, rank, index, rotary),
            mlp_norm=RMSNorm(f"model.layers.{index}.post_attention_layernorm", config),
            mlp=GatedMLP(f"model.layers.{index}.mlp", config, rank),
        )
        for index in range(config.layers)
    ]
    final_norm = RMSNorm("model.norm", config)
    lm_head = ParallelLMHead(config, rank, embedding)
    return Decoder(config, rank, embedding, layers, final_norm, lm_head)
