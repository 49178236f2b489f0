"""Bounds what all of a worker's requests hold at once, by making the later ones wait."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mainstay.handler.errors import Dropped
from mainstay.handler.input.lanes import POLL_SECONDS


class Budget:
    """An amount that requests borrow from in the order in which they ask, so that none is starved."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def borrowed(self, amount: int, should_abort: Callable[[], bool]) -> Iterator[None]:
        """Hold an amount, which is at most the capacity. If `should_abort` is true or raises, the wait ends."""
        self._take(amount, should_abort)
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()

    def _take(self, amount: int, should_abort: Callable[[], bool]) -> None:
        turn = object()
        with self._changed:
            self._waiting.append(turn)
            try:
                while self._waiting[0] is not turn or self._free < amount:
                    if should_abort():
                        raise Dropped
                    self._changed.wait(POLL_SECONDS)
                self._free -= amount
            finally:
                self._waiting.remove(turn)
                self._changed.notify_all()
