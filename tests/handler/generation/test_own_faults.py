"""A fault of the handler's own, and an engine that takes nothing in. The handler runs in the test's process."""

import socket

import pytest
from structlog.testing import capture_logs

from bench.server import wait_for
from mainstay.engine.protocol.messages import ActiveRequests, Cancel, Command, Frames, frame
from mainstay.handler.api.tgi import Generate
from mainstay.handler.generation.engine_client import EngineClient
from mainstay.handler.generation.request_tracker import RequestTracker, TrackedChoice
from tests.engine.fakes import submit

BODY = {"inputs": "Hi", "parameters": {"max_new_tokens": 5}}


@pytest.fixture(scope="module")
def post(app_client):
    client = app_client()
    return lambda path: client.post(path, json=BODY)


@pytest.mark.parametrize(("path", "method"), [("/generate", "reply"), ("/generate_stream", "_generated_text")])
def test_a_reply_that_cannot_be_made_is_an_error_and_never_a_success(post, monkeypatch, path, method):
    with monkeypatch.context() as patch, capture_logs() as logs:
        patch.setattr(Generate, method, lambda *_: 1 / 0)
        assert b'"error_type":"internal"' in post(path).data
    assert [line["status"] for line in logs if "status" in line] == [500]
    assert b'"generated_text":"' in post(path).data  # the only slot is free, and the dispatcher lives


def test_an_engine_that_does_not_read_blocks_no_request_and_later_gets_all_in_order(tmp_path):
    listener = socket.create_server(str(tmp_path / "engine"), family=socket.AF_UNIX)
    client = EngineClient(str(tmp_path / "engine"), RequestTracker(max_resumes=0))
    engine, frames, commands = listener.accept()[0], Frames(list[Command]), []
    engine.sendall(frame([ActiveRequests(0, [], [])]))
    wait_for(lambda: client.connected)
    for _ in range(20):
        client.open(tracked := TrackedChoice("", submit([70_000] * 50_000, 1), print))
        client.close(tracked)
    while len(commands) < 40:
        commands += frames.feed(engine.recv(1 << 20))
    assert [(each.ticket, isinstance(each, Cancel)) for each in commands] == [
        (ticket, cancels) for ticket in range(1, 21) for cancels in (False, True)
    ]
    client.keep = (listener, engine)  # or its thread would try to connect for the rest of the run
