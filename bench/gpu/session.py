"""Talks to a running engine at its own socket, as a worker does. So the host's work is timed, and HTTP is not."""

import random
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mainstay.engine.protocol.messages import Event, Failure, Frames, Sampling, Submit, Token, frame
from mainstay.infra.bench.workload import ORDINARY_IDS

GREEDY = Sampling()


@dataclass
class Stream:
    """Times are of the monotonic clock."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    ended: bool = False


class Session:
    """Closing it cancels the requests that are still running."""

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(path))
        self._socket.recv(1, socket.MSG_PEEK)  # its greeting
        self._frames = Frames(list[Event])
        self._streams: dict[int, Stream] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def submit(self, requests: int, prompt_tokens: int, new_tokens: int, sampling: Sampling = GREEDY) -> list[Stream]:
        """Send requests with random prompts, all at once."""
        tickets = range(len(self._streams) + 1, len(self._streams) + 1 + requests)
        prompts = {ticket: random.choices(ORDINARY_IDS, k=prompt_tokens) for ticket in tickets}
        length = prompt_tokens + new_tokens
        message = frame([Submit(n, n, n, ids, prompt_tokens, length, sampling=sampling) for n, ids in prompts.items()])
        self._streams |= {ticket: Stream(time.monotonic()) for ticket in tickets}
        self._socket.sendall(message)
        return [self._streams[ticket] for ticket in tickets]

    def wait(self, done: Callable[[], bool]) -> None:
        """Note when each token comes, until `done`."""
        while not done():
            if all(stream.ended for stream in self._streams.values()):
                raise RuntimeError("the requests ended before all was measured")
            if not (data := self._socket.recv(1 << 20)):
                raise RuntimeError("the engine was replaced while it was being timed")
            now = time.monotonic()
            for event in self._frames.feed(data):
                if isinstance(event, Failure):
                    raise RuntimeError(event.message)
                if isinstance(event, Token):
                    self._streams[event.ticket].arrivals.append(now)
                    self._streams[event.ticket].ended = event.last

    def finish(self, streams: list[Stream]) -> list[Stream]:
        self.wait(lambda: all(stream.ended for stream in streams))
        return streams
