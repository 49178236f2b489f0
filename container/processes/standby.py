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

from mainstay.container import linux
from mainstay.container.processes import forking
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
from mainstay.engine.core.server import Server
from mainstay.engine.device.hardware import is_device_fault
from mainstay.engine.distributed.collectives import PeerLost
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.loader import load
from mainstay.engine.loader.load import Prepared
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.crash_notes import FileNotes
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.sampling.grammar import GrammarCompiler, compiler_for
from mainstay.engine.worker import startup
from mainstay.handler.observability.metric_files import count_in
from mainstay.handler.observability.metrics import StepMetrics
from mainstay.handler.protocol.run_dir import RunDir, read, write

log = structlog.get_logger(target="engine")

# A rank that has lost another lingers, so that the watchdog sees which of them ended first.
PEER_LOST_SECONDS = 2.0


def run(folder: RunDir, launch: Launch, own: str, spare: str = "") -> None:
    heartbeat, stacks = forking.report_to(ProcessFiles.decode(own))
    settings = read(folder.engine_settings, EngineConfig)
    spare_bytes = linux.usable_memory_bytes() // 2 if launch.settings.standby else 0
    with _noting_refusal(heartbeat, stacks):
        prepared = load.prepare(settings, heartbeat, spare_bytes, first=not spare)
    compiler = compiler_for(settings)
    gc.collect()
    linux.return_freed_memory()
    gc.freeze()  # or the collector would write to, and so copy, every page that an engine inherits
    for ranks in forking.orders(heartbeat):
        if forked := _fork_ranks(len(ranks), heartbeat):
            seat = RankContext(*forked, folder.rendezvous_file, FileNotes(folder.notes))
            _be_rank(folder, ranks[seat.rank], seat, launch, settings, prepared[seat.rank], compiler)


@contextmanager
def _noting_refusal(heartbeat: Heartbeat, stacks: TextIO) -> Iterator[None]:
    """On the board, since an orphan's exit status reaches the supervisor only on Linux."""
    try:
        yield
    except StartError as error:
        log.error(str(error))
        print(error, file=stacks)  # for the incident
        heartbeat.set(refused=True)
        raise SystemExit(1) from error


def _fork_ranks(ranks: int, heartbeat: Heartbeat) -> tuple[int, list["Connection[Any, Any]"]] | None:
    """In each new process, its rank and pipes. The other ends close on return, so a dead rank is missed at once."""
    pipes = [Pipe(duplex=False) for _ in range(1, ranks)]
    if (rank := forking.fork(ranks, heartbeat)) is None:
        return None
    return rank, [pipes[rank - 1][0]] if rank else [writer for _, writer in pipes]


def _be_rank(
    folder: RunDir,
    own: ProcessFiles,
    seat: RankContext,
    launch: Launch,
    settings: EngineConfig,
    prepared: Prepared,
    compiler: GrammarCompiler | None,
) -> NoReturn:
    heartbeat, stacks = forking.settle(own, launch.supervisor)
    try:
        with _noting_refusal(heartbeat, stacks):
            if seat.rank:
                startup.follow(settings, prepared, seat, heartbeat)
            engine, capacity = startup.start(
                settings, prepared, seat, read(folder.restart_state, RestartState), heartbeat, compiler
            )
        count_in(folder.metrics[-1])
        metrics = StepMetrics()
        engine.on_step = lambda report: metrics.observe(*report)
        server = Server(engine, socket.socket(fileno=launch.engine_listener), admits=linux.is_own_user)
        write(folder.capacity, capacity)
        heartbeat.set(ready=True)
        server.run()
    except SystemExit:
        pass
    except BaseException as error:
        traceback.print_exc(file=stacks)
        if is_device_fault(error):
            heartbeat.set(device_fault=True)
        elif isinstance(error, PeerLost):
            time.sleep(PEER_LOST_SECONDS)
    finally:
        os._exit(1)  # a broken device can hang the interpreter's own shutdown
