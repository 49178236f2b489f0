"""Each family of models, as what sets it apart from Llama. transformers has filled in its config's defaults."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig

_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
_SCALINGS = ("default", "linear", "llama3", "yarn", "longrope")
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)

Traits = dict[str, Any]  # fields of `ModelConfig`


def _llama(config: Any) -> Traits:
    return _biases(config) | {"mlp_bias": config.mlp_bias}


def _mistral(config: Any) -> Traits:
    return {"windows": (config.sliding_window or 0,) * config.num_hidden_layers}


def _phi3(config: Any) -> Traits:
    rotary = _rotary(config, config.rope_parameters, config.rope_parameters["partial_rotary_factor"])
    return _mistral(config) | {"fused_projections": True, "rotary": rotary}


def _qwen2(config: Any) -> Traits:
    return _windows(config) | {"qkv_bias": True}


def _qwen3(config: Any) -> Traits:
    return _windows(config) | _biases(config) | {"head_norms": True}


def _gemma(config: Any) -> Traits:
    if config.use_bidirectional_attention:
        raise StartError("the model attends in both directions, so it makes embeddings; only causal ones are supported")
    return {
        **_windows(config),
        **_biases(config),
        "gelu": _is_gelu(config.hidden_activation),
        "post_norms": True,
        "norm_offset": 1.0,
        "embedding_scale": config.hidden_size**0.5,
        "score_scale": config.query_pre_attn_scalar**-0.5,
        "logit_cap": config.final_logit_softcapping or 0.0,
    }


def _gemma2(config: Any) -> Traits:
    return _gemma(config) | {"score_cap": config.attn_logit_softcapping or 0.0}


def _gemma3(config: Any) -> Traits:
    full, sliding = (_rotary(config, config.rope_parameters[kind]) for kind in ("full_attention", "sliding_attention"))
    return _gemma(config) | {"head_norms": True, "rotary": full, "window_rotary": sliding}


def _biases(config: Any) -> Traits:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _windows(config: Any) -> Traits:
    return {"windows": tuple((config.sliding_window or 0) * (k == "sliding_attention") for k in config.layer_types)}


FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "llama": _llama,
    "mistral": _mistral,
    "ministral": _windows,  # what transformers makes of a Mistral that lists its layers' types
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3,
}


def describe(whole: Any) -> ModelConfig:
    config = whole.get_text_config()
    _check_sizes(config)
    traits = FAMILIES[whole.model_type](config)
    if "gelu" not in traits:
        traits["gelu"] = _is_gelu(config.hidden_act)
    rotary: RopeConfig = traits.pop("rotary", None) or _rotary(config, config.rope_parameters)
    # Qwen's instructions for a longer context add the scaling and leave max_position_embeddings as it was.
    stretched = int(rotary.factor * rotary.original_max_position_embeddings) if rotary.rope_type == "yarn" else 0
    return ModelConfig(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=_head_size(config),
        vocab_size=config.vocab_size,
        context_tokens=max(config.max_position_embeddings, stretched),
        norm_eps=config.rms_norm_eps,
        rotary=rotary,
        tied_embeddings=bool(whole.tie_word_embeddings),
        **traits,
    )


def _check_sizes(config: Any) -> None:
    for name in _SIZES:
        if not isinstance(size := getattr(config, name), int) or size < 1:
            raise StartError(f"the model's {name} must be a positive whole number. Given: {size!r}")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise StartError(f"the model's {heads} heads cannot be shared evenly among its {kv_heads} KV heads")
    if _head_size(config) < 1:
        raise StartError(f"the model's heads must have a positive size. Given: {_head_size(config)}")


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _is_gelu(activation: str) -> bool:
    if activation not in _GELU:
        raise StartError(f"the activation {activation!r} is not supported; silu and gelu_pytorch_tanh are")
    return _GELU[activation]


def _rotary(config: Any, saved: dict[str, Any], part: float = 1.0) -> RopeConfig:
    given = {key: value for key, value in saved.items() if value is not None} | {"partial_rotary_factor": part}
    if (kind := given.get("rope_type")) not in _SCALINGS:
        raise StartError(f"rotary scaling {kind!r} is not supported; {', '.join(_SCALINGS)} are")
    try:
        if kind in ("yarn", "longrope"):
            given.setdefault("factor", config.max_position_embeddings / given["original_max_position_embeddings"])
            given.setdefault("attention_factor", _gain(given))
        else:
            given.pop("attention_factor", None)
        rotary = msgspec.convert(given, RopeConfig, strict=False)
    except (msgspec.ValidationError, ArithmeticError, LookupError, TypeError) as error:
        raise StartError(f"the model's rotary settings cannot be read: {error!r}") from error
    pairs = int(_head_size(config) * part) // 2
    if kind == "longrope" and not len(rotary.short_factor) == len(rotary.long_factor) == pairs:
        raise StartError(f"the model's longrope scaling needs {pairs} short factors and as many long ones")
    return rotary


def _gain(given: dict[str, Any]) -> float:
    stretch = math.log(max(given["factor"], 1))
    if given["rope_type"] == "longrope":
        return math.sqrt(1 + stretch / math.log(given["original_max_position_embeddings"]))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return float((1 + 0.1 * given["mscale"] * stretch) / (1 + 0.1 * given["mscale_all_dim"] * stretch))
    return 1 + 0.1 * stretch
