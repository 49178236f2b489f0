"""Runs a worker's large jobs of one kind in turn, so that they take bounded memory and hold up no smaller job."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from mainstay.handler.errors import Dropped

Result = TypeVar("Result")

WAITING_SECONDS = 0.1
_LANES = 4
_GROWTH = 3  # a lane takes jobs up to this many times as large as the lane before


class Lanes:
    def __init__(self, small: int) -> None:
        self._small = small
        # One thread each, because malloc keeps what each thread has freed.
        self._lanes = [ThreadPoolExecutor(1, "lane") for _ in range(_LANES)]

    def run(self, work: Callable[[], Result], size: int, has_left: Callable[[], bool]) -> Result:
        """Do a small job at once, and a large one after those of about its size.

        If `has_left` is true or raises, the wait ends, and a job that has not begun never does.
        """
        if size <= self._small:
            return work()
        lane = next((at for at in range(_LANES) if size <= self._small * _GROWTH ** (at + 1)), _LANES - 1)
        turn = self._lanes[lane].submit(work)
        try:
            while not has_left():
                if wait([turn], WAITING_SECONDS).done:
                    return turn.result()
            raise Dropped
        finally:
            turn.cancel()
