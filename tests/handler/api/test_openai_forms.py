"""All that the openai SDK's request types allow is served, or refused by name where it cannot exist here."""

import json
from typing import get_args, get_type_hints

import pytest
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion
from openai.types.chat import completion_create_params as chat_create_params
from transformers import TokenizersBackend

from mainstay.handler.api.openai.chat import ChatBody
from mainstay.handler.api.openai.completion import CompletionBody
from mainstay.handler.errors import Invalid
from tests.handler.api.replies import reply_and_events
from tests.handler.input_pipeline import InputPipeline
from tests.handler.tools.families import EOS, byte_tokenizer

USER = {"role": "user", "content": "When?"}
CHAT = {"messages": [USER]}
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
SHELL = {"type": "custom", "custom": {"name": "shell", "description": "Runs a command"}}
END = "<|im_end|>"
# What only tunes OpenAI's own caches, speed, billing or records.
HINTS = {
    "prediction": {"type": "content", "content": "At noon"},
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "service_tier": "flex",
    "store": True,
    "verbosity": "low",
}
IMPOSSIBLE = {
    "audio": {"format": "wav", "voice": "alloy"},
    "modalities": ["text", "audio"],
    "moderation": {"model": "any"},
    "web_search_options": {},
}


@pytest.fixture(scope="module")
def pipeline(tokenizer):
    return InputPipeline(tokenizer)


def calls(*written):
    objects = [{"name": name, "arguments": arguments} for name, arguments in written]
    return f"<tool_call>{json.dumps(objects)}</tool_call>{END}"


def deltas(events, key):
    return [event["choices"][0]["delta"][key] for event in events if key in event["choices"][0]["delta"]]


def test_each_of_the_sdk_s_fields_is_read_or_refused_or_only_a_hint(pipeline):
    chat_fields = get_type_hints(chat_create_params.CompletionCreateParamsStreaming).keys()
    assert chat_fields - set(ChatBody.__struct_fields__) == {*HINTS, *IMPOSSIBLE, "functions", "function_call"}
    completion_fields = get_type_hints(completion_create_params.CompletionCreateParamsStreaming).keys()
    assert completion_fields <= set(CompletionBody.__struct_fields__)
    assert pipeline.first(CHAT | HINTS).params == pipeline.first(CHAT).params
    for key, value in IMPOSSIBLE.items():
        with pytest.raises(Invalid, match=f"`{key}` is not supported"):
            pipeline.first(CHAT | {key: value})


def test_the_ends_of_each_range_are_served(pipeline):
    effort_type = get_type_hints(chat_create_params.CompletionCreateParamsBase)["reasoning_effort"]
    bodies = [{"reasoning_effort": effort} for effort in get_args(get_args(effort_type)[0])]
    bodies += [{"temperature": 2, "n": 128, "logprobs": True, "top_logprobs": 20, "seed": -(2**63), "stop": ""}]
    bodies += [{"presence_penalty": -2, "frequency_penalty": 2, "stop": list("abcde"), "logit_bias": {"0": -100}}]
    bodies += [{"stream": True, "stream_options": {"include_obfuscation": False}}]
    assert all(pipeline.all(CHAT | body) for body in bodies)
    sampling = pipeline.first(CHAT | {"top_p": 0, "top_k": 5}).sampling
    assert (sampling.top_k, sampling.top_p) == (1, 1)


@pytest.mark.parametrize("types", [None, ["object"], ["object", "null"]])
def test_a_tool_s_type_may_be_null_or_a_list(pipeline, types):
    tool = {"function": TIDE | {"parameters": TIDE["parameters"] | {"type": types}}}
    for tool_choice in ("auto", "required"):
        assert list(pipeline.first(CHAT | {"tools": [tool], "tool_choice": tool_choice}).schemas) == ["tide"]


def test_more_prompts_than_slots_take_turns(front):
    body = {"prompt": [f"Tide {number}" for number in range(20)], "n": 2, "max_tokens": 2, "stop": list("uvxzq")}
    assert [choice["index"] for choice in front.call("/v1/completions", body).json["choices"]] == list(range(40))


@pytest.mark.parametrize(("choice", "reason"), [("auto", "function_call"), ({"name": "tide"}, "stop")])
def test_a_request_with_functions_gets_one_function_call(pipeline, choice, reason):
    body = CHAT | {"functions": [TIDE], "function_call": choice}
    reply, events = reply_and_events(pipeline, body, calls(("tide", {"port": "Brest"}), ("tide", {"port": "Cork"})))
    [answer] = ChatCompletion.model_validate(reply).choices
    call = answer.message.function_call
    assert (call.name, json.loads(call.arguments)) == ("tide", {"port": "Brest"})
    assert (answer.finish_reason, answer.message.tool_calls) == (reason, None)
    first, *rest = deltas(events, "function_call")
    assert (first["name"], "".join(delta["arguments"] for delta in rest)) == ("tide", call.arguments)
    assert (events[-1]["choices"][0]["finish_reason"], deltas(events, "tool_calls")) == (reason, [])


def said(**fields):
    return {"role": "assistant", **fields}


CALLED = {"name": "tide", "arguments": '{"port": "Brest"}'}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "noon"}


