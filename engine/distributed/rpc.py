"""Keeps the ranks in step. The first is the engine; each call that it makes on its shard, the others make on theirs."""

from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

from mainstay.engine.core.server import IDLE_TURN_SECONDS
from mainstay.engine.distributed.collectives import as_peer_lost
from mainstay.engine.protocol.crash_notes import CrashNotes
from mainstay.engine.worker.worker import Worker


class RankContext(NamedTuple):
    """What a process needs to take its place in an engine."""

    rank: int
    pipes: Sequence["Connection[Any, Any]"]  # the first rank's to each of the others, or another's from the first
    rendezvous_file: Path  # an empty file, the same for all ranks of one engine
    lasting: CrashNotes


class BroadcastProxy:
    def __init__(self, shard: Worker, seat: RankContext) -> None:
        self._shard = shard
        self._pipes = seat.pipes

    def __getattr__(self, name: str) -> Any:
        own = getattr(self._shard, name)
        if not callable(own):
            return own

        def call(*arguments: object) -> object:
            with as_peer_lost():
                for pipe in self._pipes:
                    pipe.send((name, arguments))
            return own(*arguments)

        return call


def lead(shard: Worker, seat: RankContext) -> Worker:
    return cast(Worker, BroadcastProxy(shard, seat)) if seat.pipes else shard


def follow(shard: Worker, seat: RankContext, beat: Callable[[], None]) -> NoReturn:
    [pipe] = seat.pipes
    while True:
        if pipe.poll(IDLE_TURN_SECONDS):
            with as_peer_lost():
                name, arguments = pipe.recv()
            getattr(shard, name)(*arguments)
        else:
            shard.model.hardware.raise_faults()  # only the first rank ever waits for its device
        beat()
