"""The log relay: the only writer to the real standard output while the supervisor runs.

Every process, this one included, logs into one pipe and has its stdout and stderr on another. So even what a C
library prints comes out as JSON, lines never interleave, and a reader that stops reading blocks nobody.
"""

import mmap
import os
import queue
import re
import selectors
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec
from structlog.dev import ConsoleRenderer

from mainstay.container.logs.json_logs import REQUEST_ENDS, REQUEST_OPENS, LineAssembler, render, write_all

MAX_WAITING_BYTES = 16 << 20
PROGRESS_EVERY_SECONDS = 5.0
BAR_WIDTH = 30
READ_BYTES = 16 * mmap.PAGESIZE  # all that a pipe holds

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _fill_closed_streams() -> None:
    """Open /dev/null on any closed standard stream, or the next file to be opened would become that stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class Relay:
    """Takes over this process's stdout and stderr, and copies every process's lines to the real standard output.

    One thread reads the pipes and another writes, with a bounded queue between them.
    """

    def __init__(self, json_output: bool) -> None:
        _fill_closed_streams()
        self.stdout = os.dup(1)
        self._console = ConsoleRenderer(event_key="message") if os.isatty(self.stdout) and not json_output else None
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._queued_bytes = 0  # two counters and not one, so that each has one thread that writes it
        self._taken_bytes = 0
        self._dropped = 0
        self._next_progress = time.monotonic() + PROGRESS_EVERY_SECONDS
        self._closing = threading.Event()
        self._assembler = LineAssembler()
        self._open_requests: dict[int, dict[bytes, bytes]] = {}  # by process, and then by key
        self._read_lock = threading.Lock()
        self._log_reader, self.log_pipe = os.pipe()  # the log pipe: see `json_logs.configure`
        os.set_blocking(self._log_reader, False)
        os.set_blocking(self.log_pipe, False)
        self._stdio_reader, stdio_writer = os.pipe()
        os.dup2(stdio_writer, 1)
        os.dup2(stdio_writer, 2)
        os.close(stdio_writer)
        self._writer = threading.Thread(target=self._write_loop, name="log-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read_loop, name="log-reader", daemon=True).start()

    def close(self) -> None:
        """Wait, though not for long, until all that was logged has been written."""
        if sys.stdout:
            sys.stdout.flush()
        self._closing.set()
        self._writer.join(2)

    def lost_requests(self, pid: int) -> list[dict[str, Any]]:
        """Return the fields of each request that a process, which has ended, opened and never logged."""
        with self._read_lock:
            self._read_log_pipe()
            return [msgspec.json.decode(fields) for fields in self._open_requests.pop(pid, {}).values()]

    def _read_loop(self) -> None:
        selector = selectors.DefaultSelector()
        for pipe in (self._log_reader, self._stdio_reader):
            selector.register(pipe, selectors.EVENT_READ)
        while True:
            closing = self._closing.is_set()
            ready = selector.select(0 if closing else 0.2)
            if closing and not ready:
                self._lines.put(None)
                return
            for key, _ in ready:
                with self._read_lock:
                    if key.fd == self._log_reader:
                        self._read_log_pipe()
                    elif (data := os.read(key.fd, READ_BYTES)).strip():
                        self._queue(_wrap_text(data))  # what was written together, such as a traceback, stays together

    def _read_log_pipe(self) -> None:
        try:
            data = os.read(self._log_reader, READ_BYTES)
        except BlockingIOError:
            return
        for pid, line in self._assembler.feed(data):
            if line.startswith(REQUEST_OPENS):
                key, _, fields = line[1:].partition(b" ")
                self._open_requests.setdefault(pid, {})[key] = fields
                continue
            if line.startswith(REQUEST_ENDS):
                key, _, line = line[1:].partition(b" ")
                self._open_requests.get(pid, {}).pop(key, None)
            if line:
                self._queue(line)

    def _queue(self, line: bytes) -> None:
        if self._queued_bytes - self._taken_bytes > MAX_WAITING_BYTES:
            self._dropped += 1
            return
        if dropped := self._dropped:
            self._dropped = 0
            notice = {"event": "Log lines were dropped: the output was not being read", "lines": dropped}
            self._put(render(None, "warning", notice))
        self._put(line)

    def _put(self, line: bytes) -> None:
        self._queued_bytes += len(line)
        self._lines.put(line)

    def _write_loop(self) -> None:
        while (line := self._lines.get()) is not None:
            self._taken_bytes += len(line)
            try:
                record = msgspec.json.decode(line, type=dict)
            except (msgspec.DecodeError, UnicodeError):  # it follows half a line from a killed process of that pid
                line = _wrap_text(line)
                record = msgspec.json.decode(line)
            text = self._format_for_terminal(record) if self._console else self._format_as_json(line, record)
            with suppress(OSError):
                write_all(self.stdout, text)

    def _format_as_json(self, line: bytes, record: dict[str, Any]) -> bytes:
        if "done" in record:  # a progress line
            if time.monotonic() < self._next_progress:
                return b""
            self._next_progress = time.monotonic() + PROGRESS_EVERY_SECONDS
        return line + b"\n"

    def _format_for_terminal(self, record: dict[str, Any]) -> bytes:
        assert self._console
        erase = "\r\x1b[K"
        if "done" in record:
            bar = "█" * (BAR_WIDTH * record["done"] // max(record["total"], 1))
            counts = f"{record['done']}/{record['total']} {record['unit']}"
            return f"{erase}{record['message']} {bar:░<{BAR_WIDTH}} {counts}".encode()
        shown = {
            name: _escape_controls(value) for name, value in record.items() if name not in ("span", "spans", "target")
        }
        shown |= {"timestamp": record["timestamp"][11:19], "level": record["level"].lower()}
        if stacks := shown.pop("stacks", ""):
            shown["stack"] = stacks
        return f"{erase}{self._console(None, '', shown)}\n".encode()


def _escape_controls(value: Any) -> Any:
    """Escape control characters. A field may quote a caller, whose escape sequences must not reach the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], value) if isinstance(value, str) else value


def _wrap_text(data: bytes) -> bytes:
    """Make a JSON line of what was printed and not logged."""
    return render(None, "warning", {"event": data.decode(errors="replace").strip(), "target": "stderr"})
