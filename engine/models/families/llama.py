"""Llama, and Mistral, which adds a sliding window."""

from mainstay.engine.models.config import HfConfig, decoder_config, window_in_every_layer, windows_by_layer_type
from mainstay.engine.protocol.model_config import ModelConfig


def llama(config: HfConfig) -> ModelConfig:
    return decoder_config(
        config,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def mistral(config: HfConfig) -> ModelConfig:
    return decoder_config(config, windows=window_in_every_layer(config))


def ministral(config: HfConfig) -> ModelConfig:
    """Read a Mistral that lists its layers' types, which transformers gives this model type."""
    return decoder_config(config, windows=windows_by_layer_type(config))


MODEL_TYPES = {"llama": llama, "mistral": mistral, "ministral": ministral}
