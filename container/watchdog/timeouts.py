"""How long a process may go without progress. Every figure but the floor comes from what was measured."""

from collections import deque
from statistics import median_low

STEP_FACTOR = 5
START_FACTOR = 5
RESTART_SHARE = 0.5
SAMPLES = 5


class Timeouts:
    def __init__(self, hang_seconds: float, load_seconds: float) -> None:
        self._hang_seconds = hang_seconds
        self._load_seconds = load_seconds
        self._steps: dict[int, deque[tuple[float, int]]] = {}  # recent (seconds, work), by the work's power of two
        self._starts: dict[str, float] = {}
        self.restart_seconds = 0.0

    @property
    def floor(self) -> float:
        """The more a needless restart would cost, the surer we must be."""
        return self._hang_seconds + RESTART_SHARE * self.restart_seconds

    def saw_step(self, work: int, seconds: float) -> None:
        self._steps.setdefault(work.bit_length(), deque(maxlen=SAMPLES)).append((seconds, work))

    def saw_start(self, role: str, seconds: float) -> None:
        self._starts[role] = max(seconds, self._starts.get(role, 0.0))

    def for_step(self, work: int) -> float:
        if not work or not self._steps:
            return self.floor
        nearest = min(self._steps, key=lambda size: abs(size - work.bit_length()))
        seconds, measured_work = median_low(self._steps[nearest])
        # Time grows no faster than work, and a smaller step may take just as long.
        return max(self.floor, STEP_FACTOR * seconds * max(1.0, work / measured_work))

    def for_start(self, role: str) -> float:
        if role not in self._starts:
            return self._load_seconds
        return max(self.floor, min(START_FACTOR * self._starts[role], self._load_seconds))
