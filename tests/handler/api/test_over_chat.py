"""What holds for Responses and Messages alike: on odd bodies and on a silent stream."""

import time
from contextlib import suppress

import pytest

from bench import free_engine
from mainstay.handler.api.anthropic.messages import Messages
from mainstay.handler.api.openai.responses.dialect import Responses
from mainstay.handler.errors import RequestError
from mainstay.handler.generation import context
from tests.handler.api.over_chat_pipeline import chat_prompt, request_of
from tests.handler.input_pipeline import CAPACITY, InputPipeline

HI = {"role": "user", "content": "Hi"}
TEXT = {"type": "text", "text": "a"}
BODIES = {
    Responses: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "encrypted_content": "a", "summary": [TEXT]},
            {"type": "custom_tool_call", "name": "f", "namespace": "n", "input": "a"},
            {"type": "function_call_output", "output": [TEXT]},
            {"role": "assistant", "status": "incomplete", "content": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}},
        "truncation": "auto",
        "max_output_tokens": 1,
    },
    Messages: {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "signature": "a"}, {"type": "tool_use", "name": "f"}],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": [TEXT]}]},
        ],
        "tools": [{"name": "f", "input_schema": {}, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "a", "value": 1}}]},
    },
}


def with_one_value_replaced(value):
    """Yield each copy of a JSON value in which one part is something else."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        for other in (None, "", "é", -1, [], {}, *with_one_value_replaced(child)):
            copy = value.copy()
            copy[key] = other
            yield copy


@pytest.mark.parametrize("dialect", BODIES)
def test_an_odd_value_anywhere_is_served_or_refused(thinker, dialect):
    assert request_of(thinker, dialect, BODIES[dialect]).prompt
    bodies = list(with_one_value_replaced(BODIES[dialect]))
    served = 0
    for body in bodies:
        with suppress(RequestError):  # any other exception would be a 500
            served += bool(request_of(thinker, dialect, body))
    assert 0 < served < len(bodies)


@pytest.mark.parametrize(("dialect", "body"), [(Responses, {"input": "Hi"}), (Messages, {"messages": [HI]})])
def test_a_limit_beyond_the_context_does_not_truncate_the_prompt_away(thinker, dialect, body):
    request = request_of(thinker, dialect, body | {"truncate_prompt_tokens": -1, "max_tokens": 100_000})
    assert request.truncate == CAPACITY.max_total_tokens * 3 // 4


def test_a_model_that_may_call_or_answer_is_shown_the_answer_s_schema(thinker, tokenizer):
    schema = {"type": "object", "title": "Tide"}
    shown = 'in this schema: {"type":"object","title":"Tide"}'
    messages = [{"role": "system", "content": "First"}, HI, {"role": "system", "content": "Later"}, HI]
    chat = {"tools": [{"function": {"name": "f"}}], "response_format": {"type": "json_schema", "schema": schema}}
    request = thinker.first({"messages": messages} | chat).params
    assert "[system]First\n\n" in request.prompt
    assert f"{shown}[user]Hi[system]Later" in request.prompt
    assert shown in request.shared_text
    assert "Later" not in request.shared_text
    own_tool_prompt = chat_prompt(InputPipeline(tokenizer), messages, **chat)
    assert (own_tool_prompt.count(shown), "plain words" in own_tool_prompt) == (1, False)
    for no_choice in ({"tools": []}, {"tool_choice": "none"}, {"tool_choice": "required"}):
        assert "Tide" not in chat_prompt(thinker, messages, **chat | no_choice)

    format = {"type": "json_schema", "name": "tide", "schema": schema}
    responses = {"input": "Hi", "tools": [{"type": "function", "name": "f"}], "text": {"format": format}}
    anthropic = {"messages": [HI], "tools": [{"name": "f", "input_schema": {}}], "output_config": {"format": format}}
    assert shown in request_of(thinker, Responses, responses).prompt
    assert shown in request_of(thinker, Messages, anthropic).prompt


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/v1/messages", {"messages": [HI]}, 'event: ping\ndata: {"type":"ping"}'),
        ("/v1/responses", {"input": "Hi"}, ":"),
    ],
)
def test_a_silent_stream_is_kept_alive(app_client, monkeypatch, path, body, sign):
    choices = free_engine.random.choices
    monkeypatch.setattr(context, "KEEP_ALIVE_SECONDS", 0)
    monkeypatch.setattr(free_engine.random, "choices", lambda words, k: time.sleep(0.3 * k) or choices(words, k=k))
    assert sign in app_client().post(path, json=body | {"stream": True, "max_tokens": 2}).text.split("\n\n")
