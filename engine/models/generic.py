"""Describes a model that has no native family, from its config alone and without torch.

The transformers back end serves it, and traces what it really caches. `mainstay deploy` has only this estimate.
"""

import json
from typing import Any

from mainstay.engine.models.config import HfConfig, context_tokens, global_rope
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import TRANSFORMERS, AttentionShape, ModelConfig, RopeConfig, StateShape

_CONTEXT_WITHOUT_A_LIMIT = 32768
_WITH_ATTENTION = ("full_attention", "sliding_attention", "hybrid", "hybrid_sliding")
_WITH_STATE = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
_WITH_NEITHER = ("mlp", "moe")
_ALIBI = "it uses ALiBi, which is not built"
_SPARSE = "it picks its keys with a sparse indexer, which is not built"
NO_INTERFACE = "its attention is not written for transformers' attention interface"
_UNSERVED_LAYERS = {
    "indexed_attention": _SPARSE,
    "compressed_sparse_attention": _SPARSE,
    "heavily_compressed_attention": _SPARSE,
    "chunked_attention": "its attention works in fixed blocks, which is not built",
}
# Types that the back end's proof would refuse. They are listed so that `deploy` can say so, and say why.
KNOWN_MISFITS = {
    _ALIBI: "bloom mpt",
    "its recurrent layers are of a kind that is not built": (
        "falcon_mamba jamba mamba minimax recurrent_gemma rwkv xlstm zamba zaya"
    ),
    "its code numbers the tokens itself, so it cannot take a packed batch": (
        "bart bigbird_pegasus blenderbot blenderbot-small camembert data2vec-text marian mbart pegasus plbart roberta"
        " roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
    ),
    NO_INTERFACE: (
        "big_bird cpmant git gpt_neo gpt_neox_japanese megatron-bert mvp openai-gpt prophetnet reformer rembert"
        " roformer trocr xglm xlm xlnet"
    ),
    "it adds a bias of its own to its attention scores": "doge inkling2_loop_text inkling2_text inkling_text",
    "it does not turn tokens into text by itself": (
        "blt gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody"
    ),
}


def known_misfit(model_type: str) -> str | None:
    """Return why a type is known not to be served, if it is."""
    return next((reason for reason, types in KNOWN_MISFITS.items() if model_type in types.split()), None)


def refusal(model_type: str, reason: str) -> StartError:
    return StartError(f"the model type {model_type!r} is not supported: {reason}")


def describe(config: HfConfig) -> ModelConfig:
    """Return the model's estimated config, or refuse one that is known not to fit."""
    if reason := _objection(config):
        raise refusal(config.model_type, reason)
    text_config = config.get_text_config()
    try:
        shapes = tuple(_cache_shapes(text_config))
        first_layer = text_config.per_layer_config[0]
        attention = next((shape for shape in shapes if isinstance(shape, AttentionShape)), AttentionShape(1, 1, 1))
        rotary = _rotary(text_config)
        stated_context = _first(text_config, "max_position_embeddings") or _CONTEXT_WITHOUT_A_LIMIT
        fields = {name: value for name, value in config.to_dict().items() if name != "quantization_config"}
        return ModelConfig(
            layers=len(text_config.per_layer_config),
            hidden_size=first_layer.hidden_size,
            mlp_size=0,
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            vocab_size=text_config.vocab_size,
            context_tokens=context_tokens(stated_context, rotary),
            norm_eps=0.0,
            rotary=rotary,
            model=TRANSFORMERS,
            options={"config_json": json.dumps(fields)},
            tied_embeddings=any(getattr(each, "tie_word_embeddings", False) for each in (config, text_config)),
            cached_layers=shapes,
            block_units=_block_units(first_layer, attention),
        )
    except (AttributeError, ArithmeticError, LookupError, TypeError) as error:
        raise refusal(config.model_type, f"its sizes cannot be read from its config ({error})") from error


