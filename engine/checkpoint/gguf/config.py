"""A GGUF model's architecture: its metadata as a transformers config, with llama.cpp's defaults."""

from typing import Any

from msgspec import structs
from transformers import AutoConfig

from mainstay.engine.checkpoint import rope_scaling
from mainstay.engine.checkpoint.gguf import windows
from mainstay.engine.checkpoint.gguf.header import Header
from mainstay.engine.checkpoint.source import ConfigOverrides
from mainstay.engine.models import families
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import GgufLayout, ModelConfig

# Mistral is saved as llama.
MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
# The 27B models scale their scores by the hidden size over the heads, which their files do not say.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_WINDOW_NOT_IN_CONFIG = ("llama", "qwen2", "qwen3")

Fields = dict[str, Any]


def describe(header: Header, overrides: ConfigOverrides | None = None) -> ModelConfig:
    """Return the config of a GGUF model, or refuse one that is not served."""
    architecture = header.metadata.get("general.architecture")
    tensors = header.tensors
    if header.metadata.get("general.type") == "adapter":
        raise StartError("the GGUF file holds a LoRA adapter, which is not supported")
    if not isinstance(architecture, str) or architecture not in MODEL_TYPES:
        raise StartError(
            f"the GGUF architecture {architecture!r} is not supported; these are: {', '.join(MODEL_TYPES)}"
        )
    metadata = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    if metadata.get("expert_count"):
        raise StartError("the GGUF file holds a mixture of experts; only dense models are supported")
    if metadata.get("attention.causal") is False or metadata.get("pooling_type"):
        raise StartError("the GGUF file holds a model that makes embeddings; only those that generate are supported")
    try:
        fields = _fields(architecture, metadata) | {"vocab_size": tensors["token_embd.weight"].shape[0]}
        hf_config = AutoConfig.for_model(MODEL_TYPES[architecture], **fields)
        rope_scaling.apply(hf_config, overrides or ConfigOverrides())
        config = families.describe(hf_config)
        if architecture in _WINDOW_NOT_IN_CONFIG:
            config = windows.with_window(architecture, metadata, config)
    except StartError:
        raise
    except KeyError as error:
        raise StartError(f"the GGUF file has no {error.args[0]}") from error
    except Exception as error:
        raise StartError(f"the GGUF file's metadata cannot be read: {' '.join(str(error).split())}") from error
    return structs.replace(
        config,
        tied_embeddings="output.weight" not in tensors,
        qkv_bias="blk.0.attn_q.bias" in tensors,
        out_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_down.bias" in tensors,
        norm_offset=0.0,  # Gemma's 1 has been added
    )


def layout(header: Header, config: ModelConfig) -> GgufLayout:
    interleaved = header.metadata["general.architecture"] == "llama"
    return GgufLayout(header.tensors, config.head_size if interleaved else 0)


def saved_dtype(header: Header) -> str | None:
    types = {tensor.type for tensor in header.tensors.values() if len(tensor.shape) == 2}
    return "float16" if types == {"F16"} else "bfloat16" if types == {"BF16"} else None


def _fields(architecture: str, metadata: Fields) -> Fields:
    """Return the fields of the transformers config that this metadata stands for."""
    hidden = metadata["embedding_length"]
    heads = metadata["attention.head_count"]
    layers = metadata["block_count"]
    head_size = metadata.get("attention.key_length", hidden // heads)
    rope = _rope(metadata) | {"rope_theta": metadata.get("rope.freq_base", 1e6 if architecture == "gemma3" else 1e4)}
    rotated = metadata.get("rope.dimension_count", head_size)
    window = metadata.get("attention.sliding_window")
    fields = {
        "hidden_size": hidden,
        "intermediate_size": metadata["feed_forward_length"],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": metadata["context_length"],
        "rms_norm_eps": metadata["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rope,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    if architecture == "phi3":
        rope["partial_rotary_factor"] = rotated / head_size
        original = metadata.get("rope.scaling.original_context_length", metadata["context_length"])
        return fields | {"sliding_window": window or None, "original_max_position_embeddings": original}
    if rotated != head_size:
        raise StartError(f"the GGUF file rotates {rotated} of a head's {head_size} elements, as only phi3 may")
    if architecture not in _GEMMA_27B_LAYERS:
        return fields
    fields["query_pre_attn_scalar"] = hidden // heads if layers == _GEMMA_27B_LAYERS[architecture] else head_size
    if architecture == "gemma2":
        return fields | {
            "sliding_window": window or 4096,
            "attn_logit_softcapping": metadata.get("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": metadata.get("final_logit_softcapping", 30.0),
        }
    pattern = metadata.get("attention.sliding_window_pattern", 6) if window else 1
    slides = windows.sliding_layers(pattern, layers)
    sliding_rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 1e4)}
    return fields | {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        "final_logit_softcapping": metadata.get("final_logit_softcapping"),
        "rope_parameters": {"full_attention": rope, "sliding_attention": sliding_rope},
    }


def _rope(metadata: Fields) -> Fields:
    factor = metadata.get("rope.scaling.factor") or metadata.get("rope.scale_linear") or 1.0
    kind = metadata.get("rope.scaling.type", "linear")
    context = metadata["context_length"]
    original = metadata.get("rope.scaling.original_context_length", context)
    if "rope_freqs.weight" in metadata or "rope_factors_long.weight" in metadata:
        # Llama 3's scaling is saved as a divisor for each frequency, which is a longrope that never switches.
        fixed = metadata.get("rope_freqs.weight")
        return {
            "rope_type": "longrope",
            "short_factor": fixed or metadata["rope_factors_short.weight"],
            "long_factor": fixed or metadata["rope_factors_long.weight"],
            "factor": 1.0,
            "original_max_position_embeddings": context if fixed else original,
            "attention_factor": metadata.get("rope.scaling.attn_factor", 1.0),
        }
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    if kind != "yarn":
        return {"rope_type": kind, "factor": factor}
    names = {
        "attention_factor": "attn_factor",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
        "truncate": "truncate",
    }
    given = {
        ours: metadata[key] for ours, theirs in names.items() if (key := f"rope.scaling.yarn_{theirs}") in metadata
    }
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **given}
