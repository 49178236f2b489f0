"""Carries out the watchdogs' decisions on real processes and sockets. `watchdog/interfaces.py` has the interfaces."""

import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import structlog

from mainstay.container import linux
from mainstay.container.logs.relay import Relay
from mainstay.container.processes.launch import Launch
from mainstay.container.supervisor import nvml, shm
from mainstay.container.supervisor.fork_server import Child, ForkServer
from mainstay.container.supervisor.kernel_cache import KernelCache
from mainstay.container.supervisor.process import Children
from mainstay.container.supervisor.standbys import Standbys
from mainstay.container.watchdog.interfaces import WatchedProcess
from mainstay.engine.checkpoint import identity
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Event, Failure, Frames, Submit, Token, frame
from mainstay.handler.protocol.shared_files import Gpu, read, write


class _ProbeRequest:
    """A request for one token, sent as an HTTP worker would send it. It never blocks the watchdog."""

    def __init__(self, engine_address: str) -> None:
        self._frames = Frames(list[Event])
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        request = Submit(
            ticket=1, key=0, fingerprint=0, tokens=[0], prompt_length=1, max_length=2, since=time.monotonic()
        )
        with suppress(OSError):  # then no answer comes, and the probe fails
            self._socket.connect(engine_address)
            self._socket.send(frame([request]))

    def passed(self) -> bool | None:
        with suppress(OSError):
            for event in self._frames.feed(self._socket.recv(1 << 16)):
                if isinstance(event, Token | Failure):
                    return isinstance(event, Token)
        return None

    def close(self) -> None:
        self._socket.close()


class RealEngineHost:
    """The `EngineHost` of a real server."""

    def __init__(self, launch: Launch, standbys: Standbys, config: EngineConfig, kernel_cache: KernelCache) -> None:
        self._shared_files = launch.shared_files
        self._config = config
        self._kernel_cache = kernel_cache
        self._standbys = standbys
        self._weight_descriptors = identity.hold(config.identities)  # so that a heal finds them even if deleted
        self._stores = [RankStores.create() for _ in range(config.shards)]  # the kept memory lasts as long as these
        self._foreign_shm_files = shm.nccl_files()

    def start_standby(self, beside_engine: bool) -> Child:
        return self._standbys.start(beside_engine, self._stores, self._weight_descriptors)

    def start_engine(self, restart_state: RestartState) -> list[Child]:
        return self._fork_engine(restart_state, is_spare=False)

    def start_spare(self, restart_state: RestartState) -> list[Child]:
        return self._fork_engine(restart_state, is_spare=True)

    def promote(self, spare: Sequence[WatchedProcess], restart_state: RestartState) -> None:
        self.clean_shm()
        write(self._shared_files.restart_state, restart_state)
        spare[0].heartbeat.set(is_spare=False)

    def oom_kills(self) -> int:
        return linux.oom_kills()

    def _fork_engine(self, restart_state: RestartState, is_spare: bool) -> list[Child]:
        self.clean_shm()
        self._kernel_cache.restore()
        write(self._shared_files.restart_state, restart_state)
        blank_heartbeat = Heartbeat.blank(self._config.max_batch_size)
        Heartbeat(blank_heartbeat).set(is_spare=is_spare)
        return self._standbys.fork_server.fork(range(self._config.shards), blank_heartbeat)

    def query_nvml(self, gpus: list[Gpu]) -> None:
        # On a thread, since a driver that has lost its GPU may never answer.
        threading.Thread(target=nvml.fill_reports, args=(gpus,), daemon=True).start()

    def send_probe(self) -> _ProbeRequest:
        return _ProbeRequest(self._shared_files.engine_socket)

    def clean_shm(self) -> None:
        """Remove what engines that have ended left in /dev/shm. One rank alone leaves nothing."""
        if self._config.shards > 1:
            shm.remove_orphans(self._foreign_shm_files)


class RealHttpHost:
    """The `HttpHost` of a real server."""

    def __init__(self, launch: Launch, children: Children, relay: Relay) -> None:
        self._relay = relay
        inherit = [launch.log_pipe, launch.stdout, launch.http_listener]
        self._arbiter = ForkServer("arbiter", launch, children, inherit)
        self._freeze_file = launch.last_freeze
        self._last_freeze = 0.0
        write(self._freeze_file, self._last_freeze)

    def start_arbiter(self) -> Child:
        return self._arbiter.start([])

    def start_worker(self, index: int) -> Child:
        [worker] = self._arbiter.fork([index], Heartbeat.blank(0))
        return worker

    def log_lost_requests(self, pid: int) -> list[str]:
        lost = self._relay.lost_requests(pid)
        for fields in lost:
            structlog.get_logger().error(**fields)
        return [fields["key"] for fields in lost]

    def new_supervisor_freeze(self) -> float | None:
        frozen_since = read(self._freeze_file, float)
        if frozen_since == self._last_freeze:
            return None
        self._last_freeze = frozen_since
        return frozen_since
