"""No caller can tell from the prefix cache what another has sent."""

import http.client
import json
import secrets
from contextlib import closing

import pytest

from bench.server import Server

CHAT, SAGEMAKER = "/v1/chat/completions", "/invocations"
PAGE = 32


@pytest.fixture
def messages():
    system, private = (" ".join(secrets.token_hex(3) for _ in range(20)) for _ in range(2))
    return [{"role": "system", "content": system}, {"role": "user", "content": private}]


def send(server, messages, route=CHAT, address="127.0.0.1", headers=(), **fields):
    body = {"messages": messages, "max_tokens": 6, "temperature": 0} | fields
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, source_address=(address, 0))) as connection:
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json", **dict(headers)})
        return json.load(connection.getresponse())


def found(server, tokenizer, messages, **how):
    """How much of a prompt came from the cache."""
    usage = send(server, messages, **how)["usage"]
    system_tokens = len(tokenizer.apply_chat_template(messages[:1])["input_ids"])
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    if cached >= usage["prompt_tokens"] - PAGE:
        return "all"
    return {0: "nothing", **dict.fromkeys(range(system_tokens - PAGE - 8, system_tokens + 4), "system")}.get(cached)


def proxied(header, client, **how):
    return {"headers": {header: client}, **how}


def session(name):
    return {"route": SAGEMAKER, "headers": {"X-Amzn-SageMaker-Session-Id": name}}


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        ({}, {}, "all"),
        ({}, {"address": "127.0.0.2"}, "nothing"),
        ({"headers": {"Authorization": "Bearer a"}}, {"headers": {"Authorization": "Bearer b"}}, "nothing"),
        (proxied("X-Forwarded-For", "a"), proxied("X-Forwarded-For", "a"), "all"),
        (proxied("X-Forwarded-For", "a"), proxied("X-Forwarded-For", "a, b"), "nothing"),
        (proxied("Forwarded", "for=a"), proxied("Forwarded", "for=b"), "nothing"),
        (proxied("X-Real-IP", "a"), proxied("X-Real-IP", "b"), "nothing"),
        (proxied("X-Real-IP", "a"), proxied("X-Real-IP", "a", address="127.0.0.2"), "nothing"),
        (proxied("X-Real-IP", "a", route=SAGEMAKER), proxied("X-Real-IP", "b", route=SAGEMAKER), "system"),
        ({"user": "a"}, {"user": "a"}, "all"),
        ({"user": "a"}, {"user": "b"}, "system"),
        ({"user": "a"}, {}, "system"),
        ({"user": "a"}, {"user": "a", "address": "127.0.0.2"}, "nothing"),
        ({"cache_salt": "a"}, {}, "nothing"),
        ({}, {"cache_salt": "a"}, "nothing"),
        ({"route": SAGEMAKER}, {"route": SAGEMAKER}, "system"),
        ({}, {"route": SAGEMAKER}, "nothing"),
        ({"route": SAGEMAKER, "user": "a"}, {"route": SAGEMAKER, "user": "a"}, "all"),
        ({"route": SAGEMAKER, "cache_salt": "a"}, {"route": SAGEMAKER, "cache_salt": "a"}, "all"),
        (session("a"), session("a"), "all"),
        (session("a"), session("b"), "system"),
        (session("NEW_SESSION"), session("NEW_SESSION"), "system"),
    ],
    ids=str,
)
def test_what_a_second_request_finds_of_the_first(strangers, tokenizer, messages, first, second, wanted):
    send(strangers, messages, **first)
    assert found(strangers, tokenizer, messages, **second) == wanted


@pytest.fixture(scope="module")
def strangers(tiny):
    with Server("--model-id", str(tiny)) as running:
        yield running


def test_behind_sagemaker_a_conversation_finds_its_own_past(server):
    messages = [{"role": "user", "content": "Tell me about the sea, and about the ships that sail on it. " * 6}]
    reply = send(server, messages, SAGEMAKER)
    messages += [reply["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    cached = send(server, messages, SAGEMAKER)["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached > reply["usage"]["total_tokens"] - PAGE - 1


@pytest.mark.slow
def test_a_container_that_sagemaker_started_trusts_no_route(tiny, tokenizer, messages):
    with Server("--model-id", str(tiny), env={"MAINSTAY_BEHIND_SAGEMAKER": "true"}) as server:
        send(server, messages)
        assert found(server, tokenizer, messages) == "system"


@pytest.mark.slow
def test_a_single_tenant_shares_all_but_what_is_salted(tiny, tokenizer, messages):
    with Server("--model-id", str(tiny), "--single-tenant") as server:
        send(server, messages, SAGEMAKER, user="a")
        assert found(server, tokenizer, messages, address="127.0.0.2", user="b") == "all"
        assert found(server, tokenizer, messages, cache_salt="a") == "nothing"
