"""What a caller asks for, in any server's words and in either place, is honoured or refused by name."""

import re

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import TokenizersBackend

from mainstay.engine.checkpoint.generation_config import sampling_defaults
from mainstay.handler.api.parameter_aliases import HARMLESS
from mainstay.handler.errors import Invalid
from tests import ROOT
from tests.handler.asking import Desk
from tests.handler.output.test_whole_answers import written

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
SCHEMA = {"type": "object", "required": ["tide"]}


@pytest.fixture(scope="module")
def desk(tokenizer):
    return Desk(tokenizer)


@pytest.fixture(params=["inputs", "prompt", "messages"])
def bodies(request):
    start = CHAT if request.param == "messages" else {request.param: "Hi there"}
    return lambda keys: [start | keys, start | {"parameters": keys}]


@pytest.mark.parametrize(
    ("keys", "value", "honoured"),
    [
        ("max_tokens max_new_tokens max_completion_tokens n_predict", 7, lambda job: job.max_new_tokens == 7),
        ("min_tokens min_new_tokens", 3, lambda job: job.ask.min_new_tokens == 3),
        ("stop stop_sequences", ["ebb"], lambda job: job.ask.stop == ("ebb",)),
        ("stop_token_ids eos_token_id", [9], lambda job: 9 in job.stop_ids),
        ("eos_token_id", 9, lambda job: 9 in job.stop_ids),
        ("truncate truncate_prompt_tokens", 1, lambda job: len(job.prompt_ids) == 1),
        ("repetition_penalty repeat_penalty", 1.5, lambda job: job.sampling.repetition_penalty == 1.5),
        ("temperature", 0.5, lambda job: job.sampling.temperature == 0.5),
        ("do_sample", False, lambda job: job.sampling.temperature == 0),
        ("logit_bias", {"9": 2}, lambda job: job.ask.bias == {9: 2}),
        ("json_schema guided_json", SCHEMA, lambda job: "tide" in job.ask.grammar),
        ("grammar response_format", {"type": "json", "value": SCHEMA}, lambda job: "tide" in job.ask.grammar),
        ("skip_special_tokens", False, lambda job: job.ask.show_special_tokens),
        ("include_stop_str_in_output", False, lambda job: not job.ask.keep_stop),
    ],
    ids=lambda each: each.split()[0] if isinstance(each, str) else "",
)
def test_a_wish_is_honoured_under_each_of_its_names(desk, bodies, keys, value, honoured):
    for key in keys.split():
        for body in bodies({key: value}):
            assert honoured(desk.job(body)), body


def test_a_wish_that_cannot_be_honoured_is_refused_by_name(desk, bodies):
    wishes = {"grammar": 'root ::= "a"', "mirostat": 2, "dry_multiplier": 0.8, "num_beams": 4, "adapters": ["a"]}
    wishes |= {"lora": [{"id": 0}], "no_repeat_ngram_size": 3, "watermark": True, "thinking_token_budget": 0}
    for key, value in wishes.items():
        for body in bodies({key: value}):
            with pytest.raises(Invalid, match=f"`{key}` is not supported"):
                desk.job(body)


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
def test_another_dialect_s_wish_or_two_that_differ_are_refused(desk, body, key):
    with pytest.raises(Invalid, match=f"`{key}`"):
        desk.job(body)


def test_a_key_that_tunes_another_is_taken_where_it_can_be_honoured(desk, bodies):
    def penalties(**keys):
        return {desk.job(body).sampling.repetition_penalty for body in bodies(keys)}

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
    desk = Desk(TokenizersBackend(tokenizer_object=backend, eos_token="<|im_end|>"))
    body = {"prompt": "a", "skip_special_tokens": False}
    assert written(desk, body, "<x> <x>").text == " <x> <x>"
    assert written(desk, body | {"spaces_between_special_tokens": False}, "<x> <x>").text == " <x><x>"


def test_stops_under_two_names_all_count(desk):
    assert desk.job(CHAT | {"stop": "a", "parameters": {"stop_sequences": ["b"]}}).ask.stop == ("a", "b")
    assert desk.job(CHAT | {"stop": list("abc"), "stop_sequences": list("cba")}).ask.stop == ("a", "b", "c")


def test_the_defaults_that_other_servers_clients_send_ask_for_nothing(desk, bodies):
    llama = {"n_predict": -1, "grammar": "", "logit_bias": [], "mirostat": 0, "mirostat_tau": 5, "repeat_last_n": 64}
    llama |= {"dry_multiplier": 0.0, "dry_base": 1.75, "xtc_probability": 0, "cache_prompt": True, "n_probs": 0}
    vllm = {"n": 1, "best_of": 1, "length_penalty": 1.0, "early_stopping": False, "bad_words": [], "echo": False}
    lmi = {"num_beams": 1, "details": False, "stop_sequences": None, "watermark": False, "repeat_penalty": 1.0}
    for full, plain in zip(bodies(llama | vllm | lmi), bodies({}), strict=True):
        assert desk.job(full).ask == desk.job(plain).ask


def test_enable_thinking_reaches_the_template(smol, tokenizer):
    thinker = type(tokenizer).from_pretrained(smol, chat_template="{{ enable_thinking }}")
    assert Desk(thinker).job(CHAT | {"enable_thinking": False}).ask.prompt == "False"


def test_the_manual_names_each_key_that_may_be_refused():
    page = (ROOT / "docs/api.md").read_text()
    assert HARMLESS.keys() <= set(re.findall(r"`(\w+)`", page.partition("## Not supported")[2].partition("\n## ")[0]))


def test_the_checkpoint_s_sampling_fills_in_on_openai_s_routes(tokenizer):
    desk = Desk(tokenizer, sampling_defaults({"temperature": 0.6, "top_k": 1, "repetition_penalty": 1.1, "top_p": 0}))

    def chosen(body):
        sampling = desk.job(body).sampling
        return sampling.temperature, sampling.top_k, sampling.repetition_penalty, sampling.top_p

    assert chosen(CHAT) == chosen({"prompt": "a"}) == (0.6, 1, 1.1, 1)
    assert chosen(CHAT | {"temperature": 0, "top_k": -1}) == (0, 0, 1.1, 1)
    assert chosen({"inputs": "a"}) == (1, 0, 1, 1)
    desk.settings.checkpoint_sampling = False
    assert chosen(CHAT) == (1, 0, 1, 1)


def test_a_greedy_checkpoint_samples_only_when_a_request_asks(tokenizer):
    desk = Desk(tokenizer, {"temperature": 0.6, "typical_p": 0.9}, {"greedy": True})
    assert desk.job(CHAT).sampling.temperature == desk.job({"prompt": "a", "seed": 1}).sampling.temperature == 0
    for keys in ({"do_sample": True}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1}):
        sampling = desk.job(CHAT | keys).sampling
        assert (sampling.temperature, sampling.typical_p) == (0.6, 0.9)
    desk.settings.checkpoint_sampling = False
    assert desk.job(CHAT).sampling.temperature == 1
