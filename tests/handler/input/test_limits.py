"""Each stated limit: a request at it is served, and one past it is refused, by a worker with little memory and time."""

import gzip
import json
import re

import psutil
import pytest

from bench import free_engine
from mainstay.handler.input import limits
from tests import ROOT

USER = {"role": "user", "content": "Hi"}
CALL = {"function": {"name": "f"}}
SPARE_BYTES = 1 << 30
CPU_SECONDS = 30  # for each test, which takes one or two


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def tools(count):
    return [{"function": {"name": f"f{number}"}} for number in range(count)]


def properties(count, schema):
    return {"type": "object", "properties": {f"p{number}": schema for number in range(count)}}


def called_with(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [USER, {"role": "assistant", "tool_calls": [call]}, USER]}


@pytest.fixture(scope="module")
def limited():
    with free_engine.server("--validation-workers", "1") as running:
        assert running.call("/v1/completions", {"prompt": "a", "guided_regex": "a"}).status == 200
        [worker] = running.workers()
        worker.rlimit(psutil.RLIMIT_DATA, (worker.memory_info().data + SPARE_BYTES, psutil.RLIM_INFINITY))
        yield running


@pytest.fixture
def ask(limited):
    """The kernel ends a worker that takes too much, and the call then fails."""
    [worker] = limited.workers()
    worker.rlimit(psutil.RLIMIT_CPU, (int(sum(worker.cpu_times()[:2])) + CPU_SECONDS, psutil.RLIM_INFINITY))
    yield lambda body: limited.call("/invocations", body if isinstance(body, bytes) else {"max_tokens": 1} | body)
    assert limited.workers() == [worker]


@pytest.mark.parametrize(
    ("most", "body", "message"),
    [
        (limits.MAX_NESTING, lambda n: {"prompt": "a", "metadata": nested(n - 1)}, "nested more than 128 deep"),
        (limits.MAX_NESTING, lambda n: called_with(json.dumps(nested(n))), "nested more than 128 deep"),
        (limits.MAX_MESSAGES, lambda n: {"messages": [USER] * n}, "`messages` takes up to 10000 messages"),
        (limits.MAX_TOOLS, lambda n: {"messages": [USER], "tools": tools(n)}, "`tools` takes up to 1000 tools"),
        (
            limits.MAX_TOOLS,
            lambda n: {"messages": [USER], "tools": tools(n), "tool_choice": "required"},
            "`tools` takes up to 1000 tools",
        ),
        (
            limits.MAX_CALLS_A_MESSAGE,
            lambda n: {"messages": [{"role": "assistant", "tool_calls": [CALL] * n}]},
            "`messages[0].tool_calls` takes up to 128 calls",
        ),
        (
            limits.MAX_CHOICES,
            lambda n: {"prompt": "a", "guided_choice": [f"label {each}" for each in range(n)]},
            f"`guided_choice` takes up to {limits.MAX_CHOICES} choices",
        ),
        (
            limits.MAX_SCHEMA_CHARACTERS,
            lambda n: {"prompt": "a", "guided_json": {"title": "a" * (n - len('{"title": ""}'))}},
            "`guided_json` takes up to 500000 characters of schema",
        ),
        (
            limits.MAX_OBJECT_PROPERTIES,
            lambda n: {"prompt": "a", "guided_json": properties(n, {})},
            "`guided_json` takes up to 1000 properties in one object",
        ),
        (
            limits.MAX_SCHEMA_PROPERTIES,
            lambda n: {"prompt": "a", "guided_json": {"allOf": [properties(500, {})] * 9 + [properties(n - 4500, {})]}},
            "`guided_json` takes up to 5000 properties in all",
        ),
        (limits.MAX_CHOICE_CHARACTERS, lambda n: {"prompt": "a", "guided_choice": ["a" * n]}, "in one choice"),
        (limits.MAX_STOP_IDS, lambda n: {"prompt": "a", "stop_token_ids": [*range(n)]}, "takes up to 256 ids"),
        (
            limits.MAX_BIASES // 20,
            lambda n: {"prompt": "a", "n": 20, "logit_bias": dict.fromkeys(map(str, range(n)), 1)},
            "`logit_bias` takes up to 500000 ids, counted once for each answer. Given: 500020",
        ),
        (128, lambda n: {"prompt": "a", "stop": [f"{each:04}" * 3000 for each in range(n)]}, "up to 128 stop seq"),
    ],
    ids=[
        "nesting",
        "arguments",
        "messages",
        "tools",
        "forced",
        "calls",
        "choices",
        "schema",
        "object",
        "all",
        "choice",
        "ids",
        "bias",
        "stop",
    ],
)
def test_at_a_limit_and_past_it(ask, most, body, message):
    assert (served := ask(body(most))).status == 200, served.body
    refused = ask(body(most + 1))
    assert (refused.status, message in refused.body.decode()) == (400, True), refused.body


@pytest.mark.parametrize(
    "body",
    [
        lambda: b"[" * 2_000_000,
        lambda: b'{"inputs": "a", "parameters": {"seed": ' + b"9" * 1_900_000 + b"}}",
        lambda: {"prompt": [[]] * 490_000},
        lambda: {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(140_000)), 1)},
        lambda: {"messages": [{"role": "x" * 1_900_000}]},
        lambda: called_with("[" * 1_900_000),
        lambda: {"prompt": "a", "guided_regex": "((a{1000}){1000}){1000}(" + "(" * 4000},
        lambda: {"prompt": "a", "guided_json": properties(80_000, {})},
        lambda: {"prompt": "a", "guided_json": {"type": "array", "minItems": 10**30}},
        lambda: b'{"prompt": ["a", "b"], "n": ' + b"9" * 4300 + b"}",
        lambda: {"prompt": [500] * 8000, "n": 128, "echo": True, "logprobs": 1},
    ],
    ids=[
        "brackets",
        "digits",
        "prompts",
        "bias",
        "role",
        "arguments",
        "regex",
        "properties",
        "items",
        "n",
        "echo",
    ],
)
def test_a_huge_mistake_gets_a_short_refusal(ask, body):
    reply = ask(body())
    assert (reply.status, reply.json["error_type"], len(reply.body) < 1500) == (400, "validation", True)


def test_a_body_that_is_compressed_or_in_another_encoding_is_told_so(ask):
    body = json.dumps({"inputs": "café"}, ensure_ascii=False)
    assert "gzip" in ask(gzip.compress(body.encode())).json["error"]
    assert all("UTF-8" in ask(body.encode(encoding)).json["error"] for encoding in ("utf-16", "latin-1"))


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/api.md").read_text()
    stated = set(re.findall(r"\d[\d,]*\d", page.partition("## Limits")[2].partition("\n## ")[0]))
    assert {f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")} <= stated
