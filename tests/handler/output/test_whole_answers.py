"""A constrained answer is not cut as a loop, and one that ends as `stop` fits its constraint."""

import json

import pytest

from mainstay.engine.protocol.messages import Token
from mainstay.handler.errors import ConstraintMissed, Invalid
from mainstay.handler.output.processor import OutputProcessor
from mainstay.handler.output.schema_check import check_output
from tests.handler.input_pipeline import InputPipeline

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
ZEROS = {"type": "array", "items": {"const": 0}, "minItems": 300}
END = "<|im_end|>"


def offered(schema, **more):
    return CHAT | {"tools": [{"function": {"name": "f", "parameters": schema, **more}}]}


def call(arguments):
    return f'<tool_call>[{{"name": "f", "arguments": {arguments}}}]</tool_call>'


@pytest.fixture(scope="module")
def pipeline(tokenizer):
    return InputPipeline(tokenizer)


def written(pipeline, body, text):
    request = pipeline.first(body)
    processor = OutputProcessor(request, pipeline.tokenizer, "auto")
    for id in pipeline.tokenizer.encode(text + END):
        if processor.add(Token(0, 0, id)).finish_reason:
            break
    if processor.needs_check:
        check_output(request.schemas, processor.parts, lambda: False)
    return processor


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (CHAT | {"guided_json": ZEROS}, json.dumps([0] * 300)),
        ({"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "0{600}"}}}, "0" * 600),
        (offered({"type": "object"}) | {"tool_choice": "required"}, call(json.dumps({"a": [0] * 300}))),
        (offered({"type": "object"}), call(json.dumps({"a": [0] * 300}))),
        (CHAT | {"min_tokens": 600}, "0" * 600),
    ],
    ids=["schema", "regex", "forced", "call", "min_tokens"],
)
def test_a_cycle_that_was_asked_for_is_not_cut(pipeline, body, text):
    answer = written(pipeline, body, text)
    assert (answer.text, answer.finish_reason) == (text, "eos_token")


@pytest.mark.parametrize("body", [offered({}, strict=True), CHAT | {"min_tokens": 10}], ids=["prose", "min_tokens"])
def test_a_cycle_that_nothing_asked_for_is_still_cut(pipeline, body):
    assert written(pipeline, body, "0" * 600).finish_reason == "length"


@pytest.mark.parametrize(
    ("stop", "unfinished"),
    [({"stop": "}"}, True), ({"stop": "}", "include_stop_str_in_output": True}, False), ({"stop": "z"}, False)],
)
def test_a_stop_string_inside_a_constrained_answer_leaves_it_unfinished(pipeline, stop, unfinished):
    assert written(pipeline, CHAT | {"guided_json": {"type": "object"}} | stop, '{"a": 1}').cut_short == unfinished


def test_an_unfinished_answer_does_not_end_as_stop(server, tokenizer):
    def ending(**keys):
        [choice] = server.call("/v1/completions", {"prompt": "a"} | keys).json["choices"]
        return choice["text"], choice["finish_reason"]

    assert ending(guided_regex="123", stop="2") == ("1", "length")
    assert ending(guided_regex="123", stop_token_ids=tokenizer.encode("2")) == ("1", "length")
    assert ending(guided_regex="1|123", stop="2", min_tokens=2) == ("1", "stop")


def test_a_key_written_twice_does_not_count_twice(pipeline):
    schema = {"type": "object", "minProperties": 2}
    for body, text in ((CHAT | {"guided_json": schema}, str), (offered(schema, strict=True), call)):
        assert written(pipeline, body, text('{"a": 1, "a": 2, "b": 3}')).finish_reason == "eos_token"
        with pytest.raises(ConstraintMissed, match="`minProperties`"):
            written(pipeline, body, text('{"a": 1, "a": 2}'))


@pytest.mark.parametrize("count", [2000, 10_000])
def test_the_engine_follows_as_many_choices_as_are_allowed(server, count):
    choices = [f"label {each}" for each in range(count)]
    [choice] = server.call("/v1/completions", {"prompt": "a", "guided_choice": choices}).json["choices"]
    assert (choice["text"] in choices, choice["finish_reason"]) == (True, "stop")


def test_the_engine_follows_the_largest_object_that_is_allowed(server):
    inner = {"type": "object", "properties": {f"key {each}": {"type": "string"} for each in range(1000)}}
    schema = {"type": "object", "properties": {"inner": inner}, "required": ["inner"]}
    reply = server.call("/v1/completions", {"prompt": "a", "guided_json": schema, "max_tokens": 40})
    assert reply.status == 200, reply.body
    assert reply.json["choices"][0]["text"].startswith('{"inner"')


def test_a_choice_may_be_empty_or_the_start_of_another(pipeline):
    accepts = pipeline.first({"prompt": "a", "guided_choice": ["", "ab", "abc"], "stop": "z"}).accepts
    assert [each for each in ("", "a", "ab", "abc", "abcd") if accepts(each)] == ["", "ab", "abc"]


def test_a_reply_s_size_is_limited_whether_or_not_the_caller_names_one(pipeline):
    greedy = CHAT | {"n": 128, "logprobs": True, "top_logprobs": 20}
    with pytest.raises(Invalid, match="`max_tokens` must be <= 390 for 128 answers"):
        pipeline.all(greedy | {"max_tokens": 8000})
    assert {valid.max_new_tokens for valid in pipeline.all(greedy) + pipeline.all(greedy | {"max_tokens": 390})} == {
        390
    }
    with pytest.raises(Invalid, match="`prompt` can have up to 2000000 tokens"):
        pipeline.all({"prompt": [9] * 20_000, "n": 128, "echo": True})
