"""Starts standbys. The first gets a head start: it imports torch while the model is being fetched."""

import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from mainstay.container.processes import handover
from mainstay.container.processes.handover import Handover
from mainstay.container.processes.launch import Launch
from mainstay.container.supervisor.fork_server import Child, ForkServer
from mainstay.container.supervisor.process import Children
from mainstay.engine.protocol.fd_store import RankStores


class _Waiting(NamedTuple):
    """A standby that has not been handed the model yet."""

    child: Child
    channel: socket.socket
    started_at: float


class Standbys:
    """Starts the first standby at once, and keeps it for the watchdog's first request.

    Nobody watches it until then. If it has died or frozen meanwhile, the watchdog finds it so and replaces it.
    """

    def __init__(self, launch: Launch, children: Children) -> None:
        self.fork_server = ForkServer("standby", launch, children, [launch.log_pipe, launch.engine_listener])
        self._early: _Waiting | None = self._spawn(weight_descriptors=[])

    def start(self, beside_engine: bool, stores: list[RankStores], weight_descriptors: Sequence[int]) -> Child:
        """Return a standby that is to load the model now."""
        is_early = self._early is not None
        standby = self._early or self._spawn(weight_descriptors)
        self._early = None
        message = Handover(beside_engine, is_early, standby.started_at, sent_at=time.monotonic())
        handover.send(standby.channel, message, stores)
        return standby.child

    def _spawn(self, weight_descriptors: Sequence[int]) -> _Waiting:
        started_at = time.monotonic()
        ours, theirs = socket.socketpair()
        with theirs:
            child = self.fork_server.start([str(theirs.fileno())], [theirs.fileno(), *weight_descriptors])
        return _Waiting(child, ours, started_at)
