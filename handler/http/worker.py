"""gunicorn's threaded worker, with another loop: a request gets a thread only once all of it has arrived.

In gunicorn's own, a caller who sends or reads slowly keeps a thread, and `/ping` waits in line behind a flood.
"""

import errno
import selectors
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from functools import partial
from io import BytesIO
from types import SimpleNamespace
from typing import Any
from wsgiref.types import WSGIApplication

from gunicorn.http import RequestParser
from gunicorn.http.errors import NoMoreData
from gunicorn.workers.gthread import PollableMethodQueue, ThreadWorker

from mainstay.handler.http import malformed
from mainstay.handler.http.connection import Connection
from mainstay.handler.http.idle_connections import IdleConnections

HELD_BYTES = 128 << 20  # of requests and replies that have no thread
# Threads that all want the interpreter at once would slow the streams and `/ping`, and finish no sooner. So only a few
# requests are begun at a time, each making way when it ends or has had time to reach the engine.
BEGUN_AT_ONCE = 8
BEGINNING_SECONDS = 0.01
URGENT_THREADS = 8
_URGENT = (b"GET /ping ", b"POST /ping ", b"GET /health ", b"GET / ", b"GET /status ", b"GET /metrics ")


class Worker(ThreadWorker):  # type: ignore[misc]
    def __init__(
        self, app: WSGIApplication, listener: socket.socket, config: Any, log: Any, payload_limit: int
    ) -> None:
        # What gunicorn's methods use. Its own start is not called: that makes a temporary file for its arbiter.
        self.wsgi, self.sockets, self.cfg, self.log = app, [listener], config, log
        self.alive = True
        self.nr, self.max_requests = 0, sys.maxsize
        self.keepalived_conns, self.max_keepalived = (), sys.maxsize  # the lobby has those, and its own limit
        self.worker_connections = config.worker_connections
        self.tpool = self.get_thread_pool()
        self.poller = selectors.DefaultSelector()
        self.method_queue = PollableMethodQueue()
        self.method_queue.init()
        self._accepting = False

        self._payload_limit = payload_limit
        self._lobby = IdleConnections(self.poller, self._arrived)
        self._line: deque[Connection] = deque()
        self._line_bytes = 0
        self._beginning: dict[Connection, float] = {}
        self._serving = 0
        self._next_round = 0.0
        self._address = listener.getsockname()

    def run(self) -> None:
        """Serve until `handle_exit`, and on while any reply is unread. Who calls meanwhile is still answered."""
        self.poller.register(self.method_queue.fileno(), selectors.EVENT_READ, self.method_queue.run_callbacks)
        while self.alive or self._serving or self._line or self._lobby.has_unread_replies:
            self.set_accept_enabled(len(self._line) + self._serving < self.worker_connections)
            self._turn()
        self.tpool.shutdown(wait=False)

    def accept(self, listener: socket.socket) -> None:
        """All who wait, since a `/ping` may be the last of them."""
        for _ in range(self.cfg.backlog):
            full = len(self._lobby) + len(self._line) + self._serving >= self.worker_connections
            if full and not self._lobby.free_a_connection():
                return
            try:
                sock, peer = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    raise
                self._lobby.free_a_connection()
                return
            self._lobby.enter(Connection(sock, peer, self._payload_limit))

    def _turn(self) -> None:
        self.wait_for_and_dispatch_events(timeout=BEGINNING_SECONDS / 2 if self._line else 0.5)
        now, room = time.monotonic(), max(HELD_BYTES, 4 * self._payload_limit)
        self._beginning = {each: until for each, until in self._beginning.items() if until > now}
        while self._line and len(self._beginning) < BEGUN_AT_ONCE and self._serving < self.cfg.threads - URGENT_THREADS:
            connection = self._line.popleft()
            self._line_bytes -= connection.held_bytes
            self._beginning[connection] = now + BEGINNING_SECONDS
            self._begin(connection)
        while self._lobby.held_bytes + self._line_bytes > room and self._lobby.free_bytes():
            pass
        if now >= self._next_round:
            self._next_round = now + 1
            self._lobby.expire()

    def _arrived(self, connection: Connection) -> None:
        if connection.arrival.data.startswith(_URGENT):
            self._begin(connection)
        elif len(self._line) + self._serving >= self.worker_connections - URGENT_THREADS:
            self._lobby.refuse_as_overloaded(connection)  # the last descriptors are for `/ping`
        else:
            self._line.append(connection)
            self._line_bytes += connection.held_bytes

    def _begin(self, connection: Connection) -> None:
        self._serving += 1
        with suppress(RuntimeError):  # the host allows no further thread; it is queued for one that there is
            self.tpool.submit(self._serve, connection)

    def _serve(self, connection: Connection) -> None:
        arrival, rest = connection.take_request(), None
        # In pieces, since for each chunk that it reads, gunicorn copies all that it has been handed.
        pieces = iter(partial(BytesIO(arrival.data).read, 8192), b"")
        parser: Any = RequestParser(self.cfg, pieces, connection.peer)
        arrival.data.clear()
        try:
            request = next(parser)
            request._expected_100_continue = False  # the lobby has seen to it
            if arrival.oversized:
                request.force_close()
            ends = SimpleNamespace(sock=connection, client=connection.peer, server=self._address)
            with suppress(StopIteration):
                if self.handle_request(request, ends) and parser.finish_body():
                    rest = parser.unreader.take_buffered() + b"".join(pieces)
        except (OSError, NoMoreData):
            pass
        except Exception as error:
            malformed.refuse(connection, error)
        finally:
            self.method_queue.defer(self._served, connection, rest)

    def _served(self, connection: Connection, rest: bytes | None) -> None:
        """`rest` is what came after the request, or None if no other may follow."""
        self._serving -= 1
        self._beginning.pop(connection, None)
        connection.closing = rest is None
        connection.arrival.add(rest or b"")
        self._lobby.enter(connection)
