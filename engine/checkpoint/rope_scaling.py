"""Applies the --rope settings to a transformers config, and gives dynamic NTK scaling a fixed form.

Dynamic scaling raises RoPE's base once a sequence outgrows the original context. transformers and TGI raise it to suit
the longest sequence that they have seen, so a key depends on its batch. vLLM raises it for the whole context from the
start, which changes short sequences too. Here a sequence has the plain base up to the original length, and vLLM's base,
for all of its tokens, beyond. That is a case of LongRoPE, so the config is rewritten as one.
"""

import json
from typing import Any

import structlog

from mainstay.engine.checkpoint.source import ConfigOverrides
from mainstay.engine.models.config import HfConfig, global_rope
from mainstay.engine.protocol.errors import StartError

log = structlog.get_logger(target="fetch")

_REPLACEABLE = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
# The parameters that describe the rotation itself, whatever its scaling.
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def apply(config: HfConfig, overrides: ConfigOverrides) -> None:
    """Change the config's RoPE and its context length in place."""
    text_config = config.get_text_config()
    rope = global_rope(text_config)
    if overrides.rope_scaling or overrides.rope_factor:
        if not rope:
            log.warning("The model has no RoPE, so its scaling is not changed", setting="--rope-scaling")
            return
        _replace_scaling(text_config, rope, overrides.rope_scaling or "linear", overrides.rope_factor or 1.0)
    if parameters := json.loads(overrides.rope_parameters):
        _replace_parameters(text_config, rope, parameters)
    if rope.get("rope_type") == "dynamic" and not rope.get("alpha"):  # Hunyuan's `alpha` is a fixed change of base
        _dynamic_as_longrope(text_config, rope, overrides.max_total_tokens)


def _replace_scaling(config: HfConfig, rope: dict[str, Any], rope_type: str, factor: float) -> None:
    own_type = rope.get("rope_type")
    if own_type not in _REPLACEABLE:
        raise StartError(f"--rope-scaling and --rope-factor cannot replace the model's rotary type {own_type!r}")
    if own_type != "default":
        log.warning("The model's own RoPE scaling is replaced", own=own_type, by=rope_type, factor=factor)
    _set_scaling(rope, rope_type=rope_type, factor=factor)
    if rope_type == "linear":
        config.max_position_embeddings = int(config.max_position_embeddings * factor)


def _replace_parameters(config: HfConfig, rope: dict[str, Any], parameters: dict[str, Any]) -> None:
    """Apply --rope-parameters. The context grows by the factor, as it does in vLLM."""
    if rope.get("rope_type") not in _REPLACEABLE:
        raise StartError(f"--rope-parameters cannot replace the model's rotary type {rope.get('rope_type')!r}")
    older_name = parameters.pop("type", None)
    rope_type = parameters.pop("rope_type", older_name)
    if rope_type is None and parameters.keys() <= set(_UNSCALED):
        rope.update(parameters)
        return
    if rope_type not in _REPLACEABLE:
        raise StartError(f"--rope-parameters needs a rope_type of {', '.join(_REPLACEABLE)}. Given: {rope_type!r}")
    length = config.max_position_embeddings
    if rope_type == "yarn":
        length = parameters.setdefault("original_max_position_embeddings", length)
    if rope_type in ("linear", "yarn"):
        factor = parameters.get("factor")
        if not (isinstance(factor, int | float) and 1 <= factor <= 1024 and isinstance(length, int) and length > 0):
            raise StartError("--rope-parameters needs a factor from 1 to 1024, and a whole number as any length")
        config.max_position_embeddings = int(length * factor)
    _set_scaling(rope, rope_type=rope_type, **parameters)


def _dynamic_as_longrope(config: HfConfig, rope: dict[str, Any], max_total_tokens: int | None) -> None:
    factor = rope.get("factor")
    if not isinstance(factor, int | float) or not factor >= 1:
        raise StartError(f"the model's dynamic rotary scaling needs a factor of at least 1. Given: {factor!r}")
    original = config.max_position_embeddings
    context = max(int(original * factor), max_total_tokens or 0)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    pairs = int(head_size * rope.get("partial_rotary_factor", 1.0)) // 2
    # The base grows by as much as slows the first pair not at all, and the last by this.
    slowest = factor * context / original - (factor - 1)
    _set_scaling(
        rope,
        rope_type="longrope",
        factor=context / original,
        attention_factor=1.0,
        original_max_position_embeddings=original,
        short_factor=[1.0] * pairs,
        long_factor=[slowest ** (pair / max(pairs - 1, 1)) for pair in range(pairs)],
    )
    config.max_position_embeddings = context
    if hasattr(config, "original_max_position_embeddings"):  # transformers prefers this one
        config.original_max_position_embeddings = original


def _set_scaling(rope: dict[str, Any], **scaling: object) -> None:
    for name in rope.keys() - _UNSCALED:
        del rope[name]
    rope.update(scaling)
