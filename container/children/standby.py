"""The standby imports torch, prepares what engines can share, and forks an engine whenever it is told to.

It never runs a step and never touches a GPU, so nothing that kills an engine has happened to it. An engine maps the
standby's weights instead of reading them, and the standby is ready again as soon as it has forked.
"""

import gc
import os
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TextIO

import structlog

from container import linux
from container.children import forking
from container.children.forking import ProcessFiles
from container.children.launch import Launch
from engine import loading, start
from engine.group import PeerLost
from engine.guides import Compiler, compiler_for
from engine.hardware import is_device_fault
from engine.loading import Prepared
from engine.notes import FileNotes
from engine.progress import Board
from engine.ranks import Seat
from engine.server import Server
from engine.settings import EngineSettings, Orders, StartError
from handler.metrics import StepMetrics, count_in
from handler.status import RunFolder, read, write

log = structlog.get_logger(target="engine")

# A rank that has lost another lingers, so that the watchdog sees which of them ended first.
PEER_LOST_SECONDS = 2.0


def run(folder: RunFolder, launch: Launch, own: str, spare: str = "") -> None:
    board, stacks = forking.report_to(ProcessFiles.decode(own))
    settings = read(folder.engine_settings, EngineSettings)
    spare_bytes = linux.usable_memory_bytes() // 2 if launch.settings.standby else 0
    with _noting_refusal(board, stacks):
        prepared = loading.prepare(settings, board, spare_bytes, first=not spare)
    compiler = compiler_for(settings)
    gc.collect()
    linux.return_freed_memory()
    gc.freeze()  # or the collector would write to, and so copy, every page that an engine inherits
    for ranks in forking.orders(board):
        if forked := _fork_ranks(len(ranks), board):
            seat = Seat(*forked, folder.meeting_place, FileNotes(folder.notes))
            _be_rank(folder, ranks[seat.rank], seat, launch, settings, prepared[seat.rank], compiler)


@contextmanager
def _noting_refusal(board: Board, stacks: TextIO) -> Iterator[None]:
    """On the board, since an orphan's exit status reaches the supervisor only on Linux."""
    try:
        yield
    except StartError as error:
        log.error(str(error))
        print(error, file=stacks)  # for the incident
        board.show(refused=True)
        raise SystemExit(1) from error


def _fork_ranks(ranks: int, board: Board) -> tuple[int, list["Connection[Any, Any]"]] | None:
    """In each new process, its rank and pipes. The other ends close on return, so a dead rank is missed at once."""
    pipes = [Pipe(duplex=False) for _ in range(1, ranks)]
    if (rank := forking.fork(ranks, board)) is None:
        return None
    return rank, [pipes[rank - 1][0]] if rank else [writer for _, writer in pipes]


def _be_rank(
    folder: RunFolder,
    own: ProcessFiles,
    seat: Seat,
    launch: Launch,
    settings: EngineSettings,
    prepared: Prepared,
    compiler: Compiler | None,
) -> NoReturn:
    board, stacks = forking.settle(own, launch.supervisor)
    try:
        with _noting_refusal(board, stacks):
            if seat.rank:
                start.follow(settings, prepared, seat, board)
            engine, capacity = start.start(settings, prepared, seat, read(folder.orders, Orders), board, compiler)
        count_in(folder.metrics[-1])
        metrics = StepMetrics()
        engine.on_step = lambda report: metrics.observe(*report)
        server = Server(engine, socket.socket(fileno=launch.engine_listener), admits=linux.is_own_user)
        write(folder.capacity, capacity)
        board.show(ready=True)
        server.run()
    except SystemExit:
        pass
    except BaseException as error:
        traceback.print_exc(file=stacks)
        if is_device_fault(error):
            board.show(device_fault=True)
        elif isinstance(error, PeerLost):
            time.sleep(PEER_LOST_SECONDS)
    finally:
        os._exit(1)  # a broken device can hang the interpreter's own shutdown
