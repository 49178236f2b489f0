"""Runs a call's records on the call's one thread, as many at once as there are concurrency slots for."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from mainstay.handler.batch.record import Call, RecordRequest
from mainstay.handler.errors import Dropped, RequestError
from mainstay.handler.generation.dispatcher import PERIOD_SECONDS
from mainstay.handler.protocol.concurrency import ConcurrencyLimiter

SLOT_POLL_SECONDS = 0.01  # nobody is told when another call, or another worker, frees a slot

Wakeups = SimpleQueue[RecordRequest | None]  # a record that has work for its thread, or None for a turn at the slots


class SlotQueue:
    """The calls of one worker that wait for a slot. They take one each, in turn, so that none is starved."""

    def __init__(self) -> None:
        self._waiting: deque[Wakeups] = deque()
        self._lock = threading.Lock()

    def acquire(self, limiter: ConcurrencyLimiter, waiter: Wakeups) -> int | None:
        """Return a slot, or else keep the call's place."""
        with self._lock:
            if waiter not in self._waiting:
                self._waiting.append(waiter)
        slot = limiter.acquire() if self.is_next(waiter) else None
        if slot is not None:
            self.leave(waiter)
        return slot

    def is_next(self, waiter: Wakeups) -> bool:
        with self._lock:
            return bool(self._waiting) and self._waiting[0] is waiter

    def leave(self, waiter: Wakeups) -> None:
        with self._lock:
            with suppress(ValueError):
                self._waiting.remove(waiter)
            if self._waiting:
                self._waiting[0].put(None)


_SLOT_QUEUE = SlotQueue()


class Window:
    """The records of one call that are under way. `on_line` is given each one's index and line as it ends."""

    def __init__(self, call: Call, on_line: Callable[[int, bytes], None]) -> None:
        self._call = call
        self._on_line = on_line
        self._running: set[RecordRequest] = set()
        self._wakeups: Wakeups = SimpleQueue()

    def run(self, records: list[bytes]) -> None:
        """Return when every record has its line. If the call fails, those under way end with its error."""
        try:
            for index, data in enumerate(records):
                slot = self._wait_for_slot()
                record = RecordRequest(self._call, index, data, self._wakeups.put)
                self._note(record, record.start(slot))
            while self._running:
                self._advance(self._wakeups.get())
        except Exception as caught:
            error = caught if isinstance(caught, RequestError) else RequestError("Internal error in its batch")
            for record in self._running:
                record.abort(error)
            raise
        finally:
            _SLOT_QUEUE.leave(self._wakeups)

    def _wait_for_slot(self) -> int:
        while True:
            while not self._wakeups.empty():
                self._advance(self._wakeups.get())
            if (slot := _SLOT_QUEUE.acquire(self._call.state.limiter, self._wakeups)) is not None:
                return slot
            if not self._running and self._call.is_disconnected():  # a record that runs would notice
                raise Dropped
            seconds = SLOT_POLL_SECONDS if _SLOT_QUEUE.is_next(self._wakeups) else PERIOD_SECONDS
            with suppress(Empty):
                self._advance(self._wakeups.get(timeout=seconds))

    def _advance(self, record: RecordRequest | None) -> None:
        if record and record in self._running:
            self._running.remove(record)  # if it raises, it has ended
            self._note(record, record.advance())

    def _note(self, record: RecordRequest, line: bytes | None) -> None:
        if line is None:
            self._running.add(record)
        else:
            self._on_line(record.index, line)
