"""A fault of the handler's own, and an engine that takes nothing in. The handler runs in the test's process."""

import socket
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest
from structlog.testing import capture_logs

from bench import free_engine
from bench.server import MODEL, wait_for
from mainstay.container.config.settings import Settings
from mainstay.container.supervisor import resources
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import ActiveRequests, Cancel, Command, Frames, frame
from mainstay.handler.api.tgi import Generate
from mainstay.handler.app import create_app
from mainstay.handler.generation.engine_client import EngineClient
from mainstay.handler.generation.request_tracker import RequestTracker, TrackedRequest
from mainstay.handler.protocol.config import HandlerConfig
from mainstay.handler.protocol.run_dir import Status, write
from mainstay.handler.worker_state import WorkerState
from tests.engine.fakes import submit

BODY = {"inputs": "Hi", "parameters": {"max_new_tokens": 5}}


@pytest.fixture(scope="module")
def post():
    listener, owner = socket.socket(socket.AF_UNIX), ExitStack()
    folder = resources.run_folder(1, listener, owner)  # never closed, since the service's threads never end
    free_engine.describe_model(folder, MODEL)
    write(folder.status, Status("ready", healthy=True, capacity=free_engine.CAPACITY))
    write(folder.pulse, 0)
    engine = (listener, free_engine.words_of(folder), 0.01, Heartbeat(Heartbeat.blank(0)))
    threading.Thread(target=free_engine.run, args=engine, daemon=True).start()
    settings = asdict(Settings(MODEL, validation_workers=1, max_concurrent_requests=1))
    supervision = Mock(ending_request=nullcontext)
    service = WorkerState(folder, msgspec.convert(settings, HandlerConfig), supervision)
    service.abandoned = lambda: False  # it has no supervisor
    client = create_app(service).test_client()
    environ = {"gunicorn.socket": SimpleNamespace(has_left=lambda: False)}
    return lambda path: client.post(path, json=BODY, environ_base=environ)


@pytest.mark.parametrize(("path", "method"), [("/generate", "reply"), ("/generate_stream", "_generated_text")])
def test_a_reply_that_cannot_be_made_is_an_error_and_never_a_success(post, monkeypatch, path, method):
    with monkeypatch.context() as patch, capture_logs() as logs:
        patch.setattr(Generate, method, lambda *_: 1 / 0)
        assert b'"error_type":"internal"' in post(path).data
    assert [line["status"] for line in logs if "status" in line] == [500]
    assert b'"generated_text":"' in post(path).data  # the only place is free, and the courier lives


def test_an_engine_that_does_not_read_blocks_no_request_and_later_gets_all_in_order(tmp_path):
    listener = socket.create_server(str(tmp_path / "engine"), family=socket.AF_UNIX)
    link = EngineClient(str(tmp_path / "engine"), RequestTracker(max_resumes=0))
    engine, frames, commands = listener.accept()[0], Frames(list[Command]), []
    engine.sendall(frame([ActiveRequests(0, [], [])]))
    wait_for(lambda: link.connected)
    for _ in range(20):
        link.open(entry := TrackedRequest("", submit([70_000] * 50_000, 1), print))
        link.close(entry)
    while len(commands) < 40:
        commands += frames.feed(engine.recv(1 << 20))
    assert [(each.ticket, isinstance(each, Cancel)) for each in commands] == [
        (ticket, cancels) for ticket in range(1, 21) for cancels in (False, True)
    ]
    link.keep = (listener, engine)  # or its thread would try to connect for the rest of the run
