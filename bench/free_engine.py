"""`mainstay serve` with an engine that costs nothing, and all else real: `python -m bench.free_engine serve ...`.

The engine answers every request with ordinary text, as fast as it is read or one step each `STEP_SECONDS`.
"""

import json
import os
import random
import selectors
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bench.server import MODEL, Server
from mainstay.container import linux
from mainstay.container.processes import forking, handover
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
from mainstay.container.processes.launch import main as run_real_child
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import (
    ActiveRequests,
    Capacity,
    Command,
    Event,
    Frames,
    Started,
    Submit,
    Token,
    frame,
)
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.protocol.shared_files import SharedFiles, read, write

ROOT = Path(__file__).parents[1]
COMMAND = (sys.executable, "-m", "bench.free_engine")
CONTEXT_TOKENS = 1 << 20
CAPACITY = Capacity(
    device="cpu",
    device_name="none",
    dtype="float32",
    attention="none",
    page_tokens=32,
    pages=CONTEXT_TOKENS,
    step_tokens=256,
    max_input_tokens=CONTEXT_TOKENS - 1,
    max_total_tokens=CONTEXT_TOKENS,
)
_TEXT = "The tide rose over the harbour wall at 6 in the morning, and we saw 14 boats leave.\nNobody knew why: a café!"


def server(
    *flags: str,
    step_seconds: float = 0.0,
    env: Mapping[str, str] = {},
    command: tuple[str, ...] = COMMAND,
    **popen_options: Any,
) -> Server:
    """Start a server on this engine. It has the real model's tokenizer and chat template."""
    defaults = {"MAINSTAY_DRAIN_SECONDS": "1", "STEP_SECONDS": str(step_seconds), "PYTHONPATH": str(ROOT)}
    return Server("--model-id", MODEL, *flags, command=command, env={**defaults, **env}, **popen_options)


class _WorkerConnection:
    """The connection of one HTTP worker, and its requests."""

    def __init__(self, sock: socket.socket, token_ids: list[int]) -> None:
        self._socket = sock
        self._token_ids = token_ids
        self._frames: Frames[Command] = Frames(list[Command])
        self.running: dict[int, Submit] = {}
        sock.sendall(frame([ActiveRequests(0, [], [])]))

    def read(self) -> None:
        if not (data := self._socket.recv(1 << 18)):
            raise ConnectionError
        for command in self._frames.feed(data):
            if isinstance(command, Submit):
                self.running[command.ticket] = command
            else:
                self.running.pop(command.ticket, None)

    def step(self) -> None:
        events: list[Event] = []
        chosen = random.choices(self._token_ids, k=len(self.running))
        for (ticket, request), token_id in zip(list(self.running.items()), chosen, strict=True):
            if (position := len(request.tokens)) == request.prompt_length:
                events.append(Started(ticket, time.monotonic(), 0))
            request.tokens.append(token_id)
            events.append(Token(ticket, position, token_id, -1.25, last=position + 1 == request.max_length))
            if position + 1 == request.max_length:
                del self.running[ticket]
        if events:
            self._socket.sendall(frame(events))


def run(listener: socket.socket, token_ids: list[int], step_seconds: float, heartbeat: Heartbeat) -> None:
    """Run the engine's loop. Each step gives every running request one of `token_ids`."""
    selector = selectors.DefaultSelector()
    next_step = 0.0
    selector.register(listener, selectors.EVENT_READ)
    workers: dict[socket.socket, _WorkerConnection] = {}
    while True:
        busy = any(worker.running for worker in workers.values())
        heartbeat.beat()
        if busy:
            heartbeat.add("steps")
        seconds = max(next_step - time.monotonic(), 0) if busy else forking.IDLE_TURN_SECONDS
        ready = {key.fileobj for key, _ in selector.select(min(seconds, forking.IDLE_TURN_SECONDS))}
        if listener in ready:
            sock = listener.accept()[0]
            workers[sock] = _WorkerConnection(sock, token_ids)
            selector.register(sock, selectors.EVENT_READ)
        if due := time.monotonic() >= next_step:
            next_step = max(next_step + step_seconds, time.monotonic() + step_seconds / 2)
        for sock, worker in list(workers.items()):
            try:
                if sock in ready:
                    worker.read()
                if due:
                    worker.step()
            except ConnectionError:
                selector.unregister(sock)
                del workers[sock]


def describe_model(shared_files: SharedFiles, model_id: str) -> None:
    """Write what the `fetch` process would, with no weights."""
    from huggingface_hub import hf_hub_download

    tokenizer = Tokenizer.from_file(hf_hub_download(model_id, "tokenizer.json"))
    template = json.loads(Path(hf_hub_download(model_id, "tokenizer_config.json")).read_text())["chat_template"]
    tokenizer.save(str(shared_files.tokenizer))
    write(shared_files.model_info, ModelInfo(None, None, tokenizer.get_vocab_size(), frozenset({2}), template, {}))
    model_config = ModelConfig(1, 1, 1, 1, 1, 1, tokenizer.get_vocab_size(), CONTEXT_TOKENS, 0.0, RopeConfig(1.0))
    write(
        shared_files.engine_config,
        EngineConfig(model_config, [], model_config.vocab_size, max_batch_size=1, memory_bytes=0, threads=1),
    )


def sample_token_ids(shared_files: SharedFiles) -> list[int]:
    return list(Tokenizer.from_file(str(shared_files.tokenizer)).encode(_TEXT).ids)


def run_standby(launch: Launch, encoded_files: str, channel: str) -> None:
    linux.die_with(launch.supervisor_pid)
    heartbeat, _ = forking.open_files(ProcessFiles.decode(encoded_files))
    handover.receive(int(channel), launch.shared_files, heartbeat)
    token_ids = sample_token_ids(launch.shared_files)
    for [engine_files] in forking.fork_requests(heartbeat):
        if forking.fork(1, heartbeat) is not None:
            heartbeat, _ = forking.register(engine_files, launch.supervisor_pid)
            write(launch.shared_files.capacity, CAPACITY)
            heartbeat.set(ready=True, resumed=True)
            run(socket.socket(fileno=launch.engine_listener), token_ids, float(os.environ["STEP_SECONDS"]), heartbeat)


def main(command: tuple[str, ...] = COMMAND) -> None:
    """Run the supervisor, or whichever child it asks for."""
    role, *arguments = sys.argv[1:]
    if role == "serve":
        from mainstay.container import serve

        sys.exit(serve.main(arguments, command))
    elif role == "fetch":
        launch = read(Path(arguments[0]), Launch)
        describe_model(launch.shared_files, launch.settings.model_id)
    elif role == "standby":
        run_standby(read(Path(arguments[0]), Launch), *arguments[1:])
    else:
        run_real_child()


if __name__ == "__main__":
    main()
