"""The real processes and sockets behind the watchdog's ports."""

import os
import shutil
import signal
import socket
import threading
import time
from contextlib import suppress
from itertools import count

from container import nvml, shm
from container.children.launch import Launch
from container.process import Children, Process, ProcessFolder, describe_exit
from engine.messages import Capacity, Event, Failure, Frames, Submit, Token, frame
from engine.progress import Board
from engine.settings import EngineSettings, Orders
from handler.status import Gpu, RunFolder, read, write

MAX_STACKS_CHARACTERS = 6000


class _Watched:
    def __init__(self, folder: ProcessFolder, board: Board, process: Process, parent: Process | None = None) -> None:
        self.board = board
        self._folder = folder
        self._process = process
        self._parent = parent

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def ended(self) -> str | None:
        if self._process.exit_code is not None:
            return describe_exit(self._process.exit_code)
        if not self.pid and self._parent and self._parent.exit_code is not None:
            return "its standby ended before it was forked"
        return None

    @property
    def halted(self) -> bool:
        return self._process.halted

    def capacity(self) -> Capacity:
        return read(self._folder.capacity, Capacity)

    def ask_for_stacks(self) -> None:
        self._process.send(signal.SIGUSR1)

    def stacks(self) -> str:
        return self._folder.stacks.read_text(errors="replace")[-MAX_STACKS_CHARACTERS:]

    def kill(self) -> None:
        if not self.pid and self._parent:  # or it might yet be forked, with nobody watching
            self._parent.kill()
        self._process.kill()

    def discard(self) -> None:
        self._process.kill()
        if self._process.exit_code is None:
            self._process.exit_code = 1
        shutil.rmtree(self._folder.path, ignore_errors=True)


class _Probe:
    """One token, asked for as a worker would ask. It never blocks the watchdog."""

    def __init__(self, folder: RunFolder) -> None:
        self._frames = Frames(list[Event])
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        with suppress(OSError):  # then no answer comes, which is the finding
            self._socket.connect(str(folder.engine_socket))
            request = Submit(1, 0, 0, tokens=[0], prompt_length=1, max_length=2, since=time.monotonic())
            self._socket.send(frame([request]))

    def passed(self) -> bool | None:
        with suppress(OSError):
            for event in self._frames.feed(self._socket.recv(1 << 16)):
                if isinstance(event, Token | Failure):
                    return isinstance(event, Token)
        return None

    def close(self) -> None:
        self._socket.close()


class RealHost:
    def __init__(self, folder: RunFolder, launch: Launch, children: Children, settings: EngineSettings) -> None:
        self._folder = folder
        self._launch = launch
        self._children = children
        self._settings = settings
        self._numbers = count(1)
        self._standby: Process | None = None
        self._standby_input: int | None = None
        self._others_shm = shm.nccl_files()

    def start_standby(self, spare: bool) -> _Watched:
        own, board = self._new_folder("standby")
        if self._standby_input is not None:
            os.close(self._standby_input)
        stdin, self._standby_input = os.pipe()
        inherit = [self._launch.log, self._launch.engine_listener]
        arguments = ["standby", str(self._folder.path), str(own.path), *["spare"] * spare]
        self._standby = self._children.spawn(arguments, inherit, stdin)
        os.close(stdin)
        return _Watched(own, board, self._standby)

    def start_engine(self, orders: Orders) -> list[_Watched]:
        assert self._standby_input is not None
        self.clean_shm()
        ranks = [self._new_folder("engine", len(orders.suspects)) for _ in range(self._settings.shards)]
        write(ranks[0][0].orders, orders)
        with suppress(BrokenPipeError):  # the standby has just died, and the next look will show it
            os.write(self._standby_input, ",".join(own.path.name for own, _ in ranks).encode() + b"\n")
        return [self._expect(own, board) for own, board in ranks]

    def clean_shm(self) -> None:
        """Remove what engines that have ended left in /dev/shm. One rank alone leaves nothing."""
        if self._settings.shards > 1:
            shm.remove_orphans(self._others_shm)

    def probe(self) -> _Probe:
        return _Probe(self._folder)

    def inspect(self, gpus: list[Gpu]) -> None:
        # A driver that has lost its card may never answer.
        threading.Thread(target=nvml.fill, args=(gpus,), daemon=True).start()

    def _expect(self, own: ProcessFolder, board: Board) -> _Watched:
        return _Watched(own, board, self._children.expect(lambda: board.read().pid), self._standby)

    def _new_folder(self, role: str, suspects: int = 0) -> tuple[ProcessFolder, Board]:
        own = ProcessFolder(self._folder.path / f"{role}-{next(self._numbers)}")
        own.path.mkdir()
        own.progress.write_bytes(Board.blank(self._settings.max_rows, suspects))
        own.stacks.touch()
        return own, Board.open(own.progress)
