"""What the standby and the arbiter have in common: each waits for orders, and forks processes for the supervisor.

The supervisor adopts what they fork. So it sees each process end, and none depends on the one that forked it.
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

    number: int  # an engine's rank, or a worker's seat
    progress: str
    stacks: str

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "ProcessFiles":
        return msgspec.json.decode(text, type=cls)


def report_to(own: ProcessFiles) -> tuple[Heartbeat, TextIO]:
    """Open this process's board, and the file that gets its stacks at a crash or at SIGUSR1."""
    stacks = Path(own.stacks).open("a", buffering=1)  # noqa: SIM115 (for as long as the process lives)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    return Heartbeat.open(Path(own.progress)), stacks


def orders(heartbeat: Heartbeat, each_turn: Callable[[], None] = lambda: None) -> Iterator[list[ProcessFiles]]:
    """Yield the processes of each order on standard input, and show signs of life in between."""
    lines = os.fdopen(0, "rb", buffering=0, closefd=False)  # a buffer would hide the next order from `select`
    while True:
        heartbeat.set(phase=Phase.IDLE, ready=True)
        each_turn()
        if select.select([lines], [], [], IDLE_TURN_SECONDS)[0]:
            if not (line := lines.readline()):
                return
            yield msgspec.json.decode(line, type=list[ProcessFiles])


def fork(count: int, heartbeat: Heartbeat) -> int | None:
    """Return its index in each new process, and None in this one. They are forked twice, and so become orphans."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return None
    middle = os.getpid()
    for index in range(count):
        heartbeat.beat()  # with a large model in memory, each fork takes a while
        if not os.fork():
            while os.getppid() == middle:
                time.sleep(0.001)
            return index
    heartbeat.beat()
    os._exit(0)


def settle(own: ProcessFiles, supervisor: int) -> tuple[Heartbeat, TextIO]:
    """Make a forked process known to the supervisor. Returns what `report_to` does."""
    linux.die_with(supervisor)
    heartbeat, stacks = report_to(own)
    heartbeat.set(pid=os.getpid())
    os.setpgid(0, 0)  # only now: until its pid is known, it can be killed through its parent's group alone
    return heartbeat, stacks
