"""Writes a checkpoint as GGUF with the gguf library, by the conventions of llama.cpp's converter."""

import json

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {name: model_config for model_config, name in gguf.MODEL_ARCH_NAMES.items()}


def vocabulary(tokenizer):
    """Of a byte-level tokenizer."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if id in tokenizer.added_tokens_decoder else 1 for id in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def save_gguf(folder, file, type_of=lambda name: "F32", metadata=None, tensors_a_part=0):
    """Returns the files. A value of None in `metadata` leaves that key out."""
    config = AutoConfig.from_pretrained(folder)
    name = {"mistral": "llama", "gemma3_text": "gemma3"}.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(file, name, split_max_tensors=tensors_a_part)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    own, factors = _described(config, head_size)
    for key, value in ({f"{name}.{key}": value for key, value in own.items()} | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, values in factors.items():
        writer.add_tensor(f"{key}.weight", torch.as_tensor(values).numpy())
    names = gguf.get_tensor_name_map(ARCHITECTURES[name], config.num_hidden_layers)
    for key, tensor in load_file(folder / "model.safetensors").items():
        if name == "llama" and (".q_proj" in key or ".k_proj" in key):
            tensor = torch.stack(tensor.unflatten(0, (-1, head_size)).chunk(2, 1), 2).flatten(0, 2)
        if name.startswith("gemma") and key.endswith("norm.weight"):
            tensor = tensor + 1
        key = names.get_name(key, try_suffixes=(".weight", ".bias"))
        kind = gguf.GGMLQuantizationType[type_of(key) if tensor.ndim == 2 else "F32"]
        writer.add_tensor(key, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(map(str, file.parent.glob(f"{file.stem}*.gguf")))


def _described(config, head_size):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
    }
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        return own, {"rope_freqs": plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]}
    own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] == "longrope":
        own["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](config)[1]
        return own, {"rope_factors_short": rope["short_factor"], "rope_factors_long": rope["long_factor"]}
    if rope["rope_type"] != "default":
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    return own, {}
