"""A caller's socket, on which nothing blocks. gunicorn writes to it as to a socket, and what cannot leave yet waits."""

import errno
import select
import socket
import time
from contextlib import suppress
from typing import Any

from handler.http.arrival import Arrival

IDLE_SECONDS = 75.0  # longer than a load balancer's 60 s, so that it never reuses a connection that we are closing
SENDING_SECONDS = 10.0
READING_SECONDS = 30.0
# Each of these bytes buys a caller one more second, up to the limits above. So a trickle counts as a stall.
LEAST_BYTES_A_SECOND = 1000
MAX_UNSENT_BYTES = 4 << 20


class Connection:
    def __init__(self, sock: socket.socket, peer: Any, payload_limit: int) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.peer = peer
        self.arrival = Arrival(payload_limit)
        self.unsent = bytearray()
        self.closing = False  # no further request is read
        self.discarded_bytes = 0
        self.moved = time.monotonic()  # when a byte last came or went
        self.deadline = self.moved + IDLE_SECONDS
        self._payload_limit = payload_limit
        self._most_unsent = 0

    @property
    def held_bytes(self) -> int:
        return len(self.arrival.data) + len(self.unsent)

    def receive(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError
        if self.closing:
            self.discarded_bytes += len(data)
        elif not self.arrival.data:
            self.wait(SENDING_SECONDS)
        self._credit(len(data), SENDING_SECONDS)
        if not self.closing:
            self.arrival.add(data)

    def take_request(self) -> Arrival:
        taken, self.arrival = self.arrival, Arrival(self._payload_limit)
        return taken

    def has_left(self) -> bool:
        """A peek would not see the end behind a stray byte."""
        watched = select.poll()
        watched.register(self.socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(watched.poll(0))

    def wait(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def flush(self) -> None:
        with suppress(BlockingIOError):
            sent = self.socket.send(self.unsent)
            del self.unsent[:sent]
            self._credit(sent, READING_SECONDS)

    def sendall(self, data: bytes) -> None:
        if self.unsent:
            self.flush()
            if self.unsent and (len(self.unsent) > self._most_unsent or time.monotonic() > self.deadline):
                self.unsent.clear()
                self.socket.shutdown(socket.SHUT_RDWR)  # so that nothing can follow the gap
                raise BrokenPipeError(errno.EPIPE, "the caller does not read")
        if not self.unsent:
            with suppress(BlockingIOError):
                data = data[self.socket.send(data) :]
            if data:
                self.moved = time.monotonic()
                self.wait(READING_SECONDS)
                self._most_unsent = len(data) + MAX_UNSENT_BYTES  # one event may be larger than the limit
        self.unsent += data

    def gettimeout(self) -> float:
        """gunicorn asks before it writes an error."""
        return 0.0

    def shutdown(self, how: int) -> None:
        """gunicorn gives up on a reply with this and `close`. Refused, it leaves the closing to the worker."""
        raise BrokenPipeError

    def close(self) -> None:
        self.closing = True

    def _credit(self, size: int, most_seconds: float) -> None:
        self.moved = time.monotonic()
        self.deadline = min(self.deadline + size / LEAST_BYTES_A_SECOND, self.moved + most_seconds)
