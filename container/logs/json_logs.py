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

# What a line may begin with, followed by a request's key and a space. See `LogWriter.open_request`.
REQUEST_OPENS = b"+"
REQUEST_ENDS = b"-"
FULL_PIPE_SECONDS = 1.0
MAX_BACKLOG_BYTES = 16 << 20
CHUNK_BYTES = select.PIPE_BUF - 16  # with its header, a chunk is still one atomic write

_LEVELS = {"warning": "WARN", "exception": "ERROR", "critical": "ERROR"}


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def render(_: object, method: str, event: EventDict) -> bytes:
    """Encode an event as one line of JSON. The leading fields are TGI's."""
    message = str(event.pop("event"))
    record = {"timestamp": timestamp(), "level": _LEVELS.get(method, method.upper()), "message": message, **event}
    try:
        return msgspec.json.encode(record, enc_hook=repr)
    except UnicodeEncodeError:  # a path or an argument that was not UTF-8
        return msgspec.json.encode({name: ascii(value).strip("'") for name, value in record.items()})


def _wait_for_room(descriptor: int, timeout_ms: float | None = None) -> bool:
    """Wait until a descriptor can be written. Returns False at the timeout."""
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    return bool(poller.poll(timeout_ms))


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of it, waiting for room even if the descriptor was handed to us as non-blocking."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            _wait_for_room(descriptor)


class _RelayPipe:
    """The relay's pipe. If it stays full the supervisor is frozen, and a thread then does the waiting."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def send(self, chunks: list[bytes]) -> None:
        with self._lock:
            if self._backlog_bytes > MAX_BACKLOG_BYTES:
                return
            for chunk in chunks:
                if not self._backlog and self._write(chunk):
                    continue
                self._backlog.append(chunk)
                self._backlog_bytes += len(chunk)
                if len(self._backlog) == 1:
                    threading.Thread(target=self._catch_up, name="log-backlog", daemon=True).start()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0

    def _write(self, chunk: bytes) -> bool:
        """Write a chunk. Returns False if the pipe stayed full."""
        while True:
            try:
                return os.write(self._descriptor, chunk) > 0
            except BlockingIOError:
                if not _wait_for_room(self._descriptor, FULL_PIPE_SECONDS * 1000):
                    return False

    def _catch_up(self) -> None:
        while True:
            if self._write(self._backlog[0]):
                with self._lock:
                    self._backlog_bytes -= len(self._backlog.popleft())
                    if not self._backlog:
                        return


class LogWriter:
    """Sends a process's log lines to the relay, in chunks that a pipe keeps whole.

    A chunk is `PID MORE TEXT`, where MORE is 0 in the last chunk of a line. `LineAssembler` joins them again. A lock
    between processes would be simpler, but a process that froze while holding it would silence the watchdog.
    """

    def __init__(self, descriptor: int) -> None:
        self._pipe = _RelayPipe(descriptor)
        self._end_marks: dict[int, bytes] = {}  # by thread, for its next line
        self._diversion: Callable[[bytes], object] | None = None

    def divert(self, write: Callable[[bytes], object] | None) -> None:
        """Give the lines to `write`, or with None to the relay again. It still hears which requests open and end."""
        self._diversion = write

    def write(self, line: bytes) -> None:
        if line and (divert := self._diversion):
            divert(line)
            line = b""
        self._send(self._end_marks.pop(threading.get_ident(), b"") + line.removesuffix(b"\n"))

    def _send(self, line: bytes) -> None:
        chunks = []
        for start in range(0, len(line), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            more = b"1" if end < len(line) else b"0"
            chunks.append(b"%d %s %s\n" % (os.getpid(), more, line[start:end]))
        self._pipe.send(chunks)

    def flush(self) -> None:
        """Do nothing, since nothing is buffered. structlog calls it."""

    def open_request(self, key: str, fields: dict[str, Any]) -> None:
        """Tell the relay the fields of the line to log if this process dies before the request ends."""
        self._send(b"%s%s %s" % (REQUEST_OPENS, key.encode(), msgspec.json.encode(fields)))

    @contextmanager
    def ending_request(self, key: str) -> Iterator[None]:
        """Withdraw those fields with the line that is logged in here. One write does both, so no kill comes between."""
        self._end_marks[threading.get_ident()] = b"%s%s " % (REQUEST_ENDS, key.encode())
        yield
        self.write(b"")  # the mark alone, if the log's level has dropped the line


class LineAssembler:
    """Joins the chunks of every process's `LogWriter` into lines."""

    def __init__(self) -> None:
        self._unread = b""
        self._partial_lines: dict[int, bytes] = {}

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield each whole line, after its writer's process id."""
        *chunks, self._unread = (self._unread + data).split(b"\n")
        for chunk in chunks:
            writer, more, text = chunk.split(b" ", 2)
            pid = int(writer)
            self._partial_lines[pid] = self._partial_lines.get(pid, b"") + text
            if more == b"0":
                yield pid, self._partial_lines.pop(pid)


class _ForwardToStructlog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.ERROR)
        structlog.get_logger().log(level, record.getMessage(), target=record.name, exc_info=record.exc_info)


def configure(descriptor: int, level: str) -> LogWriter:
    """Send structlog, `logging`, warnings and uncaught exceptions to the relay's pipe."""
    log_writer = LogWriter(descriptor)
    structlog.configure(
        processors=[structlog.processors.format_exc_info, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.BytesLoggerFactory(cast(BinaryIO, log_writer)),
    )
    # Libraries are heard only when they warn: below that they print URLs and callers' text.
    logging.basicConfig(handlers=[_ForwardToStructlog()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)

    def uncaught(*exc_info: Any) -> None:
        structlog.get_logger().error("Uncaught exception", target="python", exc_info=exc_info)

    sys.excepthook = uncaught
    threading.excepthook = lambda args: uncaught(args.exc_type, args.exc_value, args.exc_traceback)
    return log_writer
