"""Qwen2 and Qwen3. Both run on the Llama model: the first adds biases to q, k and v, and the second QK-norm."""

from mainstay.engine.models.config import HfConfig, decoder_config, windows_by_layer_type
from mainstay.engine.protocol.model_config import ModelConfig


def qwen2(config: HfConfig) -> ModelConfig:
    return decoder_config(config, windows=windows_by_layer_type(config), qkv_bias=True)


def qwen3(config: HfConfig) -> ModelConfig:
    return decoder_config(
        config,
        windows=windows_by_layer_type(config),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm=True,
    )


MODEL_TYPES = {"qwen2": qwen2, "qwen3": qwen3}
