"""Keeps every connection that has no thread: idle, still sending, still reading its reply, or closing.

It runs on the worker's main thread. At the connection limit, the oldest connection is closed. At the memory limit, the
one idle longest is: among those that send a request or those that read a reply, whichever hold more bytes.
"""

import selectors
import socket
import time
from collections.abc import Callable
from http import HTTPStatus
from operator import attrgetter

import structlog

from mainstay.handler.http.connection import IDLE_SECONDS, SENDING_SECONDS, Connection
from mainstay.handler.http.request_buffer import MAX_HEAD_BYTES

log = structlog.get_logger(target="handler")

# A close with unread bytes resets the connection, and the caller may lose its reply. Some read none until they have
# sent all, so they would never see that their body was too large.
LINGER_SECONDS = 2.0
MAX_DISCARDED_BYTES = 64 << 20


class ConnectionPoller:
    """Reads requests and flushes replies without blocking, and calls `on_request` when a whole request has come."""

    def __init__(self, selector: selectors.BaseSelector, on_request: Callable[[Connection], None]) -> None:
        self.held_bytes = 0
        self._selector = selector
        self._on_request = on_request
        self._held: dict[Connection, int] = {}  # each one's bytes, in order of entry

    def __len__(self) -> int:
        return len(self._held)

    @property
    def has_unread_replies(self) -> bool:
        return any(connection.unsent or connection.in_transit for connection in self._held)

    def add(self, connection: Connection) -> None:
        """Take a new connection, or one whose thread is done with it."""
        self._register(connection)
        self._handle(connection, replied=True)

    def refuse_as_overloaded(self, connection: Connection) -> None:
        """Take back a connection whose request has arrived, and answer it with 429."""
        self._register(connection)
        self._evict(connection)

    def expire(self) -> None:
        """Close the connections that are past their deadlines."""
        now = time.monotonic()
        for connection in [held for held in self._held if held.deadline < now]:
            self._handle(connection)  # a large socket buffer that is read slowly wakes no selector for minutes
            if connection in self._held and not connection.unsent and not connection.request_buffer.data:
                connection.extend_if_reading()
            if connection in self._held and connection.deadline < now:
                message = f"The request did not arrive whole: it stalled for {SENDING_SECONDS:g} s"
                self._reject(connection, HTTPStatus.REQUEST_TIMEOUT, "validation", message)

    def evict_oldest(self) -> bool:
        """Close the oldest connection. Return False if there is none."""
        if oldest := next(iter(self._held), None):
            self._evict(oldest)
            if oldest in self._held:
                self._close(oldest)
        return oldest is not None

    def evict_for_memory(self) -> bool:
        """Evict one connection that holds bytes, and return whether one was.

        The last to hold any stays, or a very large reply could never be read.
        """
        holders = [connection for connection, size in self._held.items() if size]
        if len(holders) <= 1:
            return False
        readers = [connection for connection in holders if connection.unsent]
        senders = [connection for connection in holders if not connection.unsent]
        readers_hold_more = 2 * sum(self._held[reader] for reader in readers) > self.held_bytes
        self._evict(min(readers if readers_hold_more else senders, key=attrgetter("last_active")))
        return True

    def _evict(self, connection: Connection) -> None:
        self._reject(connection, HTTPStatus.TOO_MANY_REQUESTS, "overloaded", "Model is overloaded")

    def _handle(self, connection: Connection, replied: bool = False) -> None:
        """Move what bytes can be moved, and then hand the connection on, refuse it, or wait for its socket."""
        if connection not in self._held:  # it was evicted after the selector had named it
            return
        try:
            self._transfer(connection, replied)
        except Exception as error:  # it must not end the loop that all the other callers depend on
            if not isinstance(error, OSError):
                log.exception("Dropping a caller after an unexpected error")
            self._close(connection)
            return
        if connection.discarded_bytes > MAX_DISCARDED_BYTES:
            self._close(connection)
        elif connection.request_buffer.complete and not connection.unsent:
            self._unregister(connection)
            self._on_request(connection)
        elif connection.request_buffer.head_too_large and not connection.unsent:
            message = f"The headers must be <= {MAX_HEAD_BYTES} bytes"
            self._reject(connection, HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "validation", message)
        else:
            self.held_bytes += connection.held_bytes - self._held[connection]
            self._held[connection] = connection.held_bytes
            key = self._selector.get_key(connection.socket)
            events = selectors.EVENT_WRITE if connection.unsent else selectors.EVENT_READ
            self._selector.modify(key.fileobj, events, key.data)

    def _transfer(self, connection: Connection, replied: bool) -> None:
        request_buffer = connection.request_buffer
        if connection.unsent:
            connection.flush()
            if connection.unsent:
                return
            replied = True
        if replied and connection.closing:
            connection.socket.shutdown(socket.SHUT_WR)
            connection.set_timeout(LINGER_SECONDS)
        elif replied:
            connection.set_timeout(SENDING_SECONDS if request_buffer.data else IDLE_SECONDS)
        if not request_buffer.complete:
            connection.receive()
        if request_buffer.awaits_continue and not request_buffer.complete:
            request_buffer.awaits_continue = False
            connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _reject(self, connection: Connection, status: HTTPStatus, error_type: str, message: str) -> None:
        """End a connection. Only a caller in the middle of a request is told why."""
        if connection.unsent:
            log.warning("Dropping a caller who does not read", unsent_bytes=len(connection.unsent))
        if connection.unsent or not connection.take_request().data:
            self._close(connection)
            return
        log.warning(message, status=status.value, error_type=error_type)
        connection.refuse(status, error_type, message)
        self._handle(connection, replied=True)

    def _register(self, connection: Connection) -> None:
        self._held[connection] = 0
        self._selector.register(connection.socket, selectors.EVENT_READ, lambda _: self._handle(connection))

    def _unregister(self, connection: Connection) -> None:
        self.held_bytes -= self._held.pop(connection)
        self._selector.unregister(connection.socket)

    def _close(self, connection: Connection) -> None:
        self._unregister(connection)
        connection.socket.close()
