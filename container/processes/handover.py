"""What the supervisor sends a standby once the model has been fetched.

The first standby is started before that, so that it imports torch while the fetch process works.
"""

import socket
import time
from contextlib import suppress
from itertools import chain

import msgspec
from msgspec import Struct

from mainstay.engine.checkpoint import identity
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.fd_store import MAX_DESCRIPTORS, FdStore, RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.handler.protocol.shared_files import SharedFiles, read

_MAX_BYTES = 1024


class Handover(Struct, frozen=True):
    """The message. The descriptors of the stores go with it."""

    beside_engine: bool  # an engine is running, and may hold weights of its own
    is_early: bool  # the standby was started before the model was fetched
    started_at: float  # these two are monotonic times
    sent_at: float


def send(channel: socket.socket, handover: Handover, stores: list[RankStores]) -> None:
    """Send it without waiting for the standby, and close the channel."""
    descriptors = list(chain.from_iterable(chain.from_iterable(stores)))
    with channel, suppress(ConnectionError):  # the standby has died, and the watchdog's next tick will show that
        socket.send_fds(channel, [msgspec.json.encode(handover)], descriptors)


def receive(
    channel: int, shared_files: SharedFiles, heartbeat: Heartbeat
) -> tuple[Handover, EngineConfig, list[RankStores]]:
    """Wait until the model has been fetched. Return the message, the engine's config, and each rank's stores."""
    imported_at = time.monotonic()
    with socket.socket(fileno=channel) as supervisor:
        data, descriptors, _, _ = socket.recv_fds(supervisor, _MAX_BYTES, MAX_DESCRIPTORS)
    if not data:  # the supervisor has ended
        raise SystemExit(1)
    handover = msgspec.json.decode(data, type=Handover)
    config = read(shared_files.engine_config, EngineConfig)
    if handover.is_early:  # a later standby inherits these files, and is watched through all of its imports
        identity.hold(config.identities)
        head_start_seconds = min(imported_at, handover.sent_at) - handover.started_at
        heartbeat.set(head_start_ms=round(head_start_seconds * 1000))
    stores = [FdStore(*ends) for ends in zip(descriptors[::2], descriptors[1::2], strict=True)]
    return handover, config, [RankStores(*pair) for pair in zip(stores[::2], stores[1::2], strict=True)]
