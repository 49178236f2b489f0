"""What a Responses body becomes, what is refused, and what the reply says. No server runs."""

import json

import pytest

from mainstay.handler.api.openai.responses.dialect import Responses
from mainstay.handler.api.openai.responses.truncation import latest_that_fit
from mainstay.handler.errors import GenerationFailed, Invalid
from mainstay.handler.input.messages import Message
from mainstay.handler.output.processor import OutputProcessor
from tests.handler.api.over_chat_pipeline import CALL, END, chat_prompt, colours_seen, request_of
from tests.handler.api.replies import reply_and_events
from tests.handler.api.sdk_types import joined_response, text_of
from tests.handler.input.images.test_prompts import URLS

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
F, G = ({"type": "function", "name": name} for name in "fg")
TOOLS = [F | {"parameters": SCHEMA}, G]
CHAT_TOOLS = [{"function": {"name": "f", "parameters": SCHEMA}}, {"function": {"name": "g"}}]


@pytest.fixture
def prompt(thinker):
    return lambda **body: request_of(thinker, Responses, {"input": "Hi"} | body).prompt


@pytest.fixture
def answer(thinker):
    def both_ways(written, **body):
        reply, events = reply_and_events(thinker, {"input": "Hi"} | body, written, dialect=Responses)
        untimed = {"created_at": 0, "completed_at": 0}
        assert joined_response(events) | untimed == reply | untimed
        assert (events[-1]["type"], "timings" in events[-1]) == (f"response.{reply['status']}", True)
        return reply

    return both_ways


def test_an_agent_s_request_has_the_prompt_of_the_same_chat(thinker, answer):
    body = {
        "instructions": "One.",
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Two."}]},
            HI,
            {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "So", "annotations": []}]},
            {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"a": 1}'},
            {"type": "function_call", "call_id": "c2", "name": "g", "arguments": ""},
            {"type": "function_call_output", "call_id": "c1", "output": "Yes"},
            {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "No"}]},
        ],
        "tools": TOOLS,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": True,
        "background": False,
        "previous_response_id": None,
        "include": ["reasoning.encrypted_content", "web_search_call.results"],
        "metadata": {"run": "7"},
        "prompt_cache_key": "ann",
        "prompt_cache_retention": "24h",
        "service_tier": "auto",
        "stream_options": {"include_obfuscation": False},
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "truncation": "auto",
    }
    functions = {"c1": {"name": "f", "arguments": {"a": 1}}, "c2": {"name": "g"}}
    calls = [{"id": id, "function": function} for id, function in functions.items()]
    chat = [
        {"role": "system", "content": "One.\nTwo."},
        HI,
        {"role": "assistant", "reasoning": "Hm", "content": "So", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "Yes"},
        {"role": "tool", "tool_call_id": "c2", "content": "No"},
    ]
    request = request_of(thinker, Responses, body)
    assert request.prompt == chat_prompt(thinker, chat, tools=CHAT_TOOLS, reasoning_effort="high")
    assert "ann" in request.user
    assert answer(f"Hm</think>Yes{END}", **body)["metadata"] == {"run": "7"}


def test_only_an_unfinished_answer_is_continued(prompt):
    said = {"role": "assistant", "content": "It is"}
    assert prompt(input=[HI, said]).endswith("It is<think>\n")
    assert prompt(input=[HI, said | {"status": "incomplete"}]).endswith("It is")
    assert prompt(input=[HI, said | {"status": "incomplete", "content": ""}]).endswith("<think>\n")


def test_verbosity_is_asked_for_in_words(prompt):
    assert "[system]One.\nKeep your answers brief." in prompt(instructions="One.", text={"verbosity": "low"})


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ({}, "content"),
        ({"reasoning": {"summary": "auto"}}, "summary"),
        ({"include": ["reasoning.encrypted_content"]}, "encrypted_content"),
    ],
)
def test_reasoning_is_taken_back_from_wherever_it_was_kept(answer, prompt, body, kept):
    reasoning, message = answer(f"Sécret</think>Yes{END}", **body)["output"]
    history = [HI, {"type": "reasoning", kept: reasoning[kept]}, message, HI]
    assert "[assistant]SécretYes" in prompt(input=history)
    assert "[assistant]Yes" in prompt(input=history, reasoning={"context": "current_turn"})


def test_a_call_that_is_cut_off_is_incomplete_and_is_taken_back(answer, prompt):
    reply = answer("Hm</think>" + CALL + CALL.partition("1")[0], tools=TOOLS)
    assert [item["status"] for item in (reply, *reply["output"])] == ["incomplete", *["completed"] * 2, "incomplete"]
    assert len({item["id"] for item in reply["output"]} | {item["call_id"] for item in reply["output"][1:]}) == 5
    assert prompt(input=[HI, *reply["output"], HI], tools=TOOLS).count('{"name": "f", "arguments"') >= 2


