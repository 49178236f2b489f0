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
from mainstay.handler.http.poller import ConnectionPoller

HELD_BYTES = 128 << 20  # of requests and replies that have no thread
# Threads that all want the GIL at once would slow the streams and `/ping`, and finish no sooner. So only a few
# requests are started at a time, each making way when it ends or has had time to reach the engine.
MAX_STARTING = 8
STARTING_SECONDS = 0.01
URGENT_THREADS = 8
_URGENT = (b"GET /ping ", b"POST /ping ", b"GET /health ", b"GET / ", b"GET /status ", b"GET /metrics ")


class Worker(ThreadWorker):  # type: ignore[misc]
    """An HTTP worker's event loop. It accepts connections, queues whole requests, and gives each a pool thread."""

    def __init__(
        self, app: WSGIApplication, listener: socket.socket, config: Any, log: Any, payload_limit: int
    ) -> None:
        # What gunicorn's methods use. Its own start is not called: that makes a temporary file for its arbiter.
        self.wsgi = app
        self.sockets = [listener]
        self.cfg = config
        self.log = log
        self.alive = True
        self.nr = 0
        self.max_requests = sys.maxsize
        self.keepalived_conns = ()  # `ConnectionPoller` has those, and its own limit
        self.max_keepalived = sys.maxsize
        self.worker_connections = config.worker_connections
        self.tpool = self.get_thread_pool()
        self.poller = selectors.DefaultSelector()
        self.method_queue = PollableMethodQueue()
        self.method_queue.init()
        self._accepting = False

        self._payload_limit = payload_limit
        self._connections = ConnectionPoller(self.poller, self._on_request)
        self._queue: deque[Connection] = deque()  # whole requests that wait for a thread
        self._queued_bytes = 0
        self._starting: dict[Connection, float] = {}  # until when each counts as starting
        self._serving = 0
        self._next_expiry = 0.0
        self._address = listener.getsockname()

    def run(self) -> None:
        """Serve until `handle_exit`, and on while any reply is unread. New requests are still answered meanwhile."""
        self.poller.register(self.method_queue.fileno(), selectors.EVENT_READ, self.method_queue.run_callbacks)
        while self.alive or self._serving or self._queue or self._connections.has_unread_replies:
            self.set_accept_enabled(len(self._queue) + self._serving < self.worker_connections)
            self._poll_once()
        self.tpool.shutdown(wait=False)

    def accept(self, listener: socket.socket) -> None:
        """Accept all connections that wait, since a `/ping` may be the last of them."""
        for _ in range(self.cfg.backlog):
            full = len(self._connections) + len(self._queue) + self._serving >= self.worker_connections
            if full and not self._connections.evict_oldest():
                return
            try:
                sock, peer = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    raise
                self._connections.evict_oldest()
                return
            self._connections.add(Connection(sock, peer, self._payload_limit))

    def _poll_once(self) -> None:
        self.wait_for_and_dispatch_events(timeout=STARTING_SECONDS / 2 if self._queue else 0.5)  # gunicorn's
        now = time.monotonic()
        self._start_queued(now)
        self._enforce_memory_limit()
        if now >= self._next_expiry:
            self._next_expiry = now + 1
            self._connections.expire()

    def _start_queued(self, now: float) -> None:
        self._starting = {connection: until for connection, until in self._starting.items() if until > now}
        max_serving = self.cfg.threads - URGENT_THREADS
        while self._queue and len(self._starting) < MAX_STARTING and self._serving < max_serving:
            connection = self._queue.popleft()
            self._queued_bytes -= connection.held_bytes
            self._starting[connection] = now + STARTING_SECONDS
            self._start(connection)

    def _enforce_memory_limit(self) -> None:
        limit = max(HELD_BYTES, 4 * self._payload_limit)
        while self._connections.held_bytes + self._queued_bytes > limit:
            if not self._connections.evict_for_memory():
                return

    def _on_request(self, connection: Connection) -> None:
        if connection.request_buffer.data.startswith(_URGENT):
            self._start(connection)
        elif len(self._queue) + self._serving >= self.worker_connections - URGENT_THREADS:
            self._connections.refuse_as_overloaded(connection)  # the last descriptors are for `/ping`
        else:
            self._queue.append(connection)
            self._queued_bytes += connection.held_bytes

    def _start(self, connection: Connection) -> None:
        self._serving += 1
        with suppress(RuntimeError):  # the host allows no further thread; it is queued for one that there is
            self.tpool.submit(self._serve, connection)

    def _serve(self, connection: Connection) -> None:
        """Parse one request and run the app, on a pool thread."""
        request_buffer = connection.take_request()
        rest = None
        # In blocks, since for each chunk that it reads, gunicorn copies all that it has been handed.
        blocks = iter(partial(BytesIO(request_buffer.data).read, 8192), b"")
        parser: Any = RequestParser(self.cfg, blocks, connection.peer)
        request_buffer.data.clear()
        try:
            request = next(parser)
            request._expected_100_continue = False  # `ConnectionPoller` has seen to it
            if request_buffer.oversized:
                request.force_close()
            gunicorn_connection = SimpleNamespace(sock=connection, client=connection.peer, server=self._address)
            with suppress(StopIteration):
                # gunicorn's own method, which calls the Flask app of `handler/app.py`.
                if self.handle_request(request, gunicorn_connection) and parser.finish_body():
                    rest = parser.unreader.take_buffered() + b"".join(blocks)
        except (OSError, NoMoreData):
            pass
        except Exception as error:
            malformed.refuse(connection, error)
        finally:
            self.method_queue.defer(self._on_served, connection, rest)

    def _on_served(self, connection: Connection, rest: bytes | None) -> None:
        """Take a connection back from its thread. `rest` came after the request, and is None if none may follow."""
        self._serving -= 1
        self._starting.pop(connection, None)
        connection.closing = rest is None
        connection.request_buffer.add(rest or b"")
        self._connections.add(connection)
