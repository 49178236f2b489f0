"""The main function of an engine's process, which the standby has just forked."""

import os
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn, TextIO

import structlog

from mainstay.container import linux
from mainstay.container.processes import forking
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
from mainstay.engine.core.server import EngineServer
from mainstay.engine.device.hardware import is_device_fault
from mainstay.engine.distributed.collectives import PeerLost
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase
from mainstay.engine.sampling.grammar import GrammarCompiler
from mainstay.engine.worker import startup
from mainstay.handler.observability.metric_files import count_in
from mainstay.handler.observability.metrics import StepMetrics
from mainstay.handler.protocol.shared_files import read, write

log = structlog.get_logger(target="engine")

# A rank that has lost another lingers, so that the watchdog sees which of them ended first.
PEER_LOST_SECONDS = 2.0
PROMOTION_POLL_SECONDS = 0.01


class Inherited(NamedTuple):
    """What the standby has made ready for every engine."""

    config: EngineConfig
    models: list[Model | None]  # for each rank
    grammar_compiler: GrammarCompiler | None


def main(launch: Launch, files: ProcessFiles, context: RankContext, inherited: Inherited) -> NoReturn:
    """Run one rank of an engine. Whatever ends it is written down for the watchdog's incident."""
    heartbeat, stacks = forking.register(files, launch.supervisor_pid)
    try:
        with reporting_refusal(heartbeat, stacks):
            if context.rank:
                restart_state = read(launch.shared_files.restart_state, RestartState)
                model = inherited.models[context.rank]
                startup.run_follower(inherited.config, model, context, restart_state, heartbeat)
            server = _start_server(launch, context, inherited, heartbeat)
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


def _start_server(launch: Launch, context: RankContext, inherited: Inherited, heartbeat: Heartbeat) -> EngineServer:
    shared_files = launch.shared_files

    def wait_for_promotion() -> RestartState:
        while heartbeat.read().is_spare:
            heartbeat.set(phase=Phase.SPARE)
            time.sleep(PROMOTION_POLL_SECONDS)
        return read(shared_files.restart_state, RestartState)

    is_spare = heartbeat.read().is_spare  # first, since a promotion rewrites the restart state before it clears this
    engine, capacity = startup.start_engine(
        inherited.config,
        inherited.models[0],
        context,
        read(shared_files.restart_state, RestartState),
        heartbeat,
        inherited.grammar_compiler,
        wait_for_promotion if is_spare else None,
    )
    count_in(shared_files.metrics[-1])
    metrics = StepMetrics()
    engine.on_step = lambda report: metrics.observe(*report)
    write(shared_files.capacity, capacity)
    return EngineServer(engine, socket.socket(fileno=launch.engine_listener), admits=linux.is_own_user)


@contextmanager
def reporting_refusal(heartbeat: Heartbeat, stacks: TextIO) -> Iterator[None]:
    """Log a `StartError`, mark it on the heartbeat as a start that would fail again, and exit."""
    try:
        yield
    except StartError as error:
        log.error(str(error))
        print(error, file=stacks)  # for the incident
        heartbeat.set(start_refused=True)
        raise SystemExit(1) from error
