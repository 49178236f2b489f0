"""Requests made up from the OpenAPI description, sound and not, against a real engine."""

import json

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from bench.server import Server

pytestmark = pytest.mark.slow

USER = {"role": "user", "content": "Hi"}
TOOL = {"function": {"name": "f"}}
FUNCTION = {"type": "function", "name": "f"}
FORCED_USE = {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "any"}}
WITH_BODIES = [
    "/invocations",
    "/",
    "/generate",
    "/generate_stream",
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/chat_tokenize",
    "/detokenize",
]


@pytest.fixture(scope="module")
def brief(tiny):
    """A short context, since a request with no limit gets all of it."""
    with Server("--model-id", str(tiny), "--max-total-tokens", "180", "--default-max-new-tokens", "4") as running:
        yield running


@pytest.fixture(scope="module")
def described(brief):
    return brief.call("/openapi.json").json


def check_reply(described, method, path, content_type, body):
    """Of a reply with the status 200. Gives its JSON values."""
    media = described["paths"][path][method]["responses"]["200"]["content"][content_type]
    if "x-event-data" in media:
        schema, values = media["x-event-data"], [line[6:] for line in body.split(b"\n") if line.startswith(b"data: {")]
    else:
        schema, values = media["schema"], [body]
    validator = jsonschema.Draft202012Validator(schema | {"components": described["components"]})
    assert values
    for value in map(json.loads, values):
        validator.validate(value)
        yield value


@pytest.mark.parametrize("path", WITH_BODIES)
@pytest.mark.parametrize("mode", list(GenerationMode), ids=lambda mode: mode.value)
def test_no_request_gives_a_500_or_restarts_the_engine(brief, described, path, mode, request):
    operation = schemathesis.openapi.from_dict(described)[path]["POST"]
    examples = max(request.config.getoption("--seeds") // 20, 1)

    @settings(
        deadline=None,
        derandomize=True,
        database=None,
        max_examples=examples,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        reply = case.call(base_url=brief.url, timeout=120, proxies={"http": ""})
        assert reply.status_code in (200, 400, 422), reply.text
        if (content_type := reply.headers["content-type"][0]) == "text/event-stream":
            events = check_reply(described, "post", path, content_type, reply.content)
            assert {event.get("error_type") for event in events} <= {None, "validation"}
        else:
            case.validate_response(reply, checks=[content_type_conformance, response_schema_conformance])

    check()
    assert brief.status()["restarts"] == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/", {"inputs": "Hi", "parameters": {"details": True, "top_n_tokens": 2, "do_sample": True}}),
        ("/generate", {"inputs": "Hi you", "parameters": {"decoder_input_details": True, "best_of": 2, "top_k": 9}}),
        ("/v1/completions", {"prompt": ["Hi you", "Ho"], "echo": True, "logprobs": 2}),
        ("/v1/chat/completions", {"messages": [USER], "n": 2, "logprobs": True, "top_logprobs": 2}),
        ("/invocations", {"messages": [USER], "tools": [TOOL], "tool_choice": "f", "max_tokens": 30}),
        ("/v1/responses", {"input": "Hi", "top_logprobs": 2, "metadata": {"a": "b"}}),
        ("/v1/responses", {"input": "Hi", "tools": [FUNCTION], "tool_choice": FUNCTION, "max_output_tokens": 30}),
        ("/v1/messages", {"messages": [USER]}),
        (
            "/v1/messages",
            {"messages": [USER], "max_tokens": 30} | FORCED_USE,
        ),
        ("/tokenize", {"inputs": "Hi"}),
        ("/chat_tokenize", {"messages": [USER]}),
    ],
)
def test_the_fullest_replies_fit_the_description(brief, described, path, body, stream):
    reply = brief.call(path, body | {"stream": stream})
    assert reply.status == 200, reply.body
    values = check_reply(described, "post", path, reply.headers["content-type"], reply.body)
    assert not any("error_type" in value for value in values)


@pytest.mark.parametrize("path", ["/info", "/status", "/v1/models"])
def test_so_do_those_that_inform(brief, described, path):
    assert list(check_reply(described, "get", path, "application/json", brief.call(path).body))
    with pytest.raises(jsonschema.ValidationError):
        list(check_reply(described, "get", path, "application/json", b"{}"))
