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
from mainstay.container.processes import forking, launch
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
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
from mainstay.handler.protocol.run_dir import RunDir, read, write

ROOT = Path(__file__).parents[1]
COMMAND = (sys.executable, "-m", "bench.free_engine")
CONTEXT_TOKENS = 1 << 20
CAPACITY = Capacity("cpu", "none", "float32", "none", 32, CONTEXT_TOKENS, 256, CONTEXT_TOKENS - 1, CONTEXT_TOKENS)
_TEXT = "The tide rose over the harbour wall at 6 in the morning, and we saw 14 boats leave.\nNobody knew why: a café!"


def server(
    *flags: str, step_seconds: float = 0.0, env: Mapping[str, str] = {}, command: tuple[str, ...] = COMMAND, **how: Any
) -> Server:
    own = {"STEP_SECONDS": str(step_seconds), "PYTHONPATH": str(ROOT)}
    return Server(
        "--model-id", MODEL, *flags, command=command, env={"MAINSTAY_DRAIN_SECONDS": "1", **own, **env}, **how
    )


class _Worker:
    """One gunicorn worker's requests."""

    def __init__(self, sock: socket.socket, words: list[int]) -> None:
        self._socket = sock
        self._words = words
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
        chosen = random.choices(self._words, k=len(self.running))
        for (ticket, request), id in zip(list(self.running.items()), chosen, strict=True):
            if (position := len(request.tokens)) == request.prompt_length:
                events.append(Started(ticket, time.monotonic(), 0))
            request.tokens.append(id)
            events.append(Token(ticket, position, id, -1.25, last=position + 1 == request.max_length))
            if position + 1 == request.max_length:
                del self.running[ticket]
        if events:
            self._socket.sendall(frame(events))


def run(listener: socket.socket, words: list[int], step_seconds: float, heartbeat: Heartbeat) -> None:
    selector, next_step = selectors.DefaultSelector(), 0.0
    selector.register(listener, selectors.EVENT_READ)
    workers: dict[socket.socket, _Worker] = {}
    while True:
        busy = any(worker.running for worker in workers.values())
        heartbeat.beat()
        if busy:
            heartbeat.add("steps")
        seconds = max(next_step - time.monotonic(), 0) if busy else forking.IDLE_TURN_SECONDS
        ready = {key.fileobj for key, _ in selector.select(min(seconds, forking.IDLE_TURN_SECONDS))}
        if listener in ready:
            sock = listener.accept()[0]
            workers[sock] = _Worker(sock, words)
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


def describe_model(folder: RunDir, model_id: str) -> None:
    from huggingface_hub import hf_hub_download

    tokenizer = Tokenizer.from_file(hf_hub_download(model_id, "tokenizer.json"))
    template = json.loads(Path(hf_hub_download(model_id, "tokenizer_config.json")).read_text())["chat_template"]
    tokenizer.save(str(folder.tokenizer))
    write(folder.model_info, ModelInfo(None, None, tokenizer.get_vocab_size(), frozenset({2}), template, {}))
    shape = ModelConfig(1, 1, 1, 1, 1, 1, tokenizer.get_vocab_size(), CONTEXT_TOKENS, 0.0, RopeConfig(1.0))
    write(folder.engine_settings, EngineConfig(shape, [], shape.vocab_size, max_rows=1, memory_bytes=0, threads=1))


def words_of(folder: RunDir) -> list[int]:
    return list(Tokenizer.from_file(str(folder.tokenizer)).encode(_TEXT).ids)


def stand_by(given: Launch, own: str) -> None:
    linux.die_with(given.supervisor)
    heartbeat, _ = forking.report_to(ProcessFiles.decode(own))
    words = words_of(given.folder)
    for [engine] in forking.orders(heartbeat):
        if forking.fork(1, heartbeat) is not None:
            heartbeat, _ = forking.settle(engine, given.supervisor)
            write(given.folder.capacity, CAPACITY)
            heartbeat.set(ready=True)
            run(socket.socket(fileno=given.engine_listener), words, float(os.environ["STEP_SECONDS"]), heartbeat)


def main(command: tuple[str, ...] = COMMAND) -> None:
    """Be the supervisor, or whichever child it asks for."""
    role, *arguments = sys.argv[1:]
    if role == "serve":
        from mainstay.container import serve

        sys.exit(serve.main(arguments, command))
    elif role == "fetch":
        given = read(Path(arguments[0]), Launch)
        describe_model(given.folder, given.settings.model_id)
    elif role == "standby":
        stand_by(read(Path(arguments[0]), Launch), arguments[1])
    else:
        launch.main()


if __name__ == "__main__":
    main()
