"""The supervisor's side of its two fork servers, the standby and the arbiter. `processes/forking.py` is theirs."""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from mainstay.container import linux
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
from mainstay.container.supervisor.process import Children, Process, describe_exit
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.protocol.shared_files import SharedFiles, read

MAX_STACKS_CHARACTERS = 6000


class Child:
    """The real `WatchedProcess`: a fork server or a process that it forks, with its heartbeat and stacks files."""

    process: Process  # `ForkServer` sets it, since the process needs `files` to start

    def __init__(
        self,
        shared_files: SharedFiles,
        index: int,
        blank_heartbeat: bytearray,
        forked_by: Process | None = None,
        leads_others: bool = False,
    ) -> None:
        self._shared_files = shared_files
        self._forked_by = forked_by
        self._owner = ExitStack()
        heartbeat_file = linux.memory_file("heartbeat", self._owner)
        stacks_file = linux.memory_file("stacks", self._owner)
        heartbeat_file.write_bytes(blank_heartbeat)
        rendezvous = str(linux.memory_file("rendezvous", self._owner)) if leads_others else ""
        self.files = ProcessFiles(index, heartbeat=str(heartbeat_file), stacks=str(stacks_file), rendezvous=rendezvous)
        self.heartbeat = Heartbeat.open(heartbeat_file)

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def ended(self) -> str | None:
        if self.process.exit_code is not None:
            return describe_exit(self.process.exit_code)
        if not self.pid and self._forked_by and self._forked_by.exit_code is not None:
            return "the process that was to fork it has ended"
        return None

    @property
    def killed_or_stopped(self) -> bool:
        return self.process.killed_or_stopped

    @property
    def cpu_seconds(self) -> float:
        return self.process.cpu_seconds

    def capacity(self) -> Capacity:
        return read(self._shared_files.capacity, Capacity)

    def dump_stacks(self) -> None:
        self.process.send_signal(signal.SIGUSR1)

    def stacks(self) -> str:
        return Path(self.files.stacks).read_text(errors="replace")[-MAX_STACKS_CHARACTERS:]

    def kill(self) -> None:
        if not self.pid and self._forked_by:  # or it might yet be forked, with nobody watching
            self._forked_by.kill()
        self.process.kill()

    def close(self) -> None:
        self.process.kill()
        if self.process.exit_code is None:  # one that was never forked will never be reaped
            self.process.exit_code = 1
        self._owner.close()


class ForkServer:
    """Starts standbys or arbiters, and sends fork requests to the standard input of the latest."""

    def __init__(self, role: str, launch: Launch, children: Children, inherit: Sequence[int]) -> None:
        self._role = role
        self._launch = launch
        self._children = children
        self._inherit = inherit
        self._latest: Process | None = None
        self._request_pipe: int | None = None

    def start(self, arguments: Sequence[str], also_inherit: Sequence[int] = ()) -> Child:
        child = Child(self._launch.shared_files, index=0, blank_heartbeat=Heartbeat.blank(0))
        if self._request_pipe is not None:
            os.close(self._request_pipe)
        stdin, self._request_pipe = os.pipe()
        command = [self._role, str(self._launch.path), child.files.encode(), *arguments]
        child.process = self._children.spawn(command, [*self._inherit, *also_inherit], stdin)
        self._latest = child.process
        os.close(stdin)
        return child

    def fork(self, indexes: Sequence[int], blank_heartbeat: bytearray) -> list[Child]:
        """Ask for a process for each index, without waiting. Each has pid 0 until it has been forked."""
        assert self._request_pipe is not None
        children = [
            self._expect_child(index, blank_heartbeat, leads_others=index == 0 and len(indexes) > 1)
            for index in indexes
        ]
        with suppress(BrokenPipeError):  # the fork server has just died, and the next tick will show that
            os.write(self._request_pipe, msgspec.json.encode([child.files for child in children]) + b"\n")
        return children

    def _expect_child(self, index: int, blank_heartbeat: bytearray, leads_others: bool) -> Child:
        child = Child(self._launch.shared_files, index, blank_heartbeat, self._latest, leads_others)
        heartbeat = child.heartbeat  # not the child itself: that cycle would keep the heartbeat's descriptor open
        child.process = self._children.track(lambda: heartbeat.read().pid)
        return child
