"""Sends all that a process logs, warns of or dies of to one descriptor, as a JSON object a line."""

import logging
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, BinaryIO, cast

import msgspec
import structlog
from structlog.typing import EventDict

# What a line may begin with, followed by a request's key and a space. See `Log.open_request`.
OPENS, ENDS = b"+", b"-"
FULL_PIPE_SECONDS = 1.0
MAX_BACKLOG_BYTES = 16 << 20

_LEVELS = {"warning": "WARN", "exception": "ERROR", "critical": "ERROR"}


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def render(_: object, method: str, event: EventDict) -> bytes:
    """The leading fields are TGI's."""
    message = str(event.pop("event"))
    record = {"timestamp": timestamp(), "level": _LEVELS.get(method, method.upper()), "message": message, **event}
    try:
        return msgspec.json.encode(record, enc_hook=repr)
    except UnicodeEncodeError:  # a path or an argument that was not UTF-8
        return msgspec.json.encode({name: ascii(value).strip("'") for name, value in record.items()})


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of it, waiting for room even if the descriptor was handed to us as non-blocking."""
    room = select.poll()
    room.register(descriptor, select.POLLOUT)
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            room.poll()


class _Pipe:
    """The relay's pipe. If it stays full the supervisor is frozen, and a thread then does the waiting."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def send(self, pieces: list[bytes]) -> None:
        with self._lock:
            if self._backlog_bytes > MAX_BACKLOG_BYTES:
                return
            for piece in pieces:
                if not self._backlog and self._write(piece):
                    continue
                self._backlog.append(piece)
                self._backlog_bytes += len(piece)
                if len(self._backlog) == 1:
                    threading.Thread(target=self._catch_up, name="log-backlog", daemon=True).start()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0

    def _write(self, piece: bytes) -> bool:
        """Return whether it was written."""
        while True:
            try:
                return os.write(self._descriptor, piece) > 0
            except BlockingIOError:
                room = select.poll()
                room.register(self._descriptor, select.POLLOUT)
                if not room.poll(FULL_PIPE_SECONDS * 1000):
                    return False

    def _catch_up(self) -> None:
        while True:
            if self._write(self._backlog[0]):
                with self._lock:
                    self._backlog_bytes -= len(self._backlog.popleft())
                    if not self._backlog:
                        return


class Log:
    """Writes a line as pieces that a pipe keeps whole, each headed by its writer. `Joiner` puts them together again.

    A lock between processes would be simpler, but one that froze while holding it would silence the watchdog.
    """

    def __init__(self, descriptor: int) -> None:
        self._pipe = _Pipe(descriptor)
        self._marks: dict[int, bytes] = {}  # by thread, for its next line
        self._diversion: Callable[[bytes], object] | None = None

    def divert(self, write: Callable[[bytes], object] | None) -> None:
        """Give the lines to `write`, or with None to the relay again. It still hears which requests open and end."""
        self._diversion = write

    def write(self, line: bytes) -> None:
        if line and (divert := self._diversion):
            divert(line)
            line = b""
        self._send(self._marks.pop(threading.get_ident(), b"") + line.removesuffix(b"\n"))

    def _send(self, line: bytes) -> None:
        size = select.PIPE_BUF - 16
        pieces = [
            b"%d %d %s\n" % (os.getpid(), start + size < len(line), line[start : start + size])
            for start in range(0, len(line), size)
        ]
        self._pipe.send(pieces)

    def flush(self) -> None:
        """Nothing is buffered."""

    def open_request(self, key: str, fields: dict[str, Any]) -> None:
        """Leave with the relay the fields of the line to be logged if this process dies before the request ends."""
        self._send(b"%s%s %s" % (OPENS, key.encode(), msgspec.json.encode(fields)))

    @contextmanager
    def ending_request(self, key: str) -> Iterator[None]:
        """The line logged in here also withdraws those fields. One write does both, so no kill can come between."""
        self._marks[threading.get_ident()] = b"%s%s " % (ENDS, key.encode())
        yield
        self.write(b"")  # the mark alone, if the log's level has dropped the line


class Joiner:
    def __init__(self) -> None:
        self._unread = b""
        self._begun: dict[int, bytes] = {}

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield each whole line, after its writer's process id."""
        *pieces, self._unread = (self._unread + data).split(b"\n")
        for piece in pieces:
            writer, more, text = piece.split(b" ", 2)
            pid = int(writer)
            self._begun[pid] = self._begun.get(pid, b"") + text
            if more == b"0":
                yield pid, self._begun.pop(pid)


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.ERROR)
        structlog.get_logger().log(level, record.getMessage(), target=record.name, exc_info=record.exc_info)


def configure(descriptor: int, level: str) -> Log:
    log = Log(descriptor)
    structlog.configure(
        processors=[structlog.processors.format_exc_info, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.BytesLoggerFactory(cast(BinaryIO, log)),
    )
    # Libraries are heard only when they warn: below that they print URLs and callers' text.
    logging.basicConfig(handlers=[_Forward()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)

    def uncaught(*exc_info: Any) -> None:
        structlog.get_logger().error("Uncaught exception", target="python", exc_info=exc_info)

    sys.excepthook = uncaught
    threading.excepthook = lambda args: uncaught(args.exc_type, args.exc_value, args.exc_traceback)
    return log
