"""The standby imports torch, prepares what engines can share, and forks an engine whenever it is told to.

It never runs a step and never touches a GPU, so nothing that kills an engine has happened to it. An engine maps the
standby's weights instead of reading them, and the standby is ready again as soon as it has forked.
"""

import faulthandler
import gc
import os
import select
import signal
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

import structlog

from container import linux
from container.children.launch import Launch
from container.process import ProcessFolder
from engine import loading, start
from engine.group import PeerLost
from engine.guides import Compiler, compiler_for
from engine.hardware import is_device_fault
from engine.loading import Prepared
from engine.progress import Board, Phase
from engine.ranks import Seat
from engine.server import IDLE_TURN_SECONDS, Server
from engine.settings import EngineSettings, Orders, StartError
from handler.metrics import StepMetrics, claim_files
from handler.status import RunFolder, read, write

log = structlog.get_logger(target="engine")

# A rank that has lost another lingers, so that the watchdog sees which of them ended first.
PEER_LOST_SECONDS = 2.0


def run(folder: RunFolder, launch: Launch, own_path: str, spare: str = "") -> None:
    board = Board.open(ProcessFolder(Path(own_path)).progress)
    settings = read(folder.engine_settings, EngineSettings)
    spare_bytes = linux.usable_memory_bytes() // 2 if launch.settings.standby else 0
    with _noting_refusal(board):
        prepared = loading.prepare(settings, board, spare_bytes, first=not spare)
    compiler = compiler_for(settings)
    gc.collect()
    linux.return_freed_memory()
    gc.freeze()  # or the collector would write to, and so copy, every page that an engine inherits
    while True:
        board.show(phase=Phase.IDLE, ready=True)
        if not select.select([0], [], [], IDLE_TURN_SECONDS)[0]:
            continue
        if not (engines := os.read(0, 4096).decode().split()):
            return
        for names in engines:
            folders = [ProcessFolder(folder.path / name) for name in names.split(",")]
            if forked := _fork_ranks(len(folders), board):
                seat = Seat(*forked, folders[0].meeting_place, folder.path)
                _be_rank(folder, folders[seat.rank], seat, launch, settings, prepared[seat.rank], compiler)


@contextmanager
def _noting_refusal(board: Board) -> Iterator[None]:
    """On the board, since an orphan's exit status reaches the supervisor only on Linux."""
    try:
        yield
    except StartError as error:
        log.error(str(error))
        board.show(refused=True)
        raise SystemExit(1) from error


def _fork_ranks(ranks: int, board: Board) -> tuple[int, list["Connection[Any, Any]"]] | None:
    """In each new process, its rank and pipes. They are forked twice, so that the supervisor adopts them."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return None
    middle, pipes = os.getpid(), [Pipe(duplex=False) for _ in range(1, ranks)]
    for rank in range(ranks):
        board.beat()  # with a large model in memory, each fork takes a while
        if not os.fork():
            while os.getppid() == middle:
                time.sleep(0.001)
            # The other ends close as they go out of scope, so a rank that ends is missed at once.
            return rank, [pipes[rank - 1][0]] if rank else [writer for _, writer in pipes]
    board.beat()
    os._exit(0)


def _be_rank(
    folder: RunFolder,
    own: ProcessFolder,
    seat: Seat,
    launch: Launch,
    settings: EngineSettings,
    prepared: Prepared,
    compiler: Compiler | None,
) -> NoReturn:
    linux.die_with(launch.supervisor)
    board = Board.open(own.progress)
    board.show(pid=os.getpid())
    os.setpgid(0, 0)  # only now: until its pid is known, it can be killed through the standby's group alone
    with own.stacks.open("a", buffering=1) as stacks:
        try:
            faulthandler.enable(stacks)
            faulthandler.register(signal.SIGUSR1, stacks)
            with _noting_refusal(board):
                if seat.rank:
                    start.follow(settings, prepared, seat, board)
                engine, capacity = start.start(settings, prepared, seat, read(own.orders, Orders), board, compiler)
            claim_files(folder.metrics)
            metrics = StepMetrics()
            engine.on_step = lambda report: metrics.observe(*report)
            server = Server(engine, socket.socket(fileno=launch.engine_listener))
            write(own.capacity, capacity)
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
