"""What a Messages body becomes, what is refused, and what the reply says. No server runs."""

from types import SimpleNamespace

import anthropic.types
import msgspec
import pytest

from mainstay.handler import errors
from mainstay.handler.api import packed_reasoning
from mainstay.handler.api.anthropic.body import parse_body
from mainstay.handler.api.anthropic.messages import Messages
from mainstay.handler.input import cache_scope
from tests.handler.api.over_chat_pipeline import CALL, END, chat_prompt, colours_seen, request_of
from tests.handler.api.replies import reply_and_events
from tests.handler.api.sdk_types import joined_message, strictly
from tests.handler.input.images.test_prompts import URLS

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"name": "f", "description": "Eff", "input_schema": SCHEMA}]
CHAT_TOOLS = [{"function": {"name": "f", "description": "Eff", "parameters": SCHEMA}}]
THINKING = {"thinking": {"type": "adaptive"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "another server's"}


@pytest.fixture
def prompt(thinker):
    return lambda **body: request_of(thinker, Messages, {"messages": [HI]} | body).prompt


@pytest.fixture
def answer(thinker):
    def both_ways(written, **body):
        reply, events = reply_and_events(thinker, {"messages": [HI]} | body, written, dialect=Messages)
        assert joined_message(events) == reply
        return reply

    return both_ways


def test_an_agent_s_request_has_the_prompt_of_the_same_chat(thinker):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    use = {"type": "tool_use", "name": "f", "input": {"a": 1}}
    failure = {"type": "tool_result", "tool_use_id": "toolu_2", "content": [text("No")], "is_error": True}
    body = {
        "model": "claude-sonnet-4-5",
        "max_tokens": 64000,
        "system": [text("x-anthropic-billing-header: cc_version=2; cch=1fdf3;"), text("One.", **cached), text("Two.")],
        "messages": [
            HI,
            user(text("there")),
            assistant({"type": "redacted_thinking", "data": "x"}, thought("Hm"), text("So"), use | {"id": "toolu_1"}),
            assistant(use | {"id": "toolu_2"}),
            user(text("Go on"), {"type": "tool_result", "tool_use_id": "toolu_1"}, failure | cached),
        ],
        "tools": [TOOLS[0] | cached | {"eager_input_streaming": True}],
        "metadata": {"user_id": "ann"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "service_tier": "auto",
    }
    calls = [{"id": id, "function": {"name": "f", "arguments": '{"a": 1}'}} for id in ("toolu_1", "toolu_2")]
    chat = [
        {"role": "system", "content": "One.\nTwo."},
        {"role": "user", "content": "Hi\nthere"},
        {"role": "assistant", "reasoning": "Hm", "content": "So", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_1", "content": ""},
        {"role": "tool", "tool_call_id": "toolu_2", "content": "Error:\nNo"},
        {"role": "user", "content": "Go on"},
    ]
    request = request_of(thinker, Messages, body)
    assert request.prompt == chat_prompt(thinker, chat, tools=CHAT_TOOLS, reasoning_effort="high")
    assert ("ann" in request.user, request.reasoning_budget) == (True, 31999)


def test_a_last_assistant_message_is_continued_unless_it_is_empty(prompt):
    assert prompt(messages=[HI, assistant(text("It is"))]).endswith("[assistant]It is")
    assert prompt(messages=[HI, assistant()]) == prompt(messages=[HI, assistant(text(""))]) == prompt()


@pytest.mark.parametrize(
    ("body", "thinks"),
    [
        ({}, False),
        (THINKING, True),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False),
        ({"output_config": {"effort": "low"}}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_the_model_thinks_only_when_asked(prompt, body, thinks):
    assert prompt(**body).endswith("<think>\n") == thinks


@pytest.mark.parametrize(("keep", "kept"), [(None, "CD"), ({"type": "thinking_turns", "value": 2}, "BCD")])
def test_old_thinking_is_cleared(keep, kept):
    result = user({"type": "tool_result", "tool_use_id": "1"})
    turns = [HI, assistant(thought("A")), HI, assistant(thought("B")), HI, assistant(thought("C")), result]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    body = parse_body({"messages": [*turns, assistant(thought("D")), HI], "context_management": edits})
    assert "".join(message.reasoning or "" for message in body.chat_body().messages) == kept


def test_documents_examples_and_deferred_tools_reach_the_prompt(prompt):
    document = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "Two a day"}}
    found = {"type": "search_result", "title": "Ports", "source": "a.example", "content": [text("Brest")]}
    assert "Tides\nTwo a day\nPorts\na.example\nBrest" in prompt(messages=[user(document, found)])
    tools = [TOOLS[0] | {"input_examples": [{"a": 77}]}, {"name": "late", "input_schema": {}, "defer_loading": True}]
    assert ("77" in prompt(tools=tools), '"late"' in prompt(tools=tools)) == (True, False)
    loading = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    assert '"late"' in prompt(tools=tools, messages=[HI, user(loading)])


def test_images_in_a_message_and_in_a_tool_s_result():
    red = {"type": "base64", "media_type": "image/png", "data": URLS["red"].partition(",")[2]}
    blue = {"type": "url", "url": URLS["blue"]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": blue}]}
    messages = [user({"type": "image", "source": red}), assistant({"type": "tool_use", "name": "f"}), user(result)]
    assert colours_seen(Messages, {"messages": messages}) == ["red", "blue"]


@pytest.mark.parametrize(
    ("choice", "mode", "one_call"),
    [
        ({"type": "auto"}, "auto", False),
        ({"type": "any", "disable_parallel_tool_use": True}, "required", True),
        ({"type": "tool", "name": "f"}, "named", True),
        ({"type": "none"}, "none", False),
    ],
)
def test_each_tool_choice(thinker, choice, mode, one_call):
    request = request_of(thinker, Messages, {"messages": [HI], "tools": TOOLS, "tool_choice": choice})
    assert (request.tool_choice.mode, request.parser_config.one_call) == (mode, one_call)


@pytest.mark.parametrize(
    ("written", "body", "reason", "stop_sequence"),
    [
        (f"Yes{END}", {}, "end_turn", None),
        ("Yes and", {}, "max_tokens", None),
        ("Yes. No", {"stop_sequences": ["x", ". N"]}, "stop_sequence", ". N"),
        (CALL + END, {"tools": TOOLS}, "tool_use", None),
        (CALL + END, {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "tool_use", None),
        (CALL + CALL, {"tools": TOOLS, "tool_choice": {"disable_parallel_tool_use": True}}, "tool_use", None),
        (CALL, {"tools": TOOLS, "stop_sequences": ["1"]}, "max_tokens", None),
    ],
)
def test_each_stop_reason(answer, written, body, reason, stop_sequence):
    reply = answer(written, **body)
    assert (reply["stop_reason"], reply["stop_sequence"], len(reply["content"])) == (reason, stop_sequence, 1)


def test_an_empty_answer_still_has_a_text(answer):
    assert answer(END)["content"] == [text("")]


def test_omitted_thinking_comes_back_through_its_signature(answer, prompt):
    content = answer(f"Sécret</think>Yes{END}", thinking={"type": "adaptive", "display": "omitted"})["content"]
    assert content[0]["thinking"] == ""
    assert "[assistant]SécretYes" in prompt(messages=[HI, assistant(*content), HI])
    assert [packed_reasoning.unpack(other) for other in ("é", "abc", "RXFvQkNrZ0lB", None)] == [""] * 4


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`web_search_20250305`"),
        ({"tools": [{"name": "f"}]}, "`tools[0].input_schema`"),
        ({"tools": [{"name": "a b", "input_schema": {}}]}, "`tools[0].name`"),
        ({"tools": [TOOLS[0] | {"allowed_callers": ["code_execution_20250825"]}]}, "allowed_callers"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "g"}}, "`tool_choice`"),
        ({"messages": [user({"type": "document", "source": {"type": "base64", "data": "JVBE"}})]}, "PDF"),
        ({"messages": [user({"type": "document", "citations": {"enabled": True}})]}, "content[0].citations`"),
        ({"messages": [user({"type": "image", "source": {"type": "file", "file_id": "1"}})]}, "`file`"),
        ({"messages": [assistant({"type": "web_search_tool_result", "content": {}})]}, "`web_search_tool_result`"),
        ({"messages": [user({"type": "tool_use", "name": "f"})]}, "needs the role `assistant`"),
        ({"messages": [user({"type": "tool_result", "status": "running"})]}, "content[0].status`"),
        ({"messages": []}, "`messages` cannot be empty"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
        ({"resumption": {"type": "enabled", "token": "t"}}, "`resumption.token`"),
        ({"container": "c"}, "`container`"),
        ({"compaction": {}}, "`compaction`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`compact_20260112`"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ({"thinking": {"type": "between_tools"}}, "between_tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, "budget_tokens"),
        ({"n": 2}, "`n`"),
        ({"best_of": 2}, "`best_of`"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(prompt, body, named):
    with pytest.raises(errors.Invalid) as refused:
        prompt(**body)
    reply, status = Messages.error(refused.value)
    assert (status, reply.error.type, named in reply.error.message) == (400, "invalid_request_error", True), reply


@pytest.mark.parametrize(
    ("error", "status", "type"),
    [
        (errors.TooLarge, 413, "invalid_request_error"),
        (errors.NotFound, 404, "not_found_error"),
        (errors.GenerationFailed, 424, "api_error"),
        (errors.Overloaded, 429, "rate_limit_error"),
        (errors.Unavailable, 503, "overloaded_error"),
    ],
)
def test_each_error_is_one_of_the_sdk_s(error, status, type):
    reply, given = Messages.error(error("cause"))
    assert (given, strictly(anthropic.types.ErrorResponse, msgspec.to_builtins(reply)).error.type) == (status, type)


def test_the_key_in_its_header_tells_callers_apart():
    settings = SimpleNamespace(behind_sagemaker=False)
    callers = [cache_scope.identify("/v1/messages", {"x-api-key": key}, "::1", settings) for key in "aab"]
    assert callers[0].credential == callers[1].credential != callers[2].credential
