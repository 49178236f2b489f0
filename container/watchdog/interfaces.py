"""The interfaces through which the watchdog acts. `supervisor/host.py` has the real ones, and the tests have fakes."""

from collections.abc import Sequence
from typing import Protocol

from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.protocol.shared_files import Gpu


class WatchedProcess(Protocol):
    """One rank of an engine, a standby, an HTTP worker or the arbiter."""

    heartbeat: Heartbeat

    @property
    def pid(self) -> int:
        """Its process id, or 0 until it has been forked."""

    @property
    def ended(self) -> str | None:
        """How it ended, once it has been reaped and its memory is free. None until then."""

    @property
    def killed_or_stopped(self) -> bool:
        """Whether it got SIGKILL or is stopped. Both are done to a process from outside."""

    @property
    def cpu_seconds(self) -> float: ...

    def capacity(self) -> Capacity:
        """Return what an engine that is ready can serve."""

    def dump_stacks(self) -> None:
        """Ask it to write its threads' stacks, without waiting for that."""

    def stacks(self) -> str:
        """Return the stacks, or the exception, that it has written so far."""

    def kill(self) -> None: ...

    def close(self) -> None:
        """Release the files through which it was watched."""


class ProbeRequest(Protocol):
    """A health probe's one-token request, on its way through the engine."""

    def passed(self) -> bool | None:
        """Return whether it got its token, or None while there is no answer."""

    def close(self) -> None: ...


class EngineHost(Protocol):
    """Starts standbys and engines for `Watchdog`."""

    def start_standby(self, beside_engine: bool) -> WatchedProcess:
        """Start a standby. Beside a running engine, it may find less memory free than the first did."""

    def start_engine(self, restart_state: RestartState) -> Sequence[WatchedProcess]:
        """Fork an engine's ranks from the latest standby."""

    def start_spare(self, restart_state: RestartState) -> Sequence[WatchedProcess]:
        """Fork an engine that waits to be promoted before it takes over the KV cache."""

    def promote(self, spare: Sequence[WatchedProcess], restart_state: RestartState) -> None:
        """Let a spare engine go on with its start."""

    def oom_kills(self) -> int:
        """Return how many of the server's processes the kernel has killed for lack of memory."""

    def query_nvml(self, gpus: list[Gpu]) -> None:
        """Have NVML's reports on these GPUs filled in, without waiting for them."""

    def send_probe(self) -> ProbeRequest: ...


class HttpHost(Protocol):
    """Starts arbiters and HTTP workers for `HttpWatchdog`."""

    def start_arbiter(self) -> WatchedProcess: ...

    def start_worker(self, index: int) -> WatchedProcess:
        """Fork a worker from the latest arbiter."""

    def log_lost_requests(self, pid: int) -> list[str]:
        """Log each request that a process held when it ended, and return their keys."""

    def new_supervisor_freeze(self) -> float | None:
        """Return the monotonic time at which the supervisor froze, once for each freeze that the arbiter detects."""
