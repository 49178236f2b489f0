"""A caller's socket, on which nothing blocks. gunicorn writes to it as to a socket, and what cannot leave yet waits."""

import errno
import fcntl
import select
import socket
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

import msgspec

from mainstay.handler.errors import ErrorReply
from mainstay.handler.http.request_buffer import RequestBuffer

IDLE_SECONDS = 75.0  # longer than a load balancer's 60 s, so that it never reuses a connection that we are closing
SENDING_SECONDS = 10.0
READING_SECONDS = 30.0
# Each of these bytes buys a caller one more second, up to the limits above. So a trickle counts as a stall.
MIN_BYTES_PER_SECOND = 1000
MAX_UNSENT_BYTES = 4 << 20
_REPLY_START = b"HTTP/1."
AHEAD_SECONDS = 0.2  # between two bytes of that, when they are sent ahead


class Connection:
    """One client connection: the request that is arriving, the reply bytes that wait, and the deadline for both."""

    def __init__(self, sock: socket.socket, peer: Any, payload_limit: int) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.peer = peer
        self.request_buffer = RequestBuffer(payload_limit)
        self.unsent = bytearray()
        self.closing = False  # no further request is read
        self.discarded_bytes = 0
        self.last_active = time.monotonic()  # when a byte last came or went
        self.deadline = self.last_active + IDLE_SECONDS
        self._payload_limit = payload_limit
        self._max_unsent = 0
        self._corked: list[bytes] | None = None
        self._reply_begun = False
        self._sent_ahead = b""
        self._next_ahead = 0.0
        self._last_in_transit = 0

    @property
    def held_bytes(self) -> int:
        return len(self.request_buffer.data) + len(self.unsent)

    @property
    def in_transit(self) -> int:
        """The bytes that the kernel has taken from us and the caller has not. They are lost if the container ends."""
        with suppress(OSError):
            return int.from_bytes(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return 0

    def extend_if_reading(self) -> None:
        """Give more time to a caller who is still taking its reply from the kernel."""
        last = self._last_in_transit
        self._last_in_transit = self.in_transit
        if self._last_in_transit not in (0, last):
            self.set_timeout(READING_SECONDS)

    def receive(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError
        if self.closing:
            self.discarded_bytes += len(data)
        elif not self.request_buffer.data:
            self.set_timeout(SENDING_SECONDS)
        self._credit(len(data), SENDING_SECONDS)
        if not self.closing:
            self.request_buffer.add(data)

    def take_request(self) -> RequestBuffer:
        """Return the buffered request, and begin a new buffer for the next."""
        self._reply_begun = False
        request = self.request_buffer
        self.request_buffer = RequestBuffer(self._payload_limit)
        return request

    def is_disconnected(self) -> bool:
        """Tell whether the caller has closed its socket, and not only its sending half.

        The two look the same until something is written, which a closed socket answers with a reset. So if the reply
        has not begun, its first bytes are sent ahead, one at a time: a proxy needs several to pass the reset on.
        """
        poller = select.poll()
        poller.register(self.socket, select.POLLRDHUP)  # a peek would stop at a stray byte
        if not poller.poll(0):
            return False
        if not self._reply_begun and self._sent_ahead != _REPLY_START and time.monotonic() >= self._next_ahead:
            self._next_ahead = time.monotonic() + AHEAD_SECONDS
            byte = _REPLY_START[len(self._sent_ahead) :][:1]
            with suppress(OSError):
                self.socket.send(byte)
                self._sent_ahead += byte
        return any(events & (select.POLLHUP | select.POLLERR) for _, events in poller.poll(0))

    def refuse(self, status: HTTPStatus, error_type: str, message: str) -> None:
        """Send an error in TGI's shape, as the last reply."""
        body = msgspec.json.encode(ErrorReply(message, error_type))
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nConnection: close\r\nContent-Type: application/json\r\n"
        with suppress(OSError):
            self.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        self.closing = True

    def set_timeout(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def flush(self) -> None:
        with suppress(BlockingIOError):
            sent = self.socket.send(self.unsent)
            del self.unsent[:sent]
            self._credit(sent, READING_SECONDS)

    @contextmanager
    def corked(self) -> Iterator[None]:
        """Gather all that is written meanwhile, and send it in one system call."""
        gathered: list[bytes] = []
        self._corked = gathered
        try:
            yield
        finally:
            self._corked = None
        self.sendall(b"".join(gathered))

    def sendall(self, data: bytes) -> None:
        """Send what the socket takes, and buffer the rest. Raises `BrokenPipeError` if the caller does not read."""
        if self._corked is not None:
            self._corked.append(data)
            return
        if data and not self._reply_begun:
            data = data.removeprefix(self._sent_ahead)
            self._reply_begun = True
            self._sent_ahead = b""
        if self.unsent:
            self.flush()
            if self.unsent and (len(self.unsent) > self._max_unsent or time.monotonic() > self.deadline):
                self.unsent.clear()
                self.socket.shutdown(socket.SHUT_RDWR)  # so that nothing can follow the gap
                raise BrokenPipeError(errno.EPIPE, "the caller does not read")
        if not self.unsent:
            with suppress(BlockingIOError):
                sent = self.socket.send(data)
                data = data[sent:]
            if data:
                self.last_active = time.monotonic()
                self.set_timeout(READING_SECONDS)
                self._max_unsent = len(data) + MAX_UNSENT_BYTES  # one event may be larger than the limit
        self.unsent += data

    def shutdown(self, how: int) -> None:
        """Refuse, so that the closing is left to the worker. gunicorn gives up on a reply with this and `close`."""
        raise BrokenPipeError

    def close(self) -> None:
        self.closing = True

    def _credit(self, size: int, max_seconds: float) -> None:
        """Extend the deadline for bytes that came or went."""
        self.last_active = time.monotonic()
        self.deadline = min(self.deadline + size / MIN_BYTES_PER_SECOND, self.last_active + max_seconds)
