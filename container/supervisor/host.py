"""The real processes and sockets behind the watchdog's ports."""

import os
import socket
import threading
import time
from contextlib import suppress

import structlog

from mainstay.container.logs.relay import Relay
from mainstay.container.processes.launch import Launch
from mainstay.container.supervisor import nvml, shm
from mainstay.container.supervisor.kernel_cache import KernelCache
from mainstay.container.supervisor.process import Children
from mainstay.container.supervisor.watched import Child, Forker
from mainstay.engine.checkpoint import identity
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Event, Failure, Frames, Submit, Token, frame
from mainstay.handler.protocol.run_dir import Gpu, RunDir, write


class _Probe:
    """One token, asked for as a worker would ask. It never blocks the watchdog."""

    def __init__(self, folder: RunDir) -> None:
        self._frames = Frames(list[Event])
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        with suppress(OSError):  # then no answer comes, which is the finding
            self._socket.connect(folder.engine_socket)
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
    def __init__(self, launch: Launch, children: Children, settings: EngineConfig, kernels: KernelCache) -> None:
        self._folder = launch.folder
        self._settings = settings
        self._kernels = kernels
        weights = identity.hold(settings.weight_files)  # so that a heal finds them even if they are deleted
        self._standby = Forker("standby", launch, children, inherit=[launch.log, launch.engine_listener, *weights])
        self._others_shm = shm.nccl_files()

    def start_standby(self, spare: bool) -> Child:
        return self._standby.start(["spare"] if spare else [])

    def start_engine(self, orders: RestartState) -> list[Child]:
        self.clean_shm()
        self._kernels.restore()
        write(self._folder.restart_state, orders)
        os.truncate(self._folder.rendezvous_file, 0)
        blank = Heartbeat.blank(self._settings.max_rows, len(orders.suspects))
        return self._standby.fork(range(self._settings.shards), blank)

    def clean_shm(self) -> None:
        """Remove what engines that have ended left in /dev/shm. One rank alone leaves nothing."""
        if self._settings.shards > 1:
            shm.remove_orphans(self._others_shm)

    def probe(self) -> _Probe:
        return _Probe(self._folder)

    def inspect(self, gpus: list[Gpu]) -> None:
        # A driver that has lost its card may never answer.
        threading.Thread(target=nvml.fill, args=(gpus,), daemon=True).start()


class RealWebHost:
    def __init__(self, launch: Launch, children: Children, relay: Relay) -> None:
        self._relay = relay
        self._arbiter = Forker("web", launch, children, inherit=[launch.log, launch.output, launch.http_listener])

    def start_arbiter(self) -> Child:
        return self._arbiter.start([])

    def start_worker(self, seat: int) -> Child:
        [worker] = self._arbiter.fork([seat], Heartbeat.blank(0))
        return worker

    def log_lost_requests(self, pid: int) -> list[str]:
        lost = self._relay.lost_requests(pid)
        for fields in lost:
            structlog.get_logger().error(**fields)
        return [fields["key"] for fields in lost]
