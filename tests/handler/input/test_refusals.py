"""Bad input is refused at the edge with its cause, and bodies as people really send them are not."""

import http.client
import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mainstay.handler.api import tgi
from mainstay.handler.api.openai import chat, completion

USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "f"}}
NOT_JSON = {"id": "1", "function": {"name": "f", "arguments": "port=Brest"}}
SHORT = {"inputs": "Hi", "parameters": {"max_new_tokens": 2}}


def chain(links):
    defs = {str(n): {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": defs | {str(links): {"type": "null"}}}


@pytest.mark.parametrize("largest", [{"guided_json": chain(900)}, {"guided_regex": "a?" * 5000}], ids=["refs", "regex"])
def test_a_constraint_at_the_limits_harms_no_process(server, largest):
    before = server.status()["restarts"]
    assert server.call("/v1/completions", {"prompt": "a", "max_tokens": 2} | largest).status in (200, 400)
    assert server.status()["restarts"] == before


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"temperature": -1}, "`temperature` must be strictly positive, or 0 for greedy. Given: -1.0"),
        ({"repetition_penalty": 0}, "`repetition_penalty` must be strictly positive"),
        ({"frequency_penalty": 2.5}, "`frequency_penalty` must be >= -2.0 and <= 2.0. Given: 2.5"),
        ({"top_p": 0}, "`top_p` must be > 0.0 and <= 1.0"),
        ({"typical_p": 1.1}, "`typical_p` must be > 0.0 and <= 1.0"),
        ({"min_p": 2}, "`min_p` must be"),
        ({"top_k": 0}, "`top_k` must be strictly positive"),
        ({"max_new_tokens": 0}, "`max_new_tokens` must be strictly positive"),
        ({"max_new_tokens": 8192}, "must be <= 8192. Given: 1 `inputs` tokens and 8192 `max_new_tokens`"),
        ({"stop": list(map(str, range(129)))}, "`stop` supports up to 128 stop sequences. Given: 129"),
        ({"stop": [""]}, "`stop` sequences cannot be empty"),
        ({"top_n_tokens": 6}, "`top_n_tokens` must be >= 0 and <= 5. Given: 6"),
        ({"truncate": 8192}, "`truncate` must be strictly positive and less than 8191. Given: 8192"),
        ({"seed": -1}, "`seed` must be >= 0"),
        ({"seed": 2**64}, "`seed` must fit in 64 bits"),
        ({"watermark": True}, "`watermark` is not supported"),
        ({"grammar": {"type": "regex", "value": "([a-c"}}, "grammar is not valid: in `grammar`, "),
        ({"adapter_id": "x"}, "`parameters.adapter_id` names no adapter"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_tgi_parameter(server, parameters, message):
    body = {"inputs": "Hi", "parameters": parameters}
    reply = server.call("/generate", body)
    assert (reply.status, reply.json["error_type"]) == (422, "validation")
    assert reply.json["error"].startswith("Input validation error: ")
    assert message in reply.json["error"]
    assert list(server.stream("/generate_stream", body)) == [reply.json]


@pytest.mark.parametrize(
    ("body", "message"), [({}, "`inputs`"), (SHORT | {"parameters": {"top_k": "5"}}, "`parameters.top_k`")]
)
def test_a_body_of_the_wrong_shape_gets_a_status_even_for_a_stream(server, body, message):
    reply = server.call("/generate_stream", body)
    assert (reply.status, message in reply.json["error"]) == (422, True)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "must be JSON"),
        (b'{"inputs": "a", "parameters": {"temperature": NaN}}', 400, "must be JSON"),
        (b'{"inputs": "\xff"}', 400, "UTF-8"),
        (b'{"inputs": "\\ud83e"}', 400, "must be JSON"),
        (b"[" * 100_000, 400, "must be JSON"),
        (b'{"inputs": "' + b"a" * 12_000_000 + b'"}', 413, "6291456 bytes"),
        ([SHORT], 422, "must be a JSON object"),
        ({"text": "Hi"}, 422, "`inputs`, `messages` or `prompt`"),
        ({"inputs": ""}, 422, "`inputs` cannot be empty"),
        ({"inputs": []}, 422, "`inputs` cannot be empty"),
        ({"inputs": ["ok", ""]}, 422, "send a list of prompts as `prompt`"),
        ({"inputs": [40, -7]}, 422, "must be >= 0 and < 49152. Given: -7 at index 1"),
        ({"inputs": [1] * 8192}, 422, "must have less than 8191 tokens. Given: 8192"),
        ({"prompt": [49152]}, 400, "Given: 49152 at index 0"),
        ({"prompt": []}, 400, "`prompt` cannot be empty"),
        ({"prompt": [1, "2"]}, 400, "a string or a list of token ids"),
        ({"prompt": "a", "logprobs": 21}, 400, "`logprobs` must be >= 0 and <= 20. Given: 21"),
        ({"prompt": "a", "logit_bias": {"49152": 1}}, 400, "`logit_bias` token ids must be >= 0 and < 49152"),
        ({"prompt": "a", "logit_bias": {"the": 1}}, 400, "`logit_bias` must have token ids as its keys"),
        ({"prompt": "a", "stop_token_ids": [-1]}, 400, "`stop_token_ids` token ids must be"),
        ({"prompt": "a", "min_tokens": 17}, 400, "`min_tokens` must be >= 0 and <= the 16 tokens"),
        ({"prompt": "a", "max_tokens": -1}, 400, "`max_tokens` must be strictly positive"),
        ({"prompt": "a", "n": 0}, 400, "`n` must make from 1 to 128 answers"),
        ({"prompt": ["a"] * 9, "n": 128}, 400, "Given: 128 for each of 9 prompts"),
        ({"prompt": ["a"] * 1025}, 400, "takes up to 1024 prompts"),
        ({"messages": [USER], "best_of": 2}, 400, "`best_of` is not supported"),
        ({"prompt": "a", "guided_grammar": "root ::= x"}, 400, "`guided_grammar` is not supported"),
        ({"prompt": "a", "guided_json": '{"items": ' * 124 + "{}" + "}" * 124}, 400, "nested more than 120 deep"),
        ({"prompt": "a", "guided_regex": "a?" * 100_000}, 400, "patterns of up to 10000 characters"),
        ({"prompt": "a", "guided_json": {"items": [{"pattern": "a?" * 6000}]}}, 400, "Given: 12000"),
        ({"prompt": "a", "guided_regex": "a\\"}, 400, "ends in a backslash"),
        ({"prompt": "a", "guided_choice": []}, 400, "`guided_choice` cannot be empty"),
        ({"prompt": "a", "guided_json": "{"}, 400, "`guided_json` is not a JSON schema"),
        (
            {"prompt": "a", "guided_json": {"properties": {"size": 7}}},
            400,
            "in `guided_json`, schema must be an object",
        ),
        ({"prompt": "a", "guided_json": {"items": {"$ref": "other.json"}}}, 400, "other.json (at `#/items`)"),
        ({"prompt": "a", "guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, 400, "nsatisfiable"),
        ({"prompt": "a", "guided_regex": "([a-c"}, 400, "unclosed character class"),
        ({"prompt": "a", "guided_regex": "a", "guided_choice": ["b"]}, 400, "only one constraint"),
        ({"inputs": "a", "parameters": {"best_of": 3, "do_sample": True}}, 422, "must be > 0 and <= 2. Given: 3"),
        ({"inputs": "a", "parameters": {"best_of": 2}}, 422, "you must use sampling"),
        ({"inputs": "a", "parameters": {"best_of": 2, "top_k": 5, "seed": 1}}, 422, "`seed` must not be set"),
        ({"prompt": "a", "stream_options": {}}, 400, "`stream_options` needs `stream`"),
        ({"messages": []}, 400, "`messages` cannot be empty"),
        ({"messages": [{"role": "user"}]}, 400, "`messages[0].content` is required"),
        ({"messages": [{"role": "robot", "content": ""}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "`messages[0].content` is not"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [NOT_JSON]}]},
            400,
            "function.arguments` must be a JSON object",
        ),
        ({"messages": [USER], "tools": [{"type": "function"}]}, 400, "`function` - at `tools[0]`"),
        ({"messages": [USER], "tools": [TOOL, TOOL]}, 400, "`tools[1].function.name` must be unique"),
        ({"messages": [USER], "tool_choice": "required"}, 400, "there are no `tools`"),
        ({"messages": [USER], "tools": [TOOL], "tool_choice": "other"}, 400, "name one of the `tools`"),
        ({"messages": [USER], "tools": [TOOL], "tool_choice": "f", "guided_regex": "a"}, 400, "forces a call"),
        ({"messages": [USER], "top_logprobs": 2}, 400, "`top_logprobs` needs `logprobs`"),
        ({"messages": [USER], "chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set `chat_template`"),
        ({"messages": [USER], "response_format": {"type": "json_schema"}}, 400, "needs `json_schema.schema`"),
        ({"messages": [USER], "max_completion_tokens": -1}, 400, "`max_completion_tokens` must be strictly positive"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_body(server, body, status, message):
    reply = server.call("/invocations", body)
    error = reply.json["error"]
    assert (reply.status, reply.json["error_type"]) == (status, "validation")
    assert message in (error if isinstance(error, str) else error["message"])


@pytest.mark.parametrize(
    "content_type",
    [
        None,
        "text/plain",
        "application/octet-stream",
        "application/json; charset=UTF-8",
        "application/x-www-form-urlencoded",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_any_content_type_and_a_chunked_body(server, content_type, encoding):
    data = json.dumps(SHORT, indent=2).replace("\n", "\r\n").encode(encoding)
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        headers = {"Content-Type": content_type} if content_type else {}
        connection.request("POST", "/invocations", iter([data[:9], data[9:]]), headers)
        assert json.load(connection.getresponse()) == server.call("/invocations", SHORT).json


def test_nulls_neutral_values_and_unknown_keys_ask_for_nothing(server):
    nulls = dict.fromkeys(tgi.Parameters.__struct_fields__) | {"best_of": 1, "watermark": False, "grammar": None}
    body = {"inputs": "Hi", "stream": None, "parameters": nulls | {"max_new_tokens": 2, "model_id": "x"}}
    assert server.call("/invocations", body).json == server.call("/invocations", SHORT).json
    plain = {"messages": [USER], "max_tokens": 2, "temperature": 0}
    neutral = {"n": 1, "tools": [], "tool_choice": "auto", "logprobs": False, "logit_bias": {}, "user": "u", "seed": -1}
    full = dict.fromkeys(chat.ChatBody.__struct_fields__) | neutral | plain
    assert server.call("/invocations", full).json["choices"] == server.call("/invocations", plain).json["choices"]


odd_values = st.sampled_from(
    [None, True, False, 0, 1, -1, 2, 0.5, 1e-320, 1e308, -1e308, 2**63, 10**400, "", "a", "\x00", [], ["a"], [[]], {}]
)


@pytest.mark.parametrize(
    ("shape", "wrap"),
    [
        (tgi.Parameters, lambda fields: {"inputs": "Hi", "parameters": {"max_new_tokens": 2} | fields}),
        (chat.ChatBody, lambda fields: {"messages": [USER], "max_tokens": 2} | fields),
        (completion.CompletionBody, lambda fields: {"prompt": "Hi", "max_tokens": 2} | fields),
    ],
    ids=["tgi", "chat", "completion"],
)
def test_no_value_of_any_field_gets_past_the_edge_to_do_harm(server, shape, wrap):
    @settings(deadline=None, derandomize=True, database=None, max_examples=200)
    @given(st.dictionaries(st.sampled_from(shape.__struct_fields__), odd_values, min_size=1, max_size=2))
    def check(fields):
        # A null limit would ask for the whole context.
        fields = {name: value for name, value in fields.items() if value is not None or not name.startswith("max_")}
        reply = server.call("/invocations", wrap(fields))
        assert reply.status in (200, 400, 422), reply.body
        assert b"error_type" not in reply.body or b'"error_type":"validation"' in reply.body

    check()
    assert server.status()["restarts"] == 0
