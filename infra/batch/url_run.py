"""Sends records to a server's URL, several at once, and yields their lines in order."""

import random
import re
import secrets
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from itertools import islice
from queue import SimpleQueue
from threading import Event, Thread
from typing import NamedTuple

import msgspec

from mainstay.handler.errors import ErrorReply, Invalid, Malformed, NotFound, RequestError
from mainstay.handler.protocol import batch_lines
from mainstay.handler.protocol.batch_lines import Record
from mainstay.infra.bench.apis import failure_in
from mainstay.infra.bench.targets import Url
from mainstay.infra.bench.trace import Failure
from mainstay.infra.errors import CommandError

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10.0
# While one long answer holds up the output, each thread may finish this many more. An interruption loses those.
AHEAD = 32
TRIES = 3  # of a record that the server fails on
_BUSY = (408, 429, 502, 503, 529)  # these say nothing of the record, so they never become its line
_NO_ROUTE = (301, 302, 307, 308, 404, 405)
_WRONG_URL_RECORDS = 10  # if so many in a row find no route at the start, the URL is at fault
_RECORD_PATH = re.compile(r"/v1(/[a-z_]+)+|/(generate|invocations)?")
_RESUME = "The lines so far are kept, and the same command goes on from there"


class Answer(NamedTuple):
    """A record's line. `failure` is what the server said, if it refused."""

    line: bytes
    was_sent: bool = True
    failure: Failure | None = None


class Sender:
    """Answers records at a URL, which has listed `model`, or else lists none.

    With `invocations`, that one route takes every body, as on SageMaker.
    """

    def __init__(
        self, target: Url, model: str | None, invocations: bool, concurrency: int, retry_seconds: float
    ) -> None:
        self._target = target
        self._model = model
        self._invocations = invocations
        self._concurrency = concurrency
        self._retry_seconds = retry_seconds
        self._tasks: SimpleQueue[tuple[bytes, Future[Answer]] | None] = SimpleQueue()
        self._stopped = Event()
        self._last_answer_time = 0.0

    def lines(self, records: Iterable[bytes], is_resumed: bool) -> Generator[bytes, None, None]:
        """Yield a line for each record. Close it to stop the threads."""
        for _ in range(self._concurrency):
            Thread(target=self._work, daemon=True).start()  # a pool's threads would hold up the exit after Ctrl-C
        try:
            futures = map(self._submit, records)
            pending = deque(islice(futures, AHEAD * self._concurrency))
            if not (is_resumed and self._model):  # which has then answered the earlier records
                _refuse_wrong_url(future.result() for future in pending)
            while pending:
                yield pending.popleft().result().line
                pending.extend(islice(futures, 1))
        finally:
            self._stopped.set()
            for _ in range(self._concurrency):
                self._tasks.put(None)

    def _submit(self, data: bytes) -> Future[Answer]:
        future: Future[Answer] = Future()
        self._tasks.put((data, future))
        return future

    def _work(self) -> None:
        while (task := self._tasks.get()) and not self._stopped.is_set():
            data, future = task
            try:
                future.set_result(self._answer(data))
            except Exception as error:
                future.set_exception(error)
                return  # the run ends at this record

    def _answer(self, data: bytes) -> Answer:
        record = Record({})
        request_id = secrets.token_hex(8)
        try:
            record = _read(data)
            path = self._path(record)
        except RequestError as error:
            refusal = ErrorReply(str(error), error.error_type)
            return Answer(record.line(refusal, error.status, request_id, str(error)), was_sent=False)
        status, reply = self._post(path, record.body, request_id)
        if status == 200 and isinstance(reply, dict | list) and not batch_lines.is_error(reply):
            return Answer(record.line(reply, status, request_id))
        failure = failure_in(reply, status)
        if status in (401, 403):
            raise CommandError(f"{failure}. Check --api-key")
        if status == 200 and not batch_lines.is_error(reply):
            raise CommandError(f"the server's answer is not JSON, so check --url: {failure}")
        error_reply = reply if batch_lines.is_error(reply) else ErrorReply(str(failure), "http")
        return Answer(record.line(error_reply, status, request_id, str(failure)), failure=failure)

    def _path(self, record: Record) -> str:
        if record.path and not _RECORD_PATH.fullmatch(record.path):  # the file is not to reach other routes
            raise NotFound("`url` must be a route under /v1, or /generate")
        if record.path or self._invocations:
            return record.path or "/invocations"
        for key, path in batch_lines.PATHS.items():
            if record.body.get(key) is not None:
                return path
        *others, last = (f"`{key}`" for key in batch_lines.PATHS)
        raise Invalid(f"the body must have {', '.join(others)} or {last}")

    def _post(self, path: str, body: batch_lines.Json, request_id: str) -> tuple[int, object]:
        """Return the status and the reply. Raises if the server stays busy or away, and answers no other record."""
        pause = FIRST_PAUSE_SECONDS
        faults = 0
        first_failure_time = None
        while True:
            try:
                status, reply = self._target.post(path, body, request_id)
                if status in _BUSY or (status in _NO_ROUTE and self._is_gone()):
                    raise failure_in(reply, status)
                faults += status >= 500
                if status < 500 or faults == TRIES:
                    self._last_answer_time = time.monotonic()
                    return status, reply
            except Failure as failure:
                now = time.monotonic()
                first_failure_time = first_failure_time or now
                if now - max(first_failure_time, self._last_answer_time) >= self._retry_seconds:
                    raise CommandError(f"after {self._retry_seconds:g} s of tries, {failure}. {_RESUME}") from None
            if self._stopped.wait(random.uniform(pause / 2, pause)):
                raise CommandError("the run has ended")
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _is_gone(self) -> bool:
        """Tell whether something else answers in the server's place, as a proxy or a tunnel does, often with 404."""
        return self._model is not None and self._target.model() != self._model


def _read(data: bytes) -> Record:
    try:
        document = msgspec.json.decode(data.rstrip())
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the body must be JSON in UTF-8: {error}") from None
    if not isinstance(document, dict):
        raise Invalid(f"the body must be a JSON object. Given: {type(document).__name__}")
    return batch_lines.read(document)


def _refuse_wrong_url(first_answers: Iterable[Answer]) -> None:
    """Raise if the server has no route for any of the first records that it got."""
    failure = None
    sent = (answer for answer in first_answers if answer.was_sent)
    for answer in islice(sent, _WRONG_URL_RECORDS):
        failure = answer.failure
        if not failure or failure.status not in _NO_ROUTE:
            return
    if failure:
        raise CommandError(f"to the first records {failure}. Check --url, and their `url` and `model`")
