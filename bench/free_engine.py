"""`mainstay serve` with the real gunicorn and an engine that costs nothing: `python -m bench.free_engine serve ...`.

The engine answers every request with ordinary text, as fast as it is read or one step each `STEP_SECONDS`.
"""

import json
import os
import random
import selectors
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import structlog
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench.server import MODEL, Server
from container import arguments, logs
from container.children.launch import Launch
from container.cli import CHILD_COMMAND
from container.process import Children
from container.relay import Relay
from engine.messages import Capacity, Command, Event, Frames, RollCall, Started, Submit, Token, frame
from handler.settings import ModelCard
from handler.status import RunFolder, Status, write

CONTEXT_TOKENS = 1 << 20
CAPACITY = Capacity("cpu", "none", "float32", "none", 32, CONTEXT_TOKENS, 256, CONTEXT_TOKENS - 1, CONTEXT_TOKENS)
_TEXT = "The tide rose over the harbour wall at 6 in the morning, and we saw 14 boats leave.\nNobody knew why: a café!"


def server(*flags: str, step_seconds: float = 0.0, **how: Any) -> Server:
    command, root = (sys.executable, "-m", "bench.free_engine"), Path(__file__).parents[1]
    env = {"STEP_SECONDS": str(step_seconds), "PYTHONPATH": str(root), "TOKENIZERS_PARALLELISM": "false"}
    return Server("--model-id", MODEL, *flags, command=command, env=env, **how)


class _Worker:
    """One gunicorn worker's requests."""

    def __init__(self, sock: socket.socket, words: list[int]) -> None:
        self._socket = sock
        self._words = words
        self._frames: Frames[Command] = Frames(list[Command])
        self.running: dict[int, Submit] = {}
        sock.sendall(frame([RollCall(0, [], [])]))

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


def run(listener: socket.socket, words: list[int], step_seconds: float) -> None:
    selector, next_step = selectors.DefaultSelector(), 0.0
    selector.register(listener, selectors.EVENT_READ)
    workers: dict[socket.socket, _Worker] = {}
    while True:
        busy = any(worker.running for worker in workers.values())
        ready = {key.fileobj for key, _ in selector.select(max(next_step - time.monotonic(), 0) if busy else None)}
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


def describe_model(folder: RunFolder, model_id: str) -> list[int]:
    tokenizer = Tokenizer.from_file(hf_hub_download(model_id, "tokenizer.json"))
    template = json.loads(Path(hf_hub_download(model_id, "tokenizer_config.json")).read_text())["chat_template"]
    tokenizer.save(str(folder.tokenizer))
    write(folder.card, ModelCard(None, None, tokenizer.get_vocab_size(), frozenset({2}), template, {}))
    write(folder.status, Status("ready", healthy=True, capacity=CAPACITY))
    write(folder.incidents, [])
    return list(tokenizer.encode(_TEXT).ids)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    settings, _ = arguments.parse(sys.argv[2:], os.environ)
    relay = Relay(json_output=True)
    logs.configure(relay.descriptor, settings.log_level)
    with (
        tempfile.TemporaryDirectory() as path,
        socket.create_server((settings.hostname, settings.port), backlog=2048) as http,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        folder = RunFolder(Path(path))
        folder.metrics.mkdir()
        listener.bind(str(folder.engine_socket))
        listener.listen()
        words = describe_model(folder, settings.model_id)
        write(folder.settings, Launch(settings, os.getpid(), relay.descriptor, http.fileno(), listener.fileno()))
        children = Children(CHILD_COMMAND, os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(folder.metrics)})
        web = children.spawn(["web", path], [relay.descriptor, http.fileno()])
        structlog.get_logger().info("Connected", port=http.getsockname()[1])
        try:
            run(listener, words, float(os.environ["STEP_SECONDS"]))
        finally:
            web.kill()


if __name__ == "__main__":
    main()
