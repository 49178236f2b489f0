"""The sliding window of a Mistral or a Qwen, which llama.cpp's converter mostly leaves out of the file."""

import re
from typing import Any

import structlog
from msgspec import structs

from mainstay.engine.protocol.model_config import ModelConfig

log = structlog.get_logger(target="fetch")

_FIRST_MISTRAL = re.compile(r"mistral.7b.(instruct.)?v0\.1", re.IGNORECASE)
_FIRST_MISTRAL_WINDOW = 4096
# By hidden size, MLP size, KV heads and rotary base, which fine-tunes keep. Later Mistrals have other bases.
_WINDOW_OF_SHAPE = {
    (4096, 14336, 8, 1e4): _FIRST_MISTRAL_WINDOW,  # Mistral 7B v0.1
    (4096, 12288, 8, 1e8): 32768,  # Ministral 8B
}


def with_window(architecture: str, metadata: dict[str, Any], config: ModelConfig) -> ModelConfig:
    """Apply the window where the layers that have it are known. Where they are not, end the context at it.

    `metadata` is the file's metadata, without the prefix of its architecture, `architecture`.
    """
    stated = metadata.get("attention.sliding_window")
    window = _implied_window(architecture, metadata, config) if stated is None else stated
    if not window or window >= config.context_tokens:
        return config
    if pattern := metadata.get("attention.sliding_window_pattern"):
        slides = sliding_layers(pattern, config.layers)
        return structs.replace(config, windows=tuple(window if is_sliding else 0 for is_sliding in slides))
    if architecture == "llama" and (stated or _is_first_mistral(metadata, config)):
        return structs.replace(config, windows=(window,) * config.layers)
    log.warning("The context ends at the window, since the GGUF file does not say which layers have it", tokens=window)
    return structs.replace(config, context_tokens=window)


def sliding_layers(pattern: int | list[bool], layers: int) -> list[bool]:
    """Say for each layer whether it has the window. A number is the period of the layers that see everything."""
    if not isinstance(pattern, list):
        return [(index + 1) % pattern != 0 for index in range(layers)]
    if len(pattern) != layers:
        raise ValueError(f"its sliding_window_pattern has {len(pattern)} entries for {layers} layers")
    return pattern


def _is_first_mistral(metadata: dict[str, Any], config: ModelConfig) -> bool:
    return config.rotary.rope_theta == 1e4 and bool(_FIRST_MISTRAL.search(str(metadata.get("general.name"))))


def _implied_window(architecture: str, metadata: dict[str, Any], config: ModelConfig) -> int:
    # Those who stretched the context widened the window.
    if architecture != "llama" or config.rotary.rope_type != "default":
        return 0
    if _is_first_mistral(metadata, config):
        return _FIRST_MISTRAL_WINDOW
    return _WINDOW_OF_SHAPE.get((config.hidden_size, config.mlp_size, config.kv_heads, config.rotary.rope_theta), 0)
