"""A dialect is one new file. Those in `example_dialects/` are served by the real app, with no other change."""

import json
import re
import time

import pytest
from openapi_spec_validator import validate

from bench import free_engine
from mainstay.handler import api
from mainstay.handler.api import routes
from mainstay.handler.errors import GenerationFailed
from mainstay.handler.generation import context
from mainstay.handler.output.processor import OutputProcessor
from mainstay.handler.protocol.json_lines import one_line_json
from tests.handler.api import example_dialects

USER = {"role": "user", "content": "Hi"}
TURN = {"turn_version": 1, "messages": [USER], "max_tokens": 3}
LINES = {"text": "Hi", "limit": 3}
STREAM = {"stream": True}
DONE = {"done": True}
FAILED = "Request failed during generation: no third token"


@pytest.fixture(scope="module")
def client(app_client):
    def forget_routes():
        routes.route_table.cache_clear()
        routes.invocation_dialects.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "__path__", [*api.__path__, *example_dialects.__path__])
        forget_routes()
        yield app_client()
    forget_routes()


@pytest.fixture
def third_token_fails(monkeypatch):
    add = OutputProcessor.add

    def failing(processor, token):
        if len(processor.outputs) == 2:
            raise GenerationFailed("no third token")
        return add(processor, token)

    monkeypatch.setattr(OutputProcessor, "add", failing)


def named_events(reply):
    assert (reply.status_code, reply.content_type) == (200, "text/event-stream")
    assert re.fullmatch(r"(event: \w+\ndata: .+\n\n)+", reply.text), reply.text
    return [(name, json.loads(data)) for name, data in re.findall(r"event: (\w+)\ndata: (.+)", reply.text)]


def lines(reply):
    assert (reply.status_code, reply.content_type, reply.text[-1]) == (200, "application/jsonlines", "\n")
    return [json.loads(line) for line in reply.text.splitlines()]


@pytest.mark.parametrize("path", ["/v1/turns", "/invocations"])
def test_named_events(client, path, logs):
    events = named_events(client.post(path, json=TURN | STREAM))
    assert [name for name, _ in events] == ["text_delta"] * 3 + ["turn_stop"]
    assert "".join(data["text"] for _, data in events[:3])
    assert events[-1][1] == {"type": "turn_stop", "reason": "length"}
    assert [line["span"]["name"] for line in logs if line["event"] == "Success"] == ["turns"]


@pytest.mark.parametrize("path", ["/lines", "/invocations"])
def test_json_lines(client, path):
    *tokens, last = lines(client.post(path, json=LINES | STREAM))
    assert ([list(token) for token in tokens], last) == ([["output"]] * 3, DONE)


@pytest.mark.parametrize(
    ("path", "body", "keys"),
    [
        ("/v1/turns", TURN, ["text", "input_tokens"]),
        ("/invocations", TURN, ["text", "input_tokens"]),
        ("/lines", LINES, ["output"]),
        ("/invocations", LINES, ["output"]),
    ],
)
def test_an_unstreamed_reply(client, path, body, keys):
    reply = client.post(path, json=body)
    assert (reply.status_code, list(reply.json), reply.headers["x-generated-tokens"]) == (200, keys, "3")


def test_a_conversation_has_the_same_prompt_in_any_dialect(client):
    turn = client.post("/v1/turns", json=TURN | {"system": "Be brief."}).json
    messages = [{"role": "system", "content": "Be brief."}, USER]
    chat = client.post("/invocations", json={"messages": messages, "max_tokens": 1}).json
    assert (chat["object"], chat["usage"]["prompt_tokens"]) == ("chat.completion", turn["input_tokens"])


def test_a_refusal_is_in_the_dialect_s_own_shape_and_framing(client):
    message = "Input validation error: `{}` must be strictly positive. Given: 0"
    for path in ("/v1/turns", "/invocations"):
        reply = client.post(path, json=TURN | STREAM | {"max_tokens": 0})
        wanted = {"type": "error", "code": "validation", "message": message.format("max_tokens")}
        assert (reply.status_code, reply.json) == (400, wanted)
    assert client.post("/v1/turns", data="{").json["type"] == "error"
    wanted = {"error": message.format("limit"), "error_type": "validation"}
    reply = client.post("/lines", json=LINES | {"limit": 0})
    assert (reply.status_code, reply.json) == (422, wanted)
    assert lines(client.post("/lines", json=LINES | STREAM | {"limit": 0})) == [wanted, DONE]


def test_so_is_a_failure_after_the_first_tokens(client, third_token_fails):
    error = {"type": "error", "code": "generation", "message": FAILED}
    events = named_events(client.post("/v1/turns", json=TURN | STREAM))
    assert ([name for name, _ in events], events[-1][1]) == (["text_delta", "text_delta", "error"], error)
    reply = client.post("/v1/turns", json=TURN)
    assert (reply.status_code, reply.json) == (424, error)
    _, _, failure, last = lines(client.post("/lines", json=LINES | STREAM))
    assert (failure["error"], failure["timings"]["generated_tokens"], last) == (FAILED, 2, DONE)


def test_a_silent_stream_gets_the_dialect_s_keep_alive(client, monkeypatch):
    choices = free_engine.random.choices
    monkeypatch.setattr(context, "KEEP_ALIVE_SECONDS", 0)
    monkeypatch.setattr(free_engine.random, "choices", lambda words, k: time.sleep(0.3 * k) or choices(words, k=k))
    assert ("ping", {}) in named_events(client.post("/v1/turns", json=TURN | STREAM))


def test_a_new_prompt_key_is_known_wherever_the_others_are(client):
    assert client.post("/invocations", json={}).json["error"].endswith("`inputs`, `messages`, `prompt` or `text`")
    two_prompts = client.post("/generate", json={"inputs": "Hi", "text": "Ho"})
    assert two_prompts.json["error"].endswith("only one prompt may be given. Given: `inputs`, `text`")


def test_the_description_has_their_routes_and_types(client):
    described = client.get("/openapi.json").json
    validate(described)

    def types_in(part):
        return set(re.findall(r"schemas/(\w+)", json.dumps(part)))

    turns, invocations = (described["paths"][path]["post"] for path in ("/v1/turns", "/invocations"))
    events = turns["responses"]["200"]["content"]["text/event-stream"]
    assert types_in(events) == {"TurnDelta", "TurnStop", "TurnError"}
    assert "TurnError" in types_in(turns["responses"]["default"])
    assert types_in(invocations["requestBody"]) > {"TurnBody", "LinesBody", "ChatBody"}
    assert types_in(invocations["responses"]["200"]["content"]["application/jsonlines"]) == {"Line", "ErrorReply"}


def test_no_client_finds_a_line_break_inside_an_event():
    text = "a\n\x85\u2028\u2029é"
    [line] = one_line_json({"text": text}).decode().splitlines()
    assert json.loads(line) == {"text": text}
