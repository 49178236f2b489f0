"""Gemma 2 and Gemma 3, which have a model of their own in `engine.models.gemma`."""

from typing import Any

import msgspec

from mainstay.engine.models.config import HfConfig, decoder_config, rope_config, windows_by_layer_type
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig


class GemmaOptions(msgspec.Struct, frozen=True):
    """The `options` of a Gemma's `ModelConfig`."""

    logit_cap: float  # the soft cap on logits; 0 is none
    local_rotary: RopeConfig | None  # where the layers with a sliding window have a RoPE of their own


def gemma2(config: HfConfig) -> ModelConfig:
    return _gemma(config, local_rotary=None, score_cap=config.attn_logit_softcapping or 0.0)


def gemma3(config: HfConfig) -> ModelConfig:
    return _gemma(
        config,
        rotary=rope_config(config, config.rope_parameters["full_attention"]),
        local_rotary=rope_config(config, config.rope_parameters["sliding_attention"]),
        qk_norm=True,
    )


def _gemma(config: HfConfig, local_rotary: RopeConfig | None, **differences: Any) -> ModelConfig:
    if config.use_bidirectional_attention:
        raise StartError("the model attends in both directions, so it makes embeddings; only causal ones are supported")
    options = GemmaOptions(logit_cap=config.final_logit_softcapping or 0.0, local_rotary=local_rotary)
    return decoder_config(
        config,
        model="gemma",
        options=msgspec.to_builtins(options),
        activation=config.hidden_activation,
        windows=windows_by_layer_type(config),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        score_scale=config.query_pre_attn_scalar**-0.5,
        norm_offset=1.0,
        float32_residual=True,
        **differences,
    )


MODEL_TYPES = {"gemma2": gemma2, "gemma3": gemma3, "gemma3_text": gemma3}
