"""Writes a Llama checkpoint that recites a tool round: `python -m tests.clients.reciter FOLDER`, in Mainstay's venv.

Its weights are set, not trained. Each token's embedding is a dimension of its own, and the output matrix names the
token that comes next. An attention head for each *cue* tells whether that word is anywhere in the prompt, and the cues
choose among the scripts. So it answers only once the tool's result has reached it.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.handler.tools.families import EOS, byte_tokenizer

TURN = "<|assistant|>"
ROLES = ["<|system|>", "<|user|>", "<|tool|>", TURN]
TEMPLATE = (
    "{% if tools %}<|system|>{{ tools | tojson }}<eos>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for call in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<eos>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
RESULT = "overcast"  # a word of the tool's result
OUTPUT_TOOL = "final_result"  # through which pydantic-ai takes a structured answer
CUES = [RESULT, OUTPUT_TOOL]

HIDDEN = 320
HEAD = 64
NEXT = 300  # the logit of a token that follows another in some script
CUE = 100


def call(name, *arguments):
    # A grammar forces the tokenizer's own tokens where it leaves no choice, so these end where choices begin.
    return ["<tool_call>", '\n{"name": "', name, '", "arguments": ', *arguments, "}\n", "</tool_call>"]


JSON_ANSWER = '{"city": "Brest", "degrees": 17}'
OUTPUT_ARGUMENTS = '{"city": "Brest", "degrees":'
# The turns that it can write. None has a token twice.
SCRIPTS = [
    call("get_weather", '{"city":', ' "Br', 'est"}'),
    ["It is", " 17 degrees", " in Brest."],
    [JSON_ANSWER],
    call(OUTPUT_TOOL, OUTPUT_ARGUMENTS, " 17}"),
]
# Where the scripts part, a token's logit is lower by its handicap, and higher by `CUE` for each of its cues there is.
FORKS = {
    "<tool_call>": (0, [OUTPUT_TOOL]),
    "It is": (50, [RESULT]),
    JSON_ANSWER: (75, [RESULT]),  # so it comes only where a grammar forbids the words
    OUTPUT_TOOL: (150, [RESULT, OUTPUT_TOOL]),
    OUTPUT_ARGUMENTS: (150, [RESULT, OUTPUT_TOOL]),
}


def output_matrix(ids, cue_dimensions):
    matrix = np.zeros((len(ids), HIDDEN), np.float32)
    for script in SCRIPTS:
        for token, follower in pairwise([TURN, *script, EOS]):
            handicap, cues = FORKS.get(follower, (0, []))
            matrix[ids[follower], ids[token]] = NEXT - handicap
            matrix[ids[follower], [cue_dimensions[cue] for cue in cues]] = CUE
    return matrix * 2 / HIDDEN**0.5  # the last norm multiplies by half of that root, or more


def weights(ids):
    always = len(ids)  # a dimension that every token has
    cue_dimensions = {cue: always + 1 + number for number, cue in enumerate(CUES)}
    embedding = np.eye(len(ids), HIDDEN, dtype=np.float32)
    embedding[:, always] = 1
    normed = (HIDDEN / 2) ** 0.5  # what the first norm makes of each 1 there
    query, key, value, out = np.zeros((4, HIDDEN, HIDDEN), np.float32)
    for head, cue in enumerate(CUES):
        unrotated = head * HEAD + HEAD // 2 - 1  # RoPE turns this one the least
        query[unrotated, always] = key[unrotated, ids[cue]] = 1.5
        value[head * HEAD, ids[cue]] = 1 / normed
        out[cue_dimensions[cue], head * HEAD] = 1
    layer = {
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": out,
        "mlp.gate_proj": np.zeros((HEAD, HIDDEN), np.float32),
        "mlp.up_proj": np.zeros((HEAD, HIDDEN), np.float32),
        "mlp.down_proj": np.zeros((HIDDEN, HEAD), np.float32),
        "input_layernorm": np.ones(HIDDEN, np.float32),
        "post_attention_layernorm": np.ones(HIDDEN, np.float32),
    }
    return {f"model.layers.0.{name}.weight": tensor for name, tensor in layer.items()} | {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": np.ones(HIDDEN, np.float32),
        "lm_head.weight": output_matrix(ids, cue_dimensions),
    }


def save(folder):
    tokenizer = byte_tokenizer(ROLES)
    tokenizer.add_tokens([RESULT, *dict.fromkeys(token for script in SCRIPTS for token in script)])
    ids = tokenizer.get_vocab()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(ids),
        "hidden_size": HIDDEN,
        "intermediate_size": HEAD,
        "num_hidden_layers": 1,
        "num_attention_heads": HIDDEN // HEAD,
        "max_position_embeddings": 32768,
        "rope_theta": 1e9,
        "eos_token_id": ids[EOS],
        "tie_word_embeddings": False,
    }
    tokenizer_config = {"tokenizer_class": "TokenizersBackend", "eos_token": EOS, "chat_template": TEMPLATE}
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights(ids), folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    save(Path(sys.argv[1]))