@pytest.mark.parametrize(
    ("rare", "usual"),
    [
        (
            [said(content=None, function_call=CALLED), {"role": "function", "name": "tide", "content": "noon"}],
            [said(tool_calls=[{"id": "1", "function": CALLED}]), RESULT],
        ),
        (
            [said(function_call=CALLED), {"role": "function", "name": "tide", "content": None}],
            [said(tool_calls=[{"id": "1", "function": CALLED}]), RESULT | {"content": ""}],
        ),
        (
            [said(tool_calls=[{"id": "1", "type": "custom", "custom": {"name": "shell", "input": "ls"}}]), RESULT],
            [said(tool_calls=[{"id": "1", "function": {"name": "shell", "arguments": '{"input": "ls"}'}}]), RESULT],
        ),
        ([said(content=None, refusal="No."), USER], [said(content="No."), USER]),
        ([said(content=[{"type": "refusal", "refusal": "No."}]), USER], [said(content="No."), USER]),
        ([said(content="No.", audio=None, function_call=None, refusal=None), USER], [said(content="No."), USER]),
    ],
)
def test_a_rare_form_of_history_gives_the_usual_one_s_prompt(pipeline, rare, usual):
    prompt = pipeline.first({"messages": [USER, *rare], "functions": [TIDE]}).prompt_ids
    assert prompt == pipeline.first({"messages": [USER, *usual], "tools": [{"function": TIDE}]}).prompt_ids


def test_a_custom_tool_gets_its_text_beside_a_function_s_arguments(pipeline):
    command = 'echo "é🦊"\n'
    written = calls(("shell", {"input": command}), ("tide", {"port": "Cork"}), ("shell", {"input": "ls"}))
    reply, events = reply_and_events(pipeline, CHAT | {"tools": [SHELL, {"function": TIDE}]}, written)
    first, second, third = ChatCompletion.model_validate(reply).choices[0].message.tool_calls
    assert (first.custom.input, second.function.arguments, third.custom.input) == (command, '{"port": "Cork"}', "ls")
    custom = [(call["index"], call["custom"]) for [call] in deltas(events, "tool_calls") if "custom" in call]
    opening = {"name": "shell", "input": ""}
    assert custom == [(0, opening), (0, {"input": command}), (2, opening), (2, {"input": "ls"})]


def test_a_custom_tool_s_input_that_is_cut_off_ends_at_a_whole_character(pipeline):
    written = calls(("shell", {"input": "a🦊"})).partition(r"\udd8a")[0]
    [choice] = reply_and_events(pipeline, CHAT | {"tools": [SHELL]}, written)[0]["choices"]
    assert (choice["message"]["tool_calls"][0]["custom"]["input"], choice["finish_reason"]) == ("a", "length")


def with_grammar(syntax):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": "ls|pwd"}}
    return {"type": "custom", "custom": {"name": "shell", "format": grammar}}


@pytest.mark.parametrize(
    "choice",
    [SHELL, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SHELL]}}],
    ids=["named", "allowed"],
)
def test_a_custom_tool_can_be_forced_and_is_held_to_its_regex(pipeline, choice):
    params = pipeline.first(CHAT | {"tools": [{"function": TIDE}, with_grammar("regex")], "tool_choice": choice}).params
    accepts = pipeline.tokenizer.compile_grammar(params.grammar).accepts
    written = [("shell", {"input": "pwd"}), ("shell", {"input": "lsd"}), ("tide", {})]
    assert [accepts(calls(call).removesuffix(END)) for call in written] == [True, False, False]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (CHAT | {"tools": [with_grammar("lark")]}, "`tools[0].custom.format.grammar.syntax` is not supported"),
        (CHAT | {"tools": [SHELL], "functions": [TIDE]}, "only one may be given"),
        (CHAT | {"functions": [TIDE], "function_call": "none", "tool_choice": "auto"}, "cannot differ"),
        ({"messages": [USER, said(audio={"id": "a"})]}, "`messages[1].audio` is not supported"),
        ({"prompt": "a", "suffix": "b"}, "no known fill-in-the-middle tokens"),
        ({"prompt": "a", "n": 3, "best_of": 2}, "`best_of` must be >= `n`"),
        ({"prompt": "a", "best_of": 2, "stream": True}, "`best_of` cannot be above `n` on a stream"),
        ({"prompt": "a", "top_p": -0.1}, "`top_p` must be >= 0.0"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(pipeline, body, cause):
    with pytest.raises(Invalid) as raised:
        pipeline.first(body)
    assert cause in str(raised.value)


def test_best_of_returns_each_prompt_s_likeliest(server):
    body = {"prompt": ["Once upon", "The tide"], "temperature": 1.5, "seed": 3, "max_tokens": 4, "ignore_eos": True}
    every = Completion.model_validate(server.call("/v1/completions", body | {"n": 4, "logprobs": 0}).json).choices
    best = Completion.model_validate(server.call("/v1/completions", body | {"n": 2, "best_of": 4}).json)
    ranked = [sorted(own, key=lambda choice: -sum(choice.logprobs.token_logprobs)) for own in (every[:4], every[4:])]
    wanted = [choice.text for own in ranked for choice in own[:2]]
    assert [(choice.index, choice.text) for choice in best.choices] == list(enumerate(wanted))
    assert (best.choices[0].logprobs, best.usage.completion_tokens) == (None, 32)


def test_an_empty_prompt_begins_a_document_and_no_tokens_may_be_asked_for(front, pipeline, tokenizer):
    assert pipeline.first({"prompt": ""}).prompt_ids == [tokenizer.bos_token_id]
    reply = front.call("/v1/completions", {"prompt": None, "max_tokens": 0}).json
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("", "length")
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (1, 0)


def test_a_code_model_writes_up_to_a_suffix():
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    pipeline = InputPipeline(TokenizersBackend(tokenizer_object=byte_tokenizer(markers), eos_token=EOS))
    body = {"prompt": "def f(", "suffix": "):"}
    prompt = pipeline.tokenizer.decode(pipeline.first(body).prompt_ids)
    assert prompt == "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
    [choice] = reply_and_events(pipeline, body, "x<|file_sep|>other")[0]["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("x", "stop")
