"""What a checkpoint says of its templates, of the end of a turn and of sampling."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models

from mainstay.engine.checkpoint import hf_config
from mainstay.engine.checkpoint.gguf import tokenizer as gguf_tokenizer
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoint.test_sources import lay

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>"]
ORDINARY = ["</answer>", "<|eot|>"]
TOKENS = ["a", *SPECIAL, *ORDINARY]


def each_message(text, ending=""):
    return "{% for m in messages %}" + text + "{% endfor %}" + ending


CHATML = each_message("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n")


def info_of(folder, template=CHATML, files=()):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.add_tokens([AddedToken(text, special=text in SPECIAL) for text in TOKENS[1:]])
    own = {
        "config.json": '{"model_type": "llama", "eos_token_id": 1}',
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"eos_token": "<|endoftext|>", "chat_template": template}),
    }
    lay(folder, own | dict(files))
    return hf_config.read_tokenizer(ModelLocation(folder), hf_config.read_config(folder))[1]


@pytest.mark.parametrize(
    ("template", "added"),
    [
        (CHATML, {"<|im_end|>"}),
        (each_message("{{ m.content }} <|im_end|>\n", "{{ eos_token }}"), {"<|im_end|>"}),
        (each_message("{{ m.content }}{% if not loop.last %}<|im_end|>{% endif %}"), {"<|im_end|>"}),
        (each_message("{% if m.role == 'user' %}<|user|>{% endif %}{{ m.content }}"), {"<|user|>"}),
        (each_message("{{ m.content }}<|eot|>"), {"<|eot|>"}),
        ([{"name": "tool_use", "template": CHATML}], {"<|im_end|>"}),
        (each_message("<|im_start|>{{ m.content }}{{ eos_token }}"), set()),
        (each_message("{{ m.content }}</answer>{{ eos_token }}"), set()),
        (each_message("{{ m.reasoning_content }}<|im_end|>{{ m.content }}<|im_end|>"), set()),  # it ends a thought too
        (each_message("{{ m.role }}: {{ m.content }}\n"), set()),
        ("{{ raise_exception('no') }}", set()),
        (None, set()),
    ],
)
def test_a_turn_ends_with_the_token_that_the_template_writes(tmp_path, template, added):
    assert {TOKENS[id] for id in info_of(tmp_path, template).eos_ids} == {"<|endoftext|>", *added}


@pytest.mark.parametrize(
    ("ending", "markers"),
    [
        ("<|end_of_turn|>\n", ("<|end_of_turn|>",)),
        ("\n<end_of_turn>{{ eos_token }}", ("<end_of_turn>",)),
        (" [END]", ("[END]",)),
        ("</s>", ("</s>",)),
        ("</reply>{{ eos_token }}", ()),
        ("<|im_end|>", ()),
        ("\nUser: ", ()),
    ],
)
def test_a_marker_that_is_no_token_is_noted(tmp_path, ending, markers):
    assert info_of(tmp_path, each_message("{{ m.content }}" + ending)).end_markers == markers


def test_a_gguf_has_its_templates_end_and_its_sampling():
    given = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "</s>", "<|done|>"], "token_type": [1, 3, 3]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (given | {"merges": [], "eos_token_id": 1}).items()}
    metadata |= {"tokenizer.chat_template": each_message("{{ m.content }}<|done|>"), "general.sampling.temp": 0.5}
    _, info = gguf_tokenizer.read(metadata, 3)
    assert (info.eos_ids, info.sampling) == ({1, 2}, {"temperature": 0.5})


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("<|channel|>final<|message|>{{ m.content }}<|end|>", {"<|return|>", "<|call|>"}),
        ("{{ m.content }}<|end|>", {"<|end|>"}),
        ("{{ m.content }}<turn|>{{ '<|tool_response>' if m.tool_calls }}", {"<|end|>", "<turn|>", "<|tool_response>"}),
        ("{{ '<|observation|>' if m.role == 'tool' }}{{ m.content }}", {"<|end|>", "<|observation|>"}),
    ],
    ids=["harmony", "phi", "gemma4", "glm"],
)
def test_a_gguf_s_turn_also_ends_after_calls_and_never_between_harmony_s_messages(template, wanted):
    tokens = ["a", "</s>", "<|end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|observation|>"]
    given = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": [1] + 7 * [3], "eos_token_id": 1}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (given | {"merges": []}).items()}
    _, info = gguf_tokenizer.read(metadata | {"tokenizer.chat_template": each_message(template)}, len(tokens))
    assert {tokens[id] for id in info.eos_ids} == {"</s>", *wanted}


@pytest.mark.parametrize(("own", "expected"), [(None, CHATML), ("own", "own")])
def test_the_processors_template_serves_if_the_tokenizer_has_none(tmp_path, own, expected):
    files = {"chat_template.json": json.dumps({"chat_template": CHATML})}
    assert info_of(tmp_path, own, files).chat_template == expected


def test_a_template_for_tools_does_not_displace_the_configs_own(tmp_path):
    info = info_of(tmp_path, files={"additional_chat_templates/tool_use.jinja": "tools"})
    assert (info.chat_template, info.tool_template) == (CHATML, "tools")


@pytest.mark.parametrize(
    ("saved", "sampling"),
    [
        ({"top_k": 1, "max_new_tokens": 5, "max_length": 20}, {"top_k": 1}),
        ({"do_sample": False, "temperature": 0.6, "top_p": None}, {"temperature": 0.6}),
        ({"temperature": 0, "top_k": 20.0, "min_p": "0.1"}, {"temperature": 0, "top_k": 20, "min_p": 0.1}),
        ({"typical_p": 0.9}, {"typical_p": 0.9}),
        ({"top_k": -1, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"temperature": "hot", "top_k": 1.5, "top_p": 95, "min_p": [], "repetition_penalty": 0}, {}),
        ({"temperature": float("nan"), "top_k": 10**30, "top_p": True, "repetition_penalty": float("inf")}, {}),
    ],
    ids=str,
)
def test_the_sampling_defaults_are_those_that_can_be_sampled_with(tmp_path, saved, sampling):
    assert info_of(tmp_path, files={"generation_config.json": json.dumps(saved)}).sampling == sampling


@pytest.mark.parametrize("text", ["{", "[]", '{"eos_token_id": "</s>"}'])
def test_a_generation_config_that_cannot_be_read_is_named(tmp_path, text):
    with pytest.raises(StartError, match=r"generation_config\.json cannot be read"):
        info_of(tmp_path, files={"generation_config.json": text})


@pytest.mark.parametrize(("saved", "greedy"), [({"do_sample": False}, True), ({"do_sample": True}, False), ({}, False)])
def test_a_checkpoint_is_greedy_only_if_it_says_so(tmp_path, saved, greedy):
    assert info_of(tmp_path, files={"generation_config.json": json.dumps(saved)}).greedy == greedy
