import copy
import socket
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from bench import free_engine
from bench.server import MODEL
from mainstay.container.config.settings import Settings
from mainstay.container.supervisor import resources
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.handler.app import create_app
from mainstay.handler.protocol.config import HandlerConfig
from mainstay.handler.protocol.shared_files import Status, write
from mainstay.handler.worker_state import WorkerState


@pytest.fixture(scope="session")
def app_client():
    """Makes a client of the real app, run in this process with one concurrency slot and an engine that costs nothing.

    A process can have only one `WorkerState`, since its metrics are global.
    """
    listener, owner = socket.socket(socket.AF_UNIX), ExitStack()
    folder = resources.make_shared_files(1, listener, owner)  # never closed, since the worker's threads never end
    free_engine.describe_model(folder, MODEL)
    write(folder.status, Status("ready", healthy=True, capacity=free_engine.CAPACITY))
    write(folder.supervisor_heartbeat, 0)
    engine = (listener, free_engine.sample_token_ids(folder), 0.01, Heartbeat(Heartbeat.blank(0)))
    threading.Thread(target=free_engine.run, args=engine, daemon=True).start()
    settings = asdict(Settings(MODEL, validation_workers=1, max_concurrent_requests=1))
    supervision = Mock(ending_request=nullcontext)
    state = WorkerState(folder, msgspec.convert(settings, HandlerConfig), supervision)
    state.abandoned = lambda: False  # it has no supervisor

    def make(**changed_settings):
        own_state = state
        if changed_settings:
            own_state = copy.copy(state)
            own_state.settings = msgspec.structs.replace(state.settings, **changed_settings)
            vars(own_state).pop("chat_template", None)
        client = create_app(own_state).test_client()
        client.environ_base["gunicorn.socket"] = SimpleNamespace(is_disconnected=lambda: False, corked=nullcontext)
        return client

    return make
