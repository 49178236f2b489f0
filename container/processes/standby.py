"""The standby: a process that imports torch, preloads the weights, and forks an engine whenever it is told to.

It never runs a step and never touches a GPU, so nothing that kills an engine has happened to it. An engine inherits the
standby's weights instead of reading them, and the standby is ready again as soon as it has forked.
"""

import gc
from multiprocessing.connection import Pipe
from pathlib import Path

from mainstay.container import linux
from mainstay.container.processes import engine, forking, handover
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.loader import load
from mainstay.engine.protocol.crash_notes import FileNotes
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.sampling.grammar import compiler_for
from mainstay.handler.protocol.shared_files import SharedFiles


def run(shared_files: SharedFiles, launch: Launch, own_files: str, channel: str) -> None:
    """Be the standby. `channel` is the descriptor on which the supervisor hands over the model."""
    heartbeat, stacks = forking.open_files(ProcessFiles.decode(own_files))
    handed, config, stores = handover.receive(int(channel), shared_files, heartbeat)
    memory_budget_bytes = linux.usable_memory_bytes() // 2 if launch.settings.standby else 0
    with engine.reporting_refusal(heartbeat, stacks):
        models = load.preload(config, heartbeat, memory_budget_bytes, is_first=not handed.beside_engine, stores=stores)
    inherited = engine.Inherited(config, models, compiler_for(config))
    gc.collect()
    linux.return_freed_memory()
    gc.freeze()  # or the collector would write to, and so copy, every page that an engine inherits
    for files_of_ranks in forking.fork_requests(heartbeat):
        if context := _fork_ranks(files_of_ranks, stores, shared_files, heartbeat):
            engine.main(launch, files_of_ranks[context.rank], context, inherited)


def _fork_ranks(
    files_of_ranks: list[ProcessFiles], stores: list[RankStores], shared_files: SharedFiles, heartbeat: Heartbeat
) -> RankContext | None:
    """Fork an engine's ranks. Return each one's context in that process, and None in the standby.

    The pipe ends that a process does not keep are closed on return, so a dead rank is missed at once.
    """
    world_size = len(files_of_ranks)
    pipes = [Pipe(duplex=False) for _ in range(1, world_size)]
    rank = forking.fork(world_size, heartbeat)
    if rank is None:
        return None
    readers = [reader for reader, _ in pipes]
    writers = [writer for _, writer in pipes]
    own_pipes = writers if rank == 0 else [readers[rank - 1]]
    return RankContext(
        rank=rank,
        pipes=own_pipes,
        rendezvous_file=Path(files_of_ranks[0].rendezvous),
        crash_notes=FileNotes(shared_files.notes),
        stores=stores[rank],
        journal_file=shared_files.journal,
    )
