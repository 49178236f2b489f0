"""Phi-3 and Phi-4. They run on the Llama model, save their projections fused, and may rotate only part of a head."""

from mainstay.engine.models.config import HfConfig, decoder_config, rope_config, window_in_every_layer
from mainstay.engine.protocol.model_config import ModelConfig


def phi3(config: HfConfig) -> ModelConfig:
    rotated_fraction = config.rope_parameters["partial_rotary_factor"]
    return decoder_config(
        config,
        rotary=rope_config(config, config.rope_parameters, rotated_fraction),
        windows=window_in_every_layer(config),
        fused_projections=True,
    )


MODEL_TYPES = {"phi3": phi3}
