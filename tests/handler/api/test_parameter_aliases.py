"""What a caller asks for, in any server's words and in either place, is honoured or refused by name."""

import re

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import TokenizersBackend

from mainstay.engine.checkpoint.generation_config import sampling_defaults
from mainstay.handler.api.parameter_aliases import HARMLESS
from mainstay.handler.errors import Invalid
from tests import ROOT
from tests.handler.input_pipeline import InputPipeline
from tests.handler.output.test_whole_answers import written

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
SCHEMA = {"type": "object", "required": ["tide"]}


@pytest.fixture(scope="module")
def pipeline(tokenizer):
    return InputPipeline(tokenizer)


@pytest.fixture(params=["inputs", "prompt", "messages"])
def bodies(request):
    start = CHAT if request.param == "messages" else {request.param: "Hi there"}
    return lambda keys: [start | keys, start | {"parameters": keys}]


@pytest.mark.parametrize(
    ("keys", "value", "honoured"),
    [
        ("max_tokens max_new_tokens max_completion_tokens n_predict", 7, lambda valid: valid.max_new_tokens == 7),
        ("min_tokens min_new_tokens", 3, lambda valid: valid.params.min_new_tokens == 3),
        ("stop stop_sequences", ["ebb"], lambda valid: valid.params.stop == ("ebb",)),
        ("stop_token_ids eos_token_id", [9], lambda valid: 9 in valid.stop_ids),
        ("eos_token_id", 9, lambda valid: 9 in valid.stop_ids),
        ("truncate truncate_prompt_tokens", 1, lambda valid: len(valid.prompt_ids) == 1),
        ("repetition_penalty repeat_penalty", 1.5, lambda valid: valid.sampling.repetition_penalty == 1.5),
        ("temperature", 0.5, lambda valid: valid.sampling.temperature == 0.5),
        ("do_sample", False, lambda valid: valid.sampling.temperature == 0),
        ("logit_bias", {"9": 2}, lambda valid: valid.params.bias == {9: 2}),
        ("json_schema guided_json", SCHEMA, lambda valid: "tide" in valid.params.grammar),
        ("grammar response_format", {"type": "json", "value": SCHEMA}, lambda valid: "tide" in valid.params.grammar),
        ("skip_special_tokens", False, lambda valid: valid.params.show_special_tokens),
        ("include_stop_str_in_output", False, lambda valid: not valid.params.keep_stop),
    ],
    ids=lambda each: each.split()[0] if isinstance(each, str) else "",
)
def test_a_wish_is_honoured_under_each_of_its_names(pipeline, bodies, keys, value, honoured):
    for key in keys.split():
        for body in bodies({key: value}):
            assert honoured(pipeline.first(body)), body


def test_a_wish_that_cannot_be_honoured_is_refused_by_name(pipeline, bodies):
    wishes = {"grammar": 'root ::= "a"', "mirostat": 2, "dry_multiplier": 0.8, "num_beams": 4}
    wishes |= {"lora": [{"id": 0}], "no_repeat_ngram_size": 3, "watermark": True, "thinking_token_budget": 0}
    for key, value in wishes.items():
        for body in bodies({key: value}):
            with pytest.raises(Invalid, match=f"`{key}` is not supported"):
                pipeline.first(body)


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"inputs": "a", "parameters": {"n": 2}}, "n"),
        ({"inputs": "a", "tools": [{}]}, "tools"),
        ({"prompt": "a", "enable_thinking": False}, "enable_thinking"),
        (CHAT | {"parameters": {"return_full_text": True}}, "return_full_text"),
        (CHAT | {"max_tokens": 1, "parameters": {"max_new_tokens": 2}}, "parameters.max_new_tokens"),
        (CHAT | {"repeat_penalty": 1.3, "repeat_last_n": 64}, "repeat_last_n"),
        ({"inputs": "a", "parameters": {"repeat_last_n": 64, "presence_penalty": 1}}, "repeat_last_n"),
        (CHAT | {"tools": [{"function": {"name": "f"}}], "parse_tool_calls": False}, "parse_tool_calls"),
        (CHAT | {"inputs": "a"}, "messages"),
        (CHAT | {"prompt": "a"}, "prompt"),
        (CHAT | {"max_completion_tokens": 1, "n_predict": 2}, "n_predict"),
        (CHAT | {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
    ],
)
def test_another_dialect_s_wish_or_two_that_differ_are_refused(pipeline, body, key):
    with pytest.raises(Invalid, match=f"`{key}`"):
        pipeline.first(body)


