"""The engine's Unix socket server: carries commands in and events out. Nothing here blocks but the idle wait."""

import selectors
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
import structlog

from mainstay.engine.core.engine import Engine
from mainstay.engine.protocol.messages import Command, Event, Frames, frame

log = structlog.get_logger(target="engine")

IDLE_TURN_SECONDS = 0.25
PREPARING_TURN_SECONDS = 0.002
# A long prompt's scores alone can be more than this, so a client is dropped only if it has also stopped reading.
MAX_UNSENT_BYTES = 16 << 20
UNREAD_SECONDS = 5.0


@dataclass(slots=True)
class _Connection:
    socket: socket.socket
    frames: Frames[Command] = field(default_factory=lambda: Frames(list[Command]))
    unsent: bytearray = field(default_factory=bytearray)
    last_sent_at: float = field(default_factory=time.monotonic)


class EngineServer:
    """Runs the engine loop, and between its steps serves the connections of the HTTP workers."""

    def __init__(
        self, engine: Engine, listener: socket.socket, admits: Callable[[socket.socket], bool] = lambda _: True
    ) -> None:
        self._engine = engine
        self._admits = admits
        self._listener = listener
        self._connections: dict[int, _Connection] = {}
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def run(self) -> NoReturn:
        while True:
            self.turn()

    def turn(self) -> None:
        """Read what has come, run one step, and write what it gave."""
        idle_seconds = PREPARING_TURN_SECONDS if self._engine.preparations.waiting else IDLE_TURN_SECONDS
        for key, ready in self._selector.select(0 if self._engine.busy else idle_seconds):
            if key.fileobj is self._listener:
                while self._accept():
                    pass
            elif ready & selectors.EVENT_READ:
                self._read(key.fd)
        # Handshakes and refusals go at once. HTTP workers resume their requests on the first, and the step may fail.
        self._send(self._engine.take_events())
        self._send(self._engine.step())

    def _send(self, outbox: dict[int, list[Event]]) -> None:
        for client, events in outbox.items():
            self._connections[client].unsent += frame(events)
        for client in [client for client, connection in self._connections.items() if connection.unsent]:
            self._write(client)

    def _accept(self) -> bool:
        """Accept one connection, and return whether there was one."""
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return False
        if not self._admits(sock):
            sock.close()
            return True
        sock.setblocking(False)
        self._connections[sock.fileno()] = _Connection(sock)
        self._selector.register(sock, selectors.EVENT_READ)
        self._engine.connect(sock.fileno())
        return True

    def _read(self, client: int) -> None:
        connection = self._connections[client]
        try:
            while data := connection.socket.recv(1 << 18):
                self._engine.receive(client, connection.frames.feed(data))
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        except msgspec.DecodeError as error:
            log.error("Dropping a connection that sent an unreadable message", error=str(error))
        self._close(client)

    def _write(self, client: int) -> None:
        connection = self._connections[client]
        try:
            del connection.unsent[: connection.socket.send(connection.unsent)]
            connection.last_sent_at = time.monotonic()
        except BlockingIOError:
            pass
        except ConnectionError:
            self._close(client)
            return
        if len(connection.unsent) > MAX_UNSENT_BYTES and time.monotonic() - connection.last_sent_at > UNREAD_SECONDS:
            log.warning("Dropping a connection that does not read; its requests will resume")
            self._close(client)
        else:
            events = selectors.EVENT_READ | selectors.EVENT_WRITE if connection.unsent else selectors.EVENT_READ
            self._selector.modify(client, events)

    def _close(self, client: int) -> None:
        self._selector.unregister(client)
        self._connections.pop(client).socket.close()
        self._engine.disconnect(client)