def _objection(config: HfConfig) -> str | None:
    from transformers.models.auto import modeling_auto  # the fetch process lists the families before it imports this

    served_kinds = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    if config.is_encoder_decoder:
        return "it is an encoder-decoder, and only decoders are served"
    if reason := known_misfit(config.model_type):
        return reason
    if not any(config.model_type in names for names in served_kinds):
        return "it is no causal language model"
    text_config = config.get_text_config()
    if _first(text_config, "alibi"):
        return _ALIBI
    for layer_type in _first(text_config, "layer_types") or ():
        if layer_type not in (*_WITH_ATTENTION, *_WITH_STATE, *_WITH_NEITHER):
            return _UNSERVED_LAYERS.get(layer_type, f"its {layer_type} layers are not built")
    if any(name.startswith(("index_", "indexer_")) and value for name, value in text_config.to_dict().items()):
        return _SPARSE
    return None


def _first(config: HfConfig, *names: str) -> Any:
    """Return the first of these settings that the config has."""
    return next((value for name in names if (value := getattr(config, name, None))), None)


def _cache_shapes(config: HfConfig) -> list[AttentionShape | StateShape]:
    layer_types = _first(config, "layer_types")
    sharing = _first(config, "kv_sharing_modes")
    shapes: list[AttentionShape | StateShape] = []
    for index, layer in enumerate(config.per_layer_config):
        default_type = "sliding_attention" if _first(layer, "sliding_window") else "full_attention"
        layer_type = layer_types[index] if layer_types else default_type
        if layer_type in _WITH_STATE:
            shapes += _state_shapes(layer)
        if layer_type in _WITH_ATTENTION and not (sharing and sharing[index] == "reuse"):
            shapes.append(_attention_shape(layer, is_sliding="sliding" in layer_type))
    return shapes


def _attention_shape(layer: HfConfig, is_sliding: bool) -> AttentionShape:
    heads = layer.num_attention_heads
    window = (_first(layer, "sliding_window") or 0) if is_sliding else 0
    if latent_size := _first(layer, "kv_lora_rank"):
        return AttentionShape(heads, 1, latent_size + layer.qk_rope_head_dim, window, latent_size=latent_size)
    kv_heads = 1 if _first(layer, "multi_query") else _first(layer, "num_key_value_heads") or heads
    return AttentionShape(heads, kv_heads, _first(layer, "head_dim") or layer.hidden_size // heads, window)


def _state_shapes(layer: HfConfig) -> list[StateShape]:
    if key_size := _first(layer, "linear_key_head_dim", "linear_head_dim"):
        key_heads = _first(layer, "linear_num_key_heads", "linear_num_heads")
        heads = _first(layer, "linear_num_value_heads") or key_heads
        value_size = _first(layer, "linear_value_head_dim") or key_size
        channels = 2 * key_heads * key_size + heads * value_size
        conv = StateShape("causal_conv", (layer.linear_conv_kernel_dim - 1, channels))
        return [conv, StateShape("delta_rule", (heads, key_size, value_size))]
    if heads := _first(layer, "mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads"):
        head_size = _first(layer, "mamba_d_head", "mamba_head_dim", "mamba_headdim", "head_dim")
        state_size = _first(layer, "mamba_d_state", "ssm_state_size", "state_size")
        channels = heads * head_size + 2 * _first(layer, "mamba_n_groups", "mamba_ngroups", "n_groups") * state_size
        conv = StateShape("causal_conv", (_first(layer, "mamba_d_conv", "conv_kernel") - 1, channels))
        return [conv, StateShape("mamba2_scan", (heads, state_size, head_size))]
    if width := _first(layer, "conv_L_cache"):
        return [StateShape("causal_conv", (width - 1, layer.hidden_size))]
    return []


def _block_units(layer: HfConfig, attention: AttentionShape) -> dict[str, int]:
    """Return what the number of ranks must divide, for each kind of block to be split."""
    units = {
        "attention": attention.heads,
        "mlp": layer.hidden_size,  # an MLP's width has at least the same factors
        "experts": _first(layer, "num_local_experts", "num_experts", "n_routed_experts"),
        "delta_net": _first(layer, "linear_num_key_heads"),
        "mamba2": _first(layer, "n_groups"),
    }
    return {block: count for block, count in units.items() if isinstance(count, int)}


def _rotary(config: HfConfig) -> RopeConfig:
    """Return what the engine must know of the model's RoPE: where it changes, and how far it reaches."""
    saved = global_rope(config)
    return RopeConfig(
        rope_theta=0.0,
        rope_type=saved.get("rope_type") or "default",
        factor=saved.get("factor") or 1.0,
        original_max_position_embeddings=saved.get("original_max_position_embeddings") or 0,
    )
