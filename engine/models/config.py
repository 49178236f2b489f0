"""Reads the parts of a transformers config that most families share. transformers has filled in the defaults."""

import math
from typing import Any

import msgspec

from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig

HfConfig = Any  # a `transformers.PreTrainedConfig`, whose attributes differ from family to family

_IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")  # a dynamic one is rewritten as the last
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)


def decoder_config(
    config: HfConfig, *, rotary: RopeConfig | None = None, activation: str | None = None, **differences: Any
) -> ModelConfig:
    """Return the config of a Llama of these sizes. `differences` are the fields of `ModelConfig` that differ."""
    gelu = _is_gelu(activation or config.hidden_act)
    rotary = rotary or rope_config(config, config.rope_parameters)
    return ModelConfig(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=_head_size(config),
        vocab_size=config.vocab_size,
        context_tokens=context_tokens(config.max_position_embeddings, rotary),
        norm_eps=config.rms_norm_eps,
        rotary=rotary,
        gelu=gelu,
        **differences,
    )


def context_tokens(stated: int, rotary: RopeConfig) -> int:
    """Return the context length of a model whose config states this one."""
    if rotary.rope_type != "yarn":
        return stated
    # Qwen's instructions for a longer context add the scaling and leave max_position_embeddings as it was.
    return max(stated, int(rotary.factor * rotary.original_max_position_embeddings))


def check_sizes(config: HfConfig) -> None:
    """Refuse sizes that no model can have."""
    for name in _SIZES:
        size = getattr(config, name)
        if not isinstance(size, int) or size < 1:
            raise StartError(f"the model's {name} must be a positive whole number. Given: {size!r}")
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads
    if heads % kv_heads:
        raise StartError(f"the model's {heads} heads cannot be shared evenly among its {kv_heads} KV heads")
    if _head_size(config) < 1:
        raise StartError(f"the model's heads must have a positive size. Given: {_head_size(config)}")


def windows_by_layer_type(config: HfConfig) -> tuple[int, ...]:
    """Return each layer's sliding window, for a config that lists its `layer_types`."""
    window = config.sliding_window or 0
    return tuple(window if kind == "sliding_attention" else 0 for kind in config.layer_types)


def window_in_every_layer(config: HfConfig) -> tuple[int, ...]:
    return (config.sliding_window or 0,) * int(config.num_hidden_layers)


def global_rope(config: HfConfig) -> dict[str, Any]:
    """Return the RoPE parameters of the layers that attend to the whole context. A model without RoPE has none."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get("full_attention", parameters) or {}


def rope_config(config: HfConfig, saved: dict[str, Any], rotated_fraction: float = 1.0) -> RopeConfig:
    """Return the RoPE settings in `saved`, with the defaults that transformers would work out."""
    fields = {key: value for key, value in saved.items() if value is not None}
    fields["partial_rotary_factor"] = rotated_fraction
    rope_type = fields.get("rope_type")
    if rope_type not in _ROPE_TYPES:
        raise StartError(f"rotary scaling {rope_type!r} is not supported; {', '.join(_ROPE_TYPES)} are")
    try:
        if rope_type in ("yarn", "longrope"):
            fields.setdefault("factor", config.max_position_embeddings / fields["original_max_position_embeddings"])
            fields.setdefault("attention_factor", _default_attention_factor(fields))
        else:
            fields.pop("attention_factor", None)
        rope = msgspec.convert(fields, RopeConfig, strict=False)
    except (msgspec.ValidationError, ArithmeticError, LookupError, TypeError) as error:
        raise StartError(f"the model's rotary settings cannot be read: {error!r}") from error
    pairs = int(_head_size(config) * rotated_fraction) // 2
    if rope_type == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == pairs:
        raise StartError(f"the model's longrope scaling needs {pairs} short factors and as many long ones")
    return rope


def _default_attention_factor(rope: dict[str, Any]) -> float:
    log_factor = math.log(max(rope["factor"], 1))
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + log_factor / math.log(rope["original_max_position_embeddings"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + 0.1 * rope["mscale"] * log_factor) / (1 + 0.1 * rope["mscale_all_dim"] * log_factor))
    return 1 + 0.1 * log_factor


def _head_size(config: HfConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _is_gelu(activation: str) -> bool:
    if activation not in _IS_GELU:
        raise StartError(f"the activation {activation!r} is not supported; silu and gelu_pytorch_tanh are")
    return _IS_GELU[activation]
