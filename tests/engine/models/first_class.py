"""A tiny checkpoint of each first-class family, with every mechanism on, in the layout that its publisher uses."""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCABULARY = 300
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GROUPED_EXPERTS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED_EXPERTS |= {"moe_intermediate_size": 64, "routed_scaling_factor": 2.5}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "head_dim": 8}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "head_dim": 16,
    "per_layer_config": {index: {"head_dim": 512, "num_key_value_heads": 1} for index in (1, 3)},
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "final_logit_softcapping": 5.0,
}
# Each family's text settings, and those of its vision tower if it is published with one.
FAMILIES = {
    "qwen3_5": (DELTA_NET, QWEN_TOWER),
    "qwen3_5_moe": (DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64}, QWEN_TOWER),
    "qwen3_next": (DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64}, None),
    "qwen3_moe": (EXPERTS | {"head_dim": 32, "norm_topk_prob": True}, None),
    "gpt_oss": (
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "head_dim": 16}
        | {"sliding_window": 20, "rope_parameters": YARN | {"truncate": False}},
        None,
    ),
    "gemma4": (GEMMA_4, TOWER | {"num_key_value_heads": 1, "position_embedding_size": 8}),
    "mistral3": (
        {"model_type": "ministral3", "head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
        TOWER | {"image_size": 28},
    ),
    "mixtral": ({"num_local_experts": 4}, None),
    "glm4_moe": (GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True, "num_nextn_predict_layers": 1}, None),
    "deepseek_v3": (
        GROUPED_EXPERTS
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 64, "kv_lora_rank": 32}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16, "num_nextn_predict_layers": 1}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        None,
    ),
    "nemotron_h": (
        GROUPED_EXPERTS
        | {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "head_dim": 16, "chunk_size": 16}
        | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 16, "n_groups": 2}
        | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
        None,
    ),
    "granite": ({"logits_scaling": 0.7, "embedding_multiplier": 3.0, "attention_multiplier": 0.2}, None),
    "granitemoe": ({"num_local_experts": 4, "residual_multiplier": 0.5, "tie_word_embeddings": True}, None),
    "granitemoehybrid": (
        {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 64}
        | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16, "position_embedding_type": "nope"},
        None,
    ),
}
SAMPLE = ("qwen3_5_moe", "gpt_oss", "gemma4", "deepseek_v3", "nemotron_h")  # together they have every mechanism
# Tensors for speculative decoding, which publishers include and transformers does not write.
DRAFT_TENSORS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), "mtp.fc.weight"),
    **dict.fromkeys(("glm4_moe", "deepseek_v3"), "model.layers.2.eh_proj.weight"),
}


def save(folder, family):
    text, tower = copy.deepcopy(FAMILIES[family])
    if tower:
        config = AutoConfig.for_model(family, text_config=SIZES | text, vision_config=tower)
    else:
        config = AutoConfig.for_model(family, **SIZES | text)
    torch.manual_seed(0)
    net = (AutoModelForImageTextToText if tower else AutoModelForCausalLM).from_config(config)
    for name, tensor in net.state_dict().items():  # norms, gates and sinks of 0 or 1 would hide a mistake
        is_factor = tensor.dim() < 2 and "bias" not in name
        tensor.normal_(0.6 if is_factor else 0.0, 0.2)
    net.save_pretrained(folder)
    if name := DRAFT_TENSORS.get(family):
        file = folder / "model.safetensors"
        save_file(load_file(file) | {name: torch.ones(4, 4)}, file, {"format": "pt"})
    return folder


class Reference:
    """Eager transformers in float32, which runs the whole sequence again for each token."""

    def __init__(self, folder):
        has_tower = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
        self.net = (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )

    @torch.inference_mode()
    def logprobs(self, ids):
        return self.net(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)

    def scores(self, ids):
        return self.logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()

    def assert_greedy(self, prompt, answer):
        assert answer
        assert self.logprobs(prompt + answer)[len(prompt) - 1 : -1].argmax(-1).tolist() == answer
