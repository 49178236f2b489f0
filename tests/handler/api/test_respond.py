"""How a reply lies on the wire, for clients that parse whatever one read gives them."""

import json
import socket
from unittest.mock import Mock

import pytest

from bench.server import wire
from mainstay.handler.api.respond import _StreamResponse
from mainstay.handler.http.connection import MAX_UNSENT_BYTES, Connection

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "n": 2, "stream": True}
WITH_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def http_chunks(server, path, body):
    with socket.create_connection(("127.0.0.1", server.port)) as sock, sock.makefile("rb") as reply:
        sock.sendall(wire(path, body))
        while reply.readline().strip():
            pass
        while size := int(reply.readline(), 16):
            yield reply.read(size + 2)[:-2]


@pytest.mark.parametrize(
    ("path", "body", "events"),
    [
        ("/invocations", CHAT | WITH_USAGE, 2 + 80 + 2),
        ("/v1/chat/completions", CHAT, 2 + 80 + 1),
        ("/generate_stream", {"inputs": "Hi", "parameters": {"max_new_tokens": 200}}, 200),
    ],
)
def test_each_event_is_an_http_chunk_of_its_own(front, path, body, events):
    chunks = list(http_chunks(front, path, body))
    assert len(chunks) == events
    assert all(chunk.startswith(b"data: ") and chunk.index(b"\n\n") == len(chunk) - 2 for chunk in chunks)


def stream_of(app_client, path, events, send):
    """Stream one token's events into a socket with this `send`. Return the connection, and the request's context."""
    connection = Connection(Mock(send=send), None, payload_limit=1)
    dialect = Mock(events=lambda *_: events, frame=bytes, stream_content_type="text/plain")
    dialect.configure_mock(error=lambda _: (None, 499), failure_events=lambda *_: [])
    context = Mock(response_headers=dict, wait=lambda listener: (listener.add(None, None), listener.flush()))
    with app_client().application.test_request_context(path):
        response = _StreamResponse(context, dialect)
    response({"gunicorn.socket": connection}, lambda *_: connection.sendall)
    return connection, context


@pytest.mark.parametrize(("path", "sends"), [("/invocations", [b"a", b"b"]), ("/generate_stream", [b"ab"])])
def test_only_events_that_sagemaker_does_not_relay_share_a_send(app_client, path, sends):
    send = Mock(side_effect=len)
    stream_of(app_client, path, [b"a", b"b"], send)
    assert [call.args[0] for call in send.call_args_list] == sends


def test_large_events_that_come_at_once_are_not_taken_for_a_caller_who_does_not_read(app_client):
    events = [letter * (MAX_UNSENT_BYTES // 2) for letter in (b"a", b"b", b"c", b"d", b"e")]
    connection, context = stream_of(app_client, "/invocations", events, send=Mock(side_effect=BlockingIOError))
    context.end.assert_called_once_with()
    assert connection.unsent == b"".join(events)


def test_continuous_usage_counts_no_token_before_the_first(front):
    chunks = list(front.stream("/v1/chat/completions", CHAT | WITH_USAGE | {"max_tokens": 2}))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 0, 1, 2, 3, 4, 4]
    assert len({chunk["usage"]["total_tokens"] - chunk["usage"]["completion_tokens"] for chunk in chunks}) == 1


@pytest.mark.parametrize(
    ("parameters", "headers", "ending"),
    [
        ({"temperature": 0.5}, {"Accept": "application/json"}, b"]"),
        ({"temperature": 0.5}, {"X-Amzn-SageMaker-Accept": "application/json", "Accept": "*/*"}, b"]"),
        ({"temperature": 0.5}, {}, b"\n"),
        ({}, {"Accept": "application/json"}, b"\n"),
        ({"temperature": 0.5, "return_full_text": False}, {"Accept": "application/json"}, b"\n"),
    ],
)
def test_a_reply_ends_with_a_line_break_but_for_llama_index(front, parameters, headers, ending):
    reply = front.call("/invocations", {"inputs": "Hi", "parameters": parameters | {"max_new_tokens": 1}}, headers)
    assert (reply.status, reply.body[-1:]) == (200, ending)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"inputs": ["a", "b"]}, "one string or a list of token ids; send a list of prompts as `prompt`"),
        ({"inputs": [[1], [2]]}, "send a list of prompts as `prompt`"),
        ({"inputs": [{"role": "user", "content": "a"}]}, "send a conversation as `messages`"),
        ({"inputs": [[{"role": "user", "content": "a"}]]}, "send a conversation as `messages`"),
        ({"inputs": "🦊", "stop": ["\ud83e"]}, r"`\ud83e` at character 37 is half of a surrogate pair"),
        ({"inputs": "\\ud83e nan \udd8a and more text"}, r"`\udd8a` at character 24 is half of a surrogate pair"),
        ({"inputs": "\ud83e\u00e9"}, r"`\ud83e` at character 12 is half"),
        ({"inputs": "a", "temperature": float("nan")}, "`NaN` at character 31 is not a number that JSON has"),
        ({"inputs": "a", "temperature": float("-inf")}, "`Infinity` at character 32"),
        (b" \n", "it is empty"),
        (json.dumps({"inputs": "🦊 NaN"}).encode()[:-2], "truncated"),
    ],
    ids=ascii,
)
def test_a_refusal_names_the_cause(front, body, cause):
    reply = front.call("/invocations", body)
    assert reply.status in (400, 422)
    assert cause in reply.json["error"]
