"""Carries a batch transform job's call from its HTTP body to its HTTP reply.

The reply begins only when every record has its line. So a call that fails has a status, and SageMaker sends it again.
"""

import secrets
import select
import time
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

from flask import Response, request

from mainstay.handler.api.body import read_bytes
from mainstay.handler.api.respond import request_headers
from mainstay.handler.batch.record import Call
from mainstay.handler.batch.window import Window
from mainstay.handler.errors import RequestError
from mainstay.handler.generation.context import callers_request_id
from mainstay.handler.http.auth import require_key
from mainstay.handler.http.connection import Connection
from mainstay.handler.protocol import batch_lines
from mainstay.handler.worker_state import WorkerState

IN_MEMORY_BYTES = 16 << 20  # of one call's answers; more go to a temporary file
PIECE_BYTES = 1 << 20


class Answers:
    """A call's lines, which are added in any order and read in that of their records."""

    def __init__(self) -> None:
        self.size = 0
        self._file = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._places: dict[int, tuple[int, int]] = {}  # each line's offset and length

    def add(self, index: int, line: bytes) -> None:
        self._places[index] = (self.size, len(line))
        self.size += self._file.write(line)

    def pieces(self) -> Iterator[bytes]:
        """Yield all the lines, joined into pieces of about `PIECE_BYTES`."""
        piece = bytearray()
        for index in range(len(self._places)):
            offset, length = self._places[index]
            self._file.seek(offset)
            piece += self._file.read(length)
            if len(piece) >= PIECE_BYTES or index == len(self._places) - 1:
                yield bytes(piece)
                piece.clear()

    def close(self) -> None:
        self._file.close()


def transform(state: WorkerState) -> Response:
    """Answer each record of the body with one line, in order."""
    connection: Connection = request.environ["gunicorn.socket"]
    headers = request_headers()
    call_id = callers_request_id(headers) or secrets.token_hex(8)
    call = Call(state, call_id, headers, request.remote_addr or "", connection.is_disconnected)
    try:
        require_key(state.settings.api_key)
        records = batch_lines.split(read_bytes(state.settings.payload_limit))
    except RequestError as error:
        call.new_context(call_id).end(error)  # it has no records to be logged by
        raise
    answers = Answers()
    try:
        Window(call, on_line=answers.add).run(records)
    except Exception:
        answers.close()
        raise
    # To join answers to their records, SageMaker needs the type that the job accepts.
    content_type = "application/json" if headers.get("accept") == "application/json" else batch_lines.CONTENT_TYPE
    response_headers = {"Content-Length": str(answers.size), "x-request-id": call_id}
    response = Response(_as_read(answers.pieces(), connection), headers=response_headers, content_type=content_type)
    response.call_on_close(answers.close)
    return response


def _as_read(pieces: Iterator[bytes], connection: Connection) -> Iterator[bytes]:
    """Yield each piece once the one before has left. A connection ends itself rather than hold a large backlog."""
    writable = select.poll()
    writable.register(connection.socket, select.POLLOUT)
    for piece in pieces:
        while connection.unsent and time.monotonic() <= connection.deadline:
            if writable.poll(1000):
                connection.flush()
        yield piece