def test_a_key_that_tunes_another_is_taken_where_it_can_be_honoured(pipeline, bodies):
    def penalties(**keys):
        return {pipeline.first(body).sampling.repetition_penalty for body in bodies(keys)}

    assert penalties(repeat_last_n=0) == penalties(repeat_last_n=256, parse_tool_calls=False) == {1}
    assert penalties(repeat_last_n=0, repeat_penalty=1.3) == {1}
    assert penalties(repeat_last_n=-1, repeat_penalty=1.3) == {1.3}


@pytest.mark.parametrize("start", [{"inputs": "a"}, {"prompt": "a"}, CHAT])
def test_stream_is_read_in_parameters_where_the_top_level_is_silent(front, start):
    body = start | {"parameters": {"stream": True, "max_new_tokens": 2}}
    assert front.call("/invocations", body).body.startswith(b"data: ")
    reply = front.call("/invocations", body | {"stream": False})
    assert (reply.status, reply.body.startswith(b"data: ")) == (200, False)


def test_special_tokens_are_joined_on_request():
    backend = Tokenizer(models.BPE({"a": 0, "▁": 1}, []))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    backend.add_special_tokens([AddedToken("<x>", normalized=True)])
    pipeline = InputPipeline(TokenizersBackend(tokenizer_object=backend, eos_token="<|im_end|>"))
    body = {"prompt": "a", "skip_special_tokens": False}
    assert written(pipeline, body, "<x> <x>").text == " <x> <x>"
    assert written(pipeline, body | {"spaces_between_special_tokens": False}, "<x> <x>").text == " <x><x>"


def test_stops_under_two_names_all_count(pipeline):
    assert pipeline.first(CHAT | {"stop": "a", "parameters": {"stop_sequences": ["b"]}}).params.stop == ("a", "b")
    assert pipeline.first(CHAT | {"stop": list("abc"), "stop_sequences": list("cba")}).params.stop == ("a", "b", "c")


def test_the_defaults_that_other_servers_clients_send_ask_for_nothing(pipeline, bodies):
    llama = {"n_predict": -1, "grammar": "", "logit_bias": [], "mirostat": 0, "mirostat_tau": 5, "repeat_last_n": 64}
    llama |= {"dry_multiplier": 0.0, "dry_base": 1.75, "xtc_probability": 0, "cache_prompt": True, "n_probs": 0}
    vllm = {"n": 1, "best_of": 1, "length_penalty": 1.0, "early_stopping": False, "bad_words": [], "echo": False}
    lmi = {"num_beams": 1, "details": False, "stop_sequences": None, "watermark": False, "repeat_penalty": 1.0}
    for full, plain in zip(bodies(llama | vllm | lmi), bodies({}), strict=True):
        assert pipeline.first(full).params == pipeline.first(plain).params


def test_enable_thinking_reaches_the_template(smol, tokenizer):
    thinker = type(tokenizer).from_pretrained(smol, chat_template="{{ enable_thinking }}")
    assert InputPipeline(thinker).first(CHAT | {"enable_thinking": False}).params.prompt == "False"


def test_the_manual_names_each_key_that_may_be_refused():
    page = (ROOT / "docs/api.md").read_text()
    assert HARMLESS.keys() <= set(re.findall(r"`(\w+)`", page.partition("## Not supported")[2].partition("\n## ")[0]))


def test_the_checkpoint_s_sampling_fills_in_on_openai_s_routes(tokenizer):
    pipeline = InputPipeline(
        tokenizer, sampling_defaults({"temperature": 0.6, "top_k": 1, "repetition_penalty": 1.1, "top_p": 0})
    )

    def chosen(body):
        sampling = pipeline.first(body).sampling
        return sampling.temperature, sampling.top_k, sampling.repetition_penalty, sampling.top_p

    assert chosen(CHAT) == chosen({"prompt": "a"}) == (0.6, 1, 1.1, 1)
    assert chosen(CHAT | {"temperature": 0, "top_k": -1}) == (0, 0, 1.1, 1)
    assert chosen({"inputs": "a"}) == (1, 0, 1, 1)
    pipeline.settings.checkpoint_sampling = False
    assert chosen(CHAT) == (1, 0, 1, 1)


def test_a_greedy_checkpoint_samples_only_when_a_request_asks(tokenizer):
    pipeline = InputPipeline(tokenizer, {"temperature": 0.6, "typical_p": 0.9}, {"greedy": True})
    assert (
        pipeline.first(CHAT).sampling.temperature
        == pipeline.first({"prompt": "a", "seed": 1}).sampling.temperature
        == 0
    )
    for keys in ({"do_sample": True}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1}):
        sampling = pipeline.first(CHAT | keys).sampling
        assert (sampling.temperature, sampling.typical_p) == (0.6, 0.9)
    pipeline.settings.checkpoint_sampling = False
    assert pipeline.first(CHAT).sampling.temperature == 1
