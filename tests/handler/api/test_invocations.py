"""`route=` in the custom attributes sends a call of `/invocations` on to a generation or tokenizer route."""

import pytest

from mainstay.handler.api.routes import Route, route_table
from mainstay.handler.errors import PastDeadline
from mainstay.handler.generation import deadlines
from mainstay.handler.input import cache_scope
from mainstay.handler.observability.timing import CUSTOM_ATTRIBUTES

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
RESPONSES = {"input": "Hi", "max_output_tokens": 2}


@pytest.fixture(scope="module")
def invoke(app_client):
    client = app_client()
    return lambda attributes, body: client.post("/invocations", json=body, headers={CUSTOM_ATTRIBUTES: attributes})


@pytest.mark.parametrize(
    ("path", "body", "key"),
    [
        ("/v1/messages", MESSAGES, "stop_reason"),
        ("/v1/messages/count_tokens", MESSAGES, "input_tokens"),
        ("/v1/responses", RESPONSES, "output"),
        ("/v1/responses/input_tokens", RESPONSES, "input_tokens"),
        ("/v1/chat/completions", MESSAGES, "choices"),
        ("/invocations", MESSAGES, "choices"),
        ("/generate", {"inputs": "Hi", "max_tokens": 2}, "generated_text"),
        ("/chat_tokenize", MESSAGES, "templated_text"),
    ],
)
def test_a_route_is_reached(invoke, path, body, key):
    assert key in invoke(f"route={path}", body).json


@pytest.mark.parametrize(
    "attributes",
    [
        "a=1,route=/v1/messages,b=2",
        "accept_eula=true route=/v1/messages b=2",
        "a=1;route=/v1/messages;b=2",
        "route=/v1/messages?beta=true",
        "route=v1/messages",
        "route=blue, route=/v1/messages",
    ],
)
def test_among_other_attributes(invoke, attributes):
    assert invoke(attributes, MESSAGES).json["type"] == "message"


@pytest.mark.parametrize("attributes", ["", "route=", "route=blue", "reroute=/status", "note=route=/v1/messages"])
def test_a_caller_s_own_attributes_choose_nothing(invoke, attributes):
    assert invoke(attributes, MESSAGES).json["object"] == "chat.completion"


@pytest.mark.parametrize(
    "own",
    [
        {"system": "Be brief."},
        {"thinking": {"type": "enabled", "budget_tokens": 1}},
        {"output_config": {"effort": "low"}},
        {"anthropic_version": "bedrock-2023-05-31"},
    ],
    ids=lambda own: next(iter(own)),
)
def test_an_anthropic_body_is_not_taken_for_chat(invoke, own):
    refusal = invoke("", MESSAGES | own)
    assert (refusal.status_code, [refusal.json["error"]["param"]]) == (400, list(own))
    assert "route=/v1/messages" in refusal.json["error"]["message"]
    assert invoke("route=/v1/messages", MESSAGES | own).json["type"] == "message"


def test_no_other_route_is_reached(invoke):
    closed = {route.path for route in route_table() if isinstance(route, Route) and not route.invocable} - {"/"}
    assert closed > {"/adapters", "/status", "/metrics", "/info", "/ping", "/openapi.json"}
    for path in (*closed, "/v1/messages/", "/tokenize/../status", "//status"):
        reply = invoke(f"route={path}", MESSAGES)
        assert (reply.status_code, "/v1/responses" in reply.json["error"]) == (404, True), path
    assert "only one `route=`" in invoke("route=/v1/messages,route=/status", MESSAGES).json["error"]


def test_an_error_is_in_the_route_s_dialect(invoke):
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        reply = invoke(f"route={path}", {"messages": 1})
        assert (reply.status_code, reply.json["error"]["type"]) == (400, "invalid_request_error")
        assert reply.headers["request-id"] == reply.headers["x-request-id"]


def test_the_call_keeps_the_deadlines_and_the_cache_scope(invoke, monkeypatch):
    def late(*arguments, **named):
        raise PastDeadline("late")

    scopes, scope = [], cache_scope.scope
    monkeypatch.setattr(cache_scope, "scope", lambda *arguments: scopes.append(scope(*arguments)) or scopes[-1])
    for _ in range(2):
        assert "total_ms=" in invoke("route=/v1/messages", MESSAGES).headers[CUSTOM_ATTRIBUTES]
    assert scopes[0].own != scopes[1].own  # SageMaker hides who calls, so they share nothing
    monkeypatch.setattr(deadlines, "check", late)
    reply = invoke("route=/v1/messages", MESSAGES | {"max_tokens": 2000, "ignore_eos": True})
    assert (reply.status_code, reply.json["error"]) == (504, {"type": "timeout_error", "message": "late"})
