"""The timings and the outcome of one request."""

from dataclasses import dataclass, field
from itertools import pairwise


class Failure(Exception):
    """A request's end without its whole answer. `status` is HTTP's, where the server gave or implied one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(" ".join(message.split())[:300])
        self.status = status


@dataclass
class Trace:
    """One request's record. Times are of the monotonic clock."""

    requested_tokens: int
    sent: float
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    counted_tokens: int | None = None  # by the server
    prompt_tokens: int | None = None
    finished: bool = False
    refusals: int = 0
    failure: Failure | None = None
    ended: float | None = None

    @property
    def completed(self) -> bool:
        """Whether the request completed."""
        return self.ended is not None and self.failure is None

    @property
    def tokens(self) -> int:
        """The output tokens: the server's count where there is one, since an event may hold several."""
        return len(self.arrivals) if self.counted_tokens is None else self.counted_tokens

    @property
    def pauses(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    @property
    def longest_pause(self) -> float:
        return max(self.pauses, default=0.0)
