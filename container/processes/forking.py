"""The fork server, which both the standby and the arbiter run: it forks processes at the supervisor's request.

The supervisor adopts what is forked. So it sees each process end, and none depends on the one that forked it.
"""

import faulthandler
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import msgspec
from msgspec import Struct

from mainstay.container import linux
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase

IDLE_TURN_SECONDS = 0.25


class ProcessFiles(Struct, frozen=True, array_like=True):
    """The files through which one process is watched."""

    index: int  # an engine's rank, or an HTTP worker's slot
    heartbeat: str
    stacks: str
    rendezvous: str = ""  # where an engine's ranks meet; only the first has one

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "ProcessFiles":
        return msgspec.json.decode(text, type=cls)


def open_files(files: ProcessFiles) -> tuple[Heartbeat, TextIO]:
    """Open this process's heartbeat, and the file that gets its stacks at a crash or at SIGUSR1."""
    stacks = Path(files.stacks).open("a", buffering=1)  # noqa: SIM115 (for as long as the process lives)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    return Heartbeat.open(Path(files.heartbeat)), stacks


def fork_requests(heartbeat: Heartbeat, each_turn: Callable[[], None] = lambda: None) -> Iterator[list[ProcessFiles]]:
    """Yield the processes that each fork request on standard input asks for, and keep the heartbeat going between."""
    lines = os.fdopen(0, "rb", buffering=0, closefd=False)  # a buffer would hide the next request from `select`
    while True:
        heartbeat.set(phase=Phase.IDLE, ready=True)
        each_turn()
        if select.select([lines], [], [], IDLE_TURN_SECONDS)[0]:
            if not (line := lines.readline()):
                return
            yield msgspec.json.decode(line, type=list[ProcessFiles])


def fork(count: int, heartbeat: Heartbeat) -> int | None:
    """Fork `count` processes. Returns its index in each of them, and None in this one.

    It is a double fork: the process in the middle exits, so the supervisor adopts the new ones.
    """
    if middle_pid := os.fork():
        os.waitpid(middle_pid, 0)
        return None
    middle_pid = os.getpid()
    for index in range(count):
        heartbeat.beat()  # with a large model in memory, each fork takes a while
        if not os.fork():
            while os.getppid() == middle_pid:
                time.sleep(0.001)
            return index
    heartbeat.beat()
    os._exit(0)


def register(files: ProcessFiles, supervisor_pid: int) -> tuple[Heartbeat, TextIO]:
    """Register a forked process with the supervisor. Returns what `open_files` does."""
    linux.die_with(supervisor_pid)
    heartbeat, stacks = open_files(files)
    heartbeat.set(pid=os.getpid())
    os.setpgid(0, 0)  # only now: until its pid is known, it can be killed through its parent's group alone
    return heartbeat, stacks
