"""Keeps the ranks in step. Rank 0 runs the engine loop, and the others repeat each call that it makes on its worker."""

import pickle
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

from mainstay.engine.core.server import IDLE_TURN_SECONDS
from mainstay.engine.distributed.collectives import as_peer_lost
from mainstay.engine.protocol.crash_notes import CrashNotes
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.worker.worker import Worker


class RankContext(NamedTuple):
    """What a process needs to become one rank of an engine."""

    rank: int
    pipes: Sequence["Connection[Any, Any]"]  # on rank 0, one to each other rank; on those, the one from rank 0
    rendezvous_file: Path  # empty, and the same for all ranks of one engine
    crash_notes: CrashNotes
    stores: RankStores  # of this rank's kept memory
    journal_file: Path


class BroadcastProxy:
    """Stands for rank 0's worker. It sends each method call to the other ranks, and then makes it itself."""

    def __init__(self, worker: Worker, context: RankContext) -> None:
        self._worker = worker
        self._pipes = context.pipes

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._worker, name)
        if not callable(attribute):
            return attribute

        def call_on_all_ranks(*arguments: object) -> object:
            message = pickle.dumps((name, arguments), pickle.HIGHEST_PROTOCOL)  # once, for all the ranks
            with as_peer_lost():
                for pipe in self._pipes:
                    pipe.send_bytes(message)
            return attribute(*arguments)

        return call_on_all_ranks


def on_all_ranks(worker: Worker, context: RankContext) -> Worker:
    """Return rank 0's worker, wrapped so that the other ranks follow it."""
    return cast(Worker, BroadcastProxy(worker, context)) if context.pipes else worker


def serve_calls(worker: Worker, context: RankContext, beat: Callable[[], None]) -> NoReturn:
    """Make the calls that rank 0 sends. This is the main loop of every other rank."""
    [pipe] = context.pipes
    while True:
        if pipe.poll(IDLE_TURN_SECONDS):
            with as_peer_lost():
                name, arguments = pipe.recv()
            getattr(worker, name)(*arguments)
        else:
            worker.model.hardware.raise_faults()  # only rank 0 ever waits for its device
        beat()
