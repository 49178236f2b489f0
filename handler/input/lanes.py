"""Queues a worker's large jobs by size, so that they take bounded memory and hold up no smaller job."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from mainstay.handler.errors import Dropped

Result = TypeVar("Result")

POLL_SECONDS = 0.1
_LANES = 4
_GROWTH = 3  # a lane takes jobs up to this many times as large as the lane before


class Lanes:
    """A few queues for one kind of job, each with one thread and one range of sizes."""

    def __init__(self, max_unqueued_size: int) -> None:
        self._max_unqueued_size = max_unqueued_size
        # One thread each, because malloc keeps what each thread has freed.
        self._lanes = [ThreadPoolExecutor(1, "lane") for _ in range(_LANES)]

    def run(self, work: Callable[[], Result], size: int, should_abort: Callable[[], bool]) -> Result:
        """Do a small job at once, and a large one after those of about its size.

        If `should_abort` is true or raises, the wait ends, and a job that has not begun never does.
        """
        if size <= self._max_unqueued_size:
            return work()
        fitting = (lane for lane in range(_LANES) if size <= self._max_unqueued_size * _GROWTH ** (lane + 1))
        lane = next(fitting, _LANES - 1)
        future = self._lanes[lane].submit(work)
        try:
            while not should_abort():
                if wait([future], POLL_SECONDS).done:
                    return future.result()
            raise Dropped
        finally:
            future.cancel()
