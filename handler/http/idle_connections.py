"""Keeps every connection that has no thread: idle, still sending, still reading its reply, or closing.

It runs on the worker's main thread. When connections run out, whoever has been here longest goes first, and when
memory does, whoever has been still for longest among the senders or the readers, whichever hold more.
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


class IdleConnections:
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

    def enter(self, connection: Connection) -> None:
        """A new connection, or one whose thread is done with it."""
        self._hold(connection)
        self._attend(connection, replied=True)

    def refuse_as_overloaded(self, connection: Connection) -> None:
        """Take back a connection whose request has arrived, and answer it with 429."""
        self._hold(connection)
        self._evict(connection)

    def expire(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self._held if each.deadline < now]:
            self._attend(connection)  # a large socket buffer that is read slowly wakes no selector for minutes
            if connection in self._held and not connection.unsent and not connection.arrival.data:
                connection.wait_if_reading()
            if connection in self._held and connection.deadline < now:
                message = f"The request did not arrive whole: it stalled for {SENDING_SECONDS:g} s"
                self._turn_away(connection, HTTPStatus.REQUEST_TIMEOUT, "validation", message)

    def free_a_connection(self) -> bool:
        """Whether there was one."""
        if oldest := next(iter(self._held), None):
            self._evict(oldest)
            if oldest in self._held:
                self._close(oldest)
        return oldest is not None

    def free_bytes(self) -> bool:
        """Whether there were any. The last to hold some stays, or a very large reply could never be read."""
        holders = [each for each, size in self._held.items() if size]
        if len(holders) > 1:
            readers = [each for each in holders if each.unsent]
            senders = [each for each in holders if not each.unsent]
            replies_hold_more = 2 * sum(self._held[each] for each in readers) > self.held_bytes
            self._evict(min(readers if replies_hold_more else senders, key=attrgetter("moved")))
        return len(holders) > 1

    def _evict(self, connection: Connection) -> None:
        self._turn_away(connection, HTTPStatus.TOO_MANY_REQUESTS, "overloaded", "Model is overloaded")

    def _attend(self, connection: Connection, replied: bool = False) -> None:
        if connection not in self._held:  # it was evicted after the selector had named it
            return
        try:
            self._advance(connection, replied)
        except Exception as error:  # it must not end the loop that all the other callers depend on
            if not isinstance(error, OSError):
                log.exception("Dropping a caller after an unexpected error")
            self._close(connection)
            return
        if connection.discarded_bytes > MAX_DISCARDED_BYTES:
            self._close(connection)
        elif connection.arrival.complete and not connection.unsent:
            self._release(connection)
            self._on_request(connection)
        elif connection.arrival.head_too_large and not connection.unsent:
            message = f"The headers must be <= {MAX_HEAD_BYTES} bytes"
            self._turn_away(connection, HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "validation", message)
        else:
            self.held_bytes += connection.held_bytes - self._held[connection]
            self._held[connection] = connection.held_bytes
            key = self._selector.get_key(connection.socket)
            self._selector.modify(
                key.fileobj, selectors.EVENT_WRITE if connection.unsent else selectors.EVENT_READ, key.data
            )

    def _advance(self, connection: Connection, replied: bool) -> None:
        arrival = connection.arrival
        if connection.unsent:
            connection.flush()
            if connection.unsent:
                return
            replied = True
        if replied and connection.closing:
            connection.socket.shutdown(socket.SHUT_WR)
            connection.wait(LINGER_SECONDS)
        elif replied:
            connection.wait(SENDING_SECONDS if arrival.data else IDLE_SECONDS)
        if not arrival.complete:
            connection.receive()
        if arrival.awaits_continue and not arrival.complete:
            arrival.awaits_continue = False
            connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _turn_away(self, connection: Connection, status: HTTPStatus, error_type: str, message: str) -> None:
        """Only a caller in the middle of a request is told why."""
        if connection.unsent:
            log.warning("Dropping a caller who does not read", unsent_bytes=len(connection.unsent))
        if connection.unsent or not connection.take_request().data:
            self._close(connection)
            return
        log.warning(message, status=status.value, error_type=error_type)
        connection.refuse(status, error_type, message)
        self._attend(connection, replied=True)

    def _hold(self, connection: Connection) -> None:
        self._held[connection] = 0
        self._selector.register(connection.socket, selectors.EVENT_READ, lambda _: self._attend(connection))

    def _release(self, connection: Connection) -> None:
        self.held_bytes -= self._held.pop(connection)
        self._selector.unregister(connection.socket)

    def _close(self, connection: Connection) -> None:
        self._release(connection)
        connection.socket.close()
