"""The hang timeouts, which follow from measured steps and starts, and the waits around a restart."""

from collections import deque
from statistics import median_low

STEP_FACTOR = 5
START_FACTOR = 5
KILL_FACTOR = 4
RESTART_SHARE = 0.5
STEP_SAMPLES = 5

STACK_DUMP_SECONDS = 0.15  # how long a failed process gets to dump its stacks, before SIGKILL
MIN_KILL_SECONDS = 10.0  # how long it may then take to end
MAX_BACKOFF_SECONDS = 30.0


def backoff_seconds(failures: int) -> float:
    """Return the wait before a restart, after this many failures in a row: none at first, then 1, 2, 4... seconds."""
    if failures < 3:
        return 0.0
    doublings = min(failures - 3, 16)
    return min(2.0**doublings, MAX_BACKOFF_SECONDS)


class Timeouts:
    """How many seconds an engine or a standby may go without a heartbeat before it counts as hung."""

    def __init__(self, hang_seconds: float, load_seconds: float) -> None:
        self.restart_seconds = 0.0  # what a restart is expected to take, without a spare engine
        self.has_ready_spare = False
        self._hang_seconds = hang_seconds
        self._load_seconds = load_seconds
        self._steps: dict[int, deque[tuple[float, int]]] = {}  # recent (seconds, work), by the work's power of two
        self._slowest_starts: dict[str, float] = {}  # by role

    @property
    def minimum(self) -> float:
        """The minimum hang timeout. The more a needless restart would cost, the longer it is."""
        return self._hang_seconds if self.has_ready_spare else self._minimum_without_spare

    @property
    def _minimum_without_spare(self) -> float:
        return self._hang_seconds + RESTART_SHARE * self.restart_seconds

    def record_step(self, work: int, seconds: float) -> None:
        self._steps.setdefault(work.bit_length(), deque(maxlen=STEP_SAMPLES)).append((seconds, work))

    def record_start(self, role: str, seconds: float) -> None:
        self._slowest_starts[role] = max(seconds, self._slowest_starts.get(role, 0.0))

    def for_step(self, work: int) -> float:
        """Return the hang timeout of a step of this size, from the latest steps of the nearest size."""
        if not work or not self._steps:
            return self.minimum
        nearest = min(self._steps, key=lambda size: abs(size - work.bit_length()))
        seconds, measured_work = median_low(self._steps[nearest])
        # Time grows no faster than work, and a smaller step may take just as long.
        return max(self.minimum, STEP_FACTOR * seconds * max(1.0, work / measured_work))

    def for_start(self, role: str) -> float:
        """Return the hang timeout of an engine or a standby that is not ready yet."""
        if role not in self._slowest_starts:
            return self._load_seconds
        return max(self.minimum, min(START_FACTOR * self._slowest_starts[role], self._load_seconds))

    def for_kill(self) -> float:
        """Return how long a killed engine may take to end. One that is slow to start may be slow to end."""
        return max(MIN_KILL_SECONDS, KILL_FACTOR * self._minimum_without_spare)
