"""A model's twin: every layer and switch of its config, at a size that runs in a moment, with random weights.

Heads keep their size, since RoPE's settings depend on it. Every length at which a model behaves differently, such as
a window, is made shorter than the proof's sequences, or a wrong fit would hide behind it.
"""

import json
import re
from typing import Any

import torch

from mainstay.engine.models.config import HfConfig
from mainstay.engine.models.transformers import skeleton
from mainstay.engine.models.transformers.skeleton import Net

VOCABULARY = 300
SPECIAL_ID = VOCABULARY - 1  # takes the place of each id that lies past the vocabulary
ORIGINAL_LENGTH = 16

# The most that a number may be, by a pattern for its name.
_LIMITS = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*_token_(id|index)": SPECIAL_ID,
    r"(?!max_window_layers).*window.*|attention_chunk_size|local_attention|.*floor.*": 6,
    r"original_max_position_embeddings": ORIGINAL_LENGTH,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|dff": 48,
    r"(q|kv)_lora_rank|hidden_size_per_layer_input|moe_latent_size|adapter_rank": 32,
    r"linear_(key_|value_)?head_dim|(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k|(moe_)?top_k": 3,
    r"n_group|num_expert_groups?|(mamba_)?n_groups|mamba_ngroups|linear_num_(key_)?heads": 2,
    r"topk_group": 1,
}
# Granite's and Falcon-H1's factors leave a random layer so small a part in the logits that a wrong one would pass.
_MULTIPLIERS = r"(embedding|residual|attention(_in|_out)?|key|ssm(_in|_out)?|mlp)_multipliers?|scale_emb"
_LEAST_MULTIPLIER = 0.5
_MOST_MULTIPLIER = 2
_HIDDEN_SIZES = r"hidden_size|d_model|n_embd|attention_hidden_size|word_embed_proj_dim|embedding_size"
_HEADS = r"(swa_)?num_attention_heads(_per_layer)?|n_heads?|(en|de)coder_attention_heads|num_query_groups"
_KV_HEADS = r"(swa_)?num_(global_)?key_value_heads|num_kv_heads|kv_n_heads"
_MAMBA_HEADS = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
_MAMBA_HEAD_SIZES = ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "head_dim")


def config_json_of(config: HfConfig) -> str:
    """Return the twin's config. A vision tower keeps its sizes, since it never gets weights."""
    fields = config.to_dict()
    text_config = config.get_text_config()
    if text_config is config:
        return json.dumps(_text_twin(fields, text_config))
    towers = {name: fields.pop(name, None) for name in config.sub_configs}
    [text_name] = [name for name in towers if getattr(config, name) is text_config]
    towers[text_name] = _text_twin(towers[text_name], text_config)
    return json.dumps(_limited(fields, _LIMITS) | towers)


def _text_twin(fields: dict[str, Any], config: HfConfig) -> dict[str, Any]:
    first_layer = config.per_layer_config[0]
    heads = getattr(first_layer, "num_attention_heads", None) or max(first_layer.hidden_size // 16, 1)
    is_grouped = (getattr(first_layer, "num_key_value_heads", None) or heads) < heads
    own_heads = min(heads, 4 if is_grouped else 2)

    def narrowed(size: int) -> int:
        return size // heads * own_heads if size % heads == 0 else min(size, 64)

    twin: dict[str, Any] = _limited(fields, _LIMITS | {_HEADS: own_heads, _KV_HEADS: 2 if own_heads % 2 == 0 else 1})
    twin |= {name: narrowed(size) for name, size in fields.items() if re.fullmatch(_HIDDEN_SIZES, name) and size}
    if key_heads := fields.get("linear_num_key_heads"):
        sharers = min(fields["linear_num_value_heads"] // key_heads, 2)
        twin["linear_num_value_heads"] = twin["linear_num_key_heads"] * sharers
    return twin | _mamba_sizes(twin)


def _mamba_sizes(twin: dict[str, Any]) -> dict[str, int]:
    """Return the sizes of four Mamba-2 heads that fill the twin's width, if it has any."""
    heads_name = next((name for name in _MAMBA_HEADS if name in twin), None)
    size_name = next((name for name in _MAMBA_HEAD_SIZES if name in twin), None)
    if not (heads_name and size_name):
        return {}
    width = int(twin.get("mamba_expand", twin.get("expand", 1)) * twin["hidden_size"])
    sizes = {heads_name: 4, size_name: width // 4}
    return sizes | {"mamba_d_ssm": width} if twin.get("mamba_d_ssm") else sizes


def _limited(value: Any, limits: dict[str, int], name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _limited(item, limits, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_limited(item, limits, name) for item in value]
    if value and re.fullmatch(_MULTIPLIERS, name):
        return type(value)(min(max(value, _LEAST_MULTIPLIER), _MOST_MULTIPLIER))
    if type(value) is not int:
        return value
    return min([value, *(limit for pattern, limit in limits.items() if re.fullmatch(pattern, name))])


def eager_net(config_json: str, unused: tuple[str, ...], seed: int) -> Net:
    """Return the model as transformers alone runs it, in float32. No norm, gate or sink has its neutral value."""
    net = skeleton.build(config_json, attention="eager", experts="eager")
    skeleton.remove(net, unused)
    generator = torch.Generator().manual_seed(seed)
    for module in net.modules():
        for name, unread in skeleton.saved_tensors(module).items():
            tensor = torch.randn(unread.shape, generator=generator)
            if not unread.is_floating_point():
                tensor = torch.zeros_like(unread, device="cpu")
            elif tensor.dim() > 1 and not isinstance(module, torch.nn.Embedding):
                tensor *= tensor.shape[-1] ** -0.5
            elif name == "layer_scalar":  # far below 1, each layer would drown the residual and multiply the rounding
                tensor = 0.02 * tensor + 0.9
            elif tensor.dim() < 2:
                tensor = 0.1 * tensor + (0.0 if "bias" in name else 0.4)
            skeleton.set_tensor(module, name, tensor)
    _soften_attention(net)
    for target, source in net.get_expanded_tied_weights_keys(all_submodels=True).items():
        path, _, name = target.rpartition(".")
        skeleton.set_tensor(net.get_submodule(path), name, net.state_dict()[source])
    return net


def _soften_attention(net: Net) -> None:
    """Shrink the queries of layers that do not scale their scores down, as training does in Gemma 4.

    Left as they are, such layers each multiply the rounding error, and a deep twin fails the proof by that alone.
    """
    for module in net.modules():
        query_weight = getattr(getattr(module, "q_norm", None), "weight", None)
        if query_weight is not None and getattr(module, "scaling", None) == 1:
            query_weight *= len(query_weight) ** -0.25
