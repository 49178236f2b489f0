"""A clock that stands still while its owner does not run, so that a paused machine is no hang."""

# A longer gap between ticks means that the watchdog was not running either, so the rest of it is held against nobody.
MAX_TICK_SECONDS = 0.5


class RunningClock:
    """Counts the seconds in which a watchdog has been running, from 0."""

    def __init__(self, monotonic: float) -> None:
        self.now = 0.0
        self.monotonic = monotonic  # the real clock, at the latest tick
        self._paused_at = float("-inf")

    @property
    def seconds_since_pause(self) -> float:
        return self.now - self._paused_at

    def advance(self, monotonic: float) -> None:
        gap = monotonic - self.monotonic
        self.monotonic = monotonic
        self.now += min(gap, MAX_TICK_SECONDS)
        if gap > MAX_TICK_SECONDS:
            self._paused_at = self.now
