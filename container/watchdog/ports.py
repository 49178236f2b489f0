"""What the watchdog needs from the world."""

from collections.abc import Sequence
from typing import Protocol

from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.protocol.run_dir import Gpu


class Watched(Protocol):
    """One rank of an engine, a standby, a worker or the arbiter."""

    heartbeat: Heartbeat

    @property
    def pid(self) -> int: ...

    @property
    def ended(self) -> str | None:
        """How it ended, once it is wholly gone and its memory is free."""

    @property
    def halted(self) -> bool:
        """It was killed outright or is stopped. That is done to a process from outside."""

    def capacity(self) -> Capacity: ...

    def ask_for_stacks(self) -> None: ...

    def stacks(self) -> str: ...

    def kill(self) -> None: ...

    def discard(self) -> None: ...


class WebProcess(Watched, Protocol):
    @property
    def cpu_seconds(self) -> float: ...


class WebHost(Protocol):
    def start_arbiter(self) -> WebProcess: ...

    def start_worker(self, seat: int) -> WebProcess:
        """Fork a worker from the latest arbiter."""

    def log_lost_requests(self, pid: int) -> list[str]:
        """Log each request that a process held when it ended, and return their keys."""


class Probe(Protocol):
    def passed(self) -> bool | None:
        """`None` while there is no answer."""

    def close(self) -> None: ...


class Host(Protocol):
    def start_standby(self, spare: bool) -> Watched:
        """A spare one starts beside an engine that it will not share memory with."""

    def start_engine(self, orders: RestartState) -> Sequence[Watched]:
        """Fork an engine's ranks from the latest standby."""

    def inspect(self, gpus: list[Gpu]) -> None:
        """Have these filled in, without waiting for it."""

    def probe(self) -> Probe: ...
