"""The supervisor's hold on a process that it watches, and on one that forks others for it."""

import os
import signal
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from mainstay.container import linux
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
from mainstay.container.supervisor.process import Children, Process, describe_exit
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.protocol.run_dir import read

MAX_STACKS_CHARACTERS = 6000


class Child:
    process: Process

    def __init__(self, launch: Launch, number: int, blank: bytearray, parent: Process | None = None) -> None:
        self._launch = launch
        self._parent = parent
        self._owner = ExitStack()
        progress, stacks = linux.memory_file("progress", self._owner), linux.memory_file("stacks", self._owner)
        progress.write_bytes(blank)
        self.files = ProcessFiles(number, str(progress), str(stacks))
        self.heartbeat = Heartbeat.open(progress)

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def ended(self) -> str | None:
        if self.process.exit_code is not None:
            return describe_exit(self.process.exit_code)
        if not self.pid and self._parent and self._parent.exit_code is not None:
            return "the process that was to fork it has ended"
        return None

    @property
    def halted(self) -> bool:
        return self.process.halted

    @property
    def cpu_seconds(self) -> float:
        return self.process.cpu_seconds

    def capacity(self) -> Capacity:
        return read(self._launch.folder.capacity, Capacity)

    def ask_for_stacks(self) -> None:
        self.process.send(signal.SIGUSR1)

    def stacks(self) -> str:
        return Path(self.files.stacks).read_text(errors="replace")[-MAX_STACKS_CHARACTERS:]

    def kill(self) -> None:
        if not self.pid and self._parent:  # or it might yet be forked, with nobody watching
            self._parent.kill()
        self.process.kill()

    def discard(self) -> None:
        self.process.kill()
        if self.process.exit_code is None:
            self.process.exit_code = 1
        self._owner.close()


class Forker:
    """Starts standbys or arbiters, and has the latest of them fork."""

    def __init__(self, role: str, launch: Launch, children: Children, inherit: Sequence[int]) -> None:
        self._role = role
        self._launch = launch
        self._children = children
        self._inherit = inherit
        self._latest: Process | None = None
        self._orders: int | None = None

    def start(self, arguments: Sequence[str]) -> Child:
        child = Child(self._launch, 0, Heartbeat.blank(0))
        if self._orders is not None:
            os.close(self._orders)
        stdin, self._orders = os.pipe()
        command = [self._role, str(self._launch.path), child.files.encode(), *arguments]
        child.process = self._latest = self._children.spawn(command, self._inherit, stdin)
        os.close(stdin)
        return child

    def fork(self, numbers: Iterable[int], blank: bytearray) -> list[Child]:
        assert self._orders is not None
        forked = [self._expect(number, blank) for number in numbers]
        with suppress(BrokenPipeError):  # it has just died, and the next look will show that
            os.write(self._orders, msgspec.json.encode([child.files for child in forked]) + b"\n")
        return forked

    def _expect(self, number: int, blank: bytearray) -> Child:
        child = Child(self._launch, number, blank, self._latest)
        heartbeat = child.heartbeat  # not the child itself: that cycle would keep the board's descriptor open
        child.process = self._children.expect(lambda: heartbeat.read().pid)
        return child
