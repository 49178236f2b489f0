"""A worker's one connection to whichever engine is alive.

The supervisor holds the listening socket, so connecting succeeds even between engines: the connection waits in the
backlog until the next one accepts it and sends its first `ActiveRequests`.
"""

import socket
import threading
import time
from contextlib import suppress

import structlog

from mainstay.engine.protocol.messages import Command, Event, Frames, frame
from mainstay.handler.generation.request_tracker import RequestTracker, TrackedChoice

log = structlog.get_logger(target="handler")

RETRY_SECONDS = 0.02
SILENT_SECONDS = 5.0  # an engine sends `ActiveRequests` each second, between its steps


class EngineClient:
    """Sends requests to the engine, and hands its events to the request tracker. It reconnects by itself."""

    def __init__(self, address: str, tracker: RequestTracker) -> None:
        self._address = address
        self._last_heard = time.monotonic()
        self._tracker = tracker
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="engine-reader", daemon=True).start()

    @property
    def connected(self) -> bool:
        return self._tracker.connected

    @property
    def silent(self) -> bool:
        return not self.connected or time.monotonic() - self._last_heard > SILENT_SECONDS

    def open(self, tracked: TrackedChoice) -> None:
        with self._lock:
            self._tracker.open(tracked)

    def extend(self, tracked: TrackedChoice, forced_ids: list[int], max_length: int) -> None:
        with self._lock:
            self._tracker.extend(tracked, forced_ids, max_length)

    def close(self, tracked: TrackedChoice) -> None:
        with self._lock:
            self._tracker.close(tracked)

    def _run(self) -> None:
        while True:
            try:
                self._connect_and_read()
            except ConnectionError:
                pass
            except Exception:  # if this thread ended, every request of the worker would wait for ever
                log.exception("The connection to the engine failed")
                time.sleep(1)
            time.sleep(RETRY_SECONDS)

    def _connect_and_read(self) -> None:
        frames = Frames(list[Event])
        outbox = None
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(self._address)
            try:
                while data := sock.recv(1 << 16):
                    self._last_heard = time.monotonic()
                    with self._lock:
                        if outbox is None:
                            outbox = _Outbox(sock)
                            self._tracker.connect(outbox.send)
                        for event in frames.feed(data):
                            self._tracker.receive(event)
            finally:
                with self._lock:
                    self._tracker.disconnect()
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)  # which also ends a write that waits


class _Outbox:
    """Sends at once what the socket takes. The rest gets a thread, so that a frozen engine blocks no request."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._unsent: list[bytes] = []
        self._lock = threading.Lock()

    def send(self, command: Command) -> None:
        data = frame([command])
        with self._lock:
            if self._unsent:
                self._unsent.append(data)
                return
            with suppress(OSError):
                sent = self._socket.send(data, socket.MSG_DONTWAIT)
                data = data[sent:]
            if data:
                self._unsent.append(data)
                threading.Thread(
                    target=self._write, args=[self._socket.dup()], name="engine-writer", daemon=True
                ).start()

    def _write(self, sock: socket.socket) -> None:
        with sock:
            try:
                while True:
                    sock.sendall(self._unsent[0])
                    with self._lock:
                        del self._unsent[0]
                        if not self._unsent:
                            return
            except OSError:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)  # whatever stopped the writing, the reader must not wait on