def test_custom_tools_and_namespaces(answer, prompt):
    shell = {"type": "custom", "name": "sh", "format": {"type": "text"}}
    tools = [{"type": "namespace", "name": "crm", "description": "Customers", "tools": [TOOLS[0]]}, shell]
    calls = [{"name": "crm__f", "arguments": {"a": 1}}, {"name": "sh", "arguments": {"input": 'echo "a"\n'}}]
    written = "".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    function, custom = answer(written + END, tools=tools, reasoning={"effort": "none"})["output"]
    assert (function["namespace"], function["name"], custom["input"]) == ("crm", "f", 'echo "a"\n')
    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "a"}
    rendered = prompt(input=[HI, function, custom, result], tools=tools)
    assert all(json.dumps(call) in rendered for call in calls)


@pytest.mark.parametrize(
    ("choice", "mode", "names"),
    [
        ("auto", "auto", "fg"),
        ("required", "required", "fg"),
        ("none", "none", ""),
        (F, "named", "f"),
        ({"type": "allowed_tools", "mode": "required", "tools": [F]}, "required", "f"),
    ],
)
def test_each_tool_choice(thinker, answer, choice, mode, names):
    allowed = request_of(thinker, Responses, {"input": "Hi", "tools": TOOLS, "tool_choice": choice}).tool_choice
    assert (allowed.mode, "".join(allowed.schemas)) == (mode, names)
    reply = answer(f"Hm</think>{CALL}{END}", tools=TOOLS, tool_choice=choice)
    assert (reply["tool_choice"], reply["tools"], reply["status"]) == (choice, TOOLS, "completed")


def test_images_in_a_message_and_in_a_tool_s_output():
    red, blue = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in URLS.values())
    result = {"type": "function_call_output", "output": [blue]}
    items = [{"role": "user", "content": [red]}, {"type": "function_call", "name": "f"}, result]
    assert colours_seen(Responses, {"input": items}) == ["red", "blue"]


def test_logprobs_are_the_answer_s(answer, thinker):
    reply = answer(f"Hm</think>\n\nAt noon{END}", include=["message.output_text.logprobs"])
    first = len(thinker.tokenizer.encode("Hm</think>\n\nAt")) - 1
    logprobs = [(token["token"], token["logprob"]) for token in reply["output"][1]["content"][0]["logprobs"]]
    assert logprobs == [("At", -first), (" noon", -first - 1)]


@pytest.mark.parametrize(
    ("room", "kept"),
    [(11, "SuaUataTatT"), (10, "SUataTatT"), (8, "SUaTatT"), (6, "SUatT"), (1, "SUatT")],
)
def test_truncation_drops_whole_turns_and_then_rounds(room, kept):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    messages = [Message(roles[letter.lower()], letter) for letter in "SuaUataTatT"]
    fitting = latest_that_fit(messages, fits=lambda some: len(some) <= room)
    assert "".join(message.content for message in fitting) == kept


@pytest.mark.parametrize("tokens", [0, 2])
def test_a_stream_that_fails_has_a_failed_response_and_then_the_error(app_client, monkeypatch, tokens):
    add = OutputProcessor.add

    def failing(processor, token):
        if len(processor.outputs) == tokens:
            raise GenerationFailed("no more")
        return add(processor, token)

    monkeypatch.setattr(OutputProcessor, "add", failing)
    lines = app_client().post("/v1/responses", json={"input": "Hi", "stream": True}).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
    assert lines[::3] == [f"event: {event['type']}" for event in events]
    response = joined_response(events)
    assert (response["error"]["code"], any(map(text_of, response["output"]))) == ("server_error", tokens > 0)
    assert (events[-1]["code"], events[-1]["timings"]["generated_tokens"]) == ("generation", tokens)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ({"conversation": {"id": "conv_1"}}, "`conversation`"),
        ({"background": True}, "`background`"),
        ({"prompt": {"id": "pmpt_1"}}, "`prompt`"),
        ({"context_management": [{"type": "compaction"}]}, "`context_management`"),
        ({"moderation": {"model": "m"}}, "`moderation`"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "`item_reference`"),
        ({"input": [{"id": "msg_1"}]}, "`item_reference`"),
        ({"input": [{"type": "computer_call_output", "output": {"type": "a"}}]}, "`computer_call_output`"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]}, "`input_file`"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}]}, "content[0].file_id`"),
        ({"input": [{"content": "Hi"}]}, "`input[0]` needs a `role`"),
        ({"input": []}, "`input` cannot be empty"),
        ({"tools": [{"type": "web_search"}]}, "`web_search`"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "`mcp`"),
        ({"tools": [F | {"defer_loading": True}]}, "`tools[0].defer_loading`"),
        ({"tools": [F, F]}, "`tools[1].name`"),
        (
            {"tools": [F | {"type": "custom", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}}]},
            "`tools[0].format.syntax`",
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "`file_search`"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "`text.format`"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"n": 2}, "`n`"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(prompt, body, named):
    with pytest.raises(Invalid) as refused:
        prompt(**body)
    reply, status = Responses.error(refused.value)
    assert (status, named in reply.error.message) == (400, True), reply
