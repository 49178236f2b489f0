"""Bounds the work that a caller's schema can cause."""

import time

_SLICE_SECONDS = 0.001


class OverBudget(Exception):
    """The work has taken all that it may."""


class Budget:
    """An allowance of the current thread's CPU time, which a busy machine does not shorten."""

    def __init__(self, seconds: float) -> None:
        self._last_pause = time.thread_time()
        self._end = self._last_pause + seconds

    def spend(self) -> float:
        """Return the seconds that are left, or raise `OverBudget`. Call it between small steps."""
        now = time.thread_time()
        if now >= self._end:
            raise OverBudget
        if now - self._last_pause > _SLICE_SECONDS:
            self._last_pause = now
            time.sleep(0)  # hands over the GIL, for which each write of a stream would else wait 5 ms
        return self._end - now
