"""Decides whether a load has met a latency target, and which rate to try next. It sends nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mainstay.infra.bench.summary import percentiles, spans_ms
from mainstay.infra.bench.trace import Trace

PRECISION = 1.1  # the search ends when the best rate and the lowest that missed are within this ratio
MOST_HALVINGS = 3
MAX_RATE = 10_000.0
# Autoscaling starts an instance when the target is passed, and that takes minutes.
HEADROOM = 0.25

_SPAN_NAMES = {"first_token_ms": "the first token", "per_token_ms": "a token", "request_ms": "a request"}


class LatencyTarget(NamedTuple):
    """The most that each of some spans may take, at one percentile of the requests."""

    limits_ms: Mapping[str, float]  # by the names of `spans_ms`
    percentile: int

    def miss(self, traces: Sequence[Trace]) -> str | None:
        """Return how a load has missed the target, or None if it has met it."""
        if unanswered := sum(not trace.completed for trace in traces):
            return f"{unanswered} of {len(traces)} requests failed"
        spans = spans_ms(traces)
        for name, limit_ms in self.limits_ms.items():
            if spans[name] and (took_ms := percentiles(spans[name])[self.percentile]) > limit_ms:
                return f"{_SPAN_NAMES[name]} took {took_ms:.0f} ms at p{self.percentile}"
        return None


def falls_behind(traces: Sequence[Trace]) -> bool:
    """Return whether open requests piled up, so that a longer run at this rate would miss any target.

    The first quarter of a run only fills the server. Chance alone moves a count by about its square root.
    """
    early = mean_open(traces, 0.25, 0.5)
    late = mean_open(traces, 0.75, 1.0)
    return late > 1.25 * early + 2 * math.sqrt(early) + 1


def mean_open(traces: Sequence[Trace], start_share: float = 0.25, end_share: float = 1.0) -> float:
    """Return the mean number of open requests, over this part of the time in which they arrived."""
    first = min(trace.sent for trace in traces)
    seconds = max(trace.sent for trace in traces) - first
    start = first + start_share * seconds
    end = first + end_share * seconds
    if end <= start:
        return 1.0
    open_seconds = (min(trace.ended or end, end) - max(trace.sent, start) for trace in traces)
    return sum(max(seconds, 0) for seconds in open_seconds) / (end - start)


def next_rate(met: Sequence[float], missed: Sequence[float]) -> float | None:
    """Return the rate to try after these, or None if the search is over. It doubles or halves, and then bisects."""
    if not missed:
        return 2 * max(met) if 2 * max(met) <= MAX_RATE else None
    if not met:
        return min(missed) / 2 if len(missed) <= MOST_HALVINGS else None
    if min(missed) / max(met) <= PRECISION:
        return None
    return math.sqrt(min(missed) * max(met))


def target_concurrency(open_requests: float, instances: int) -> float:
    """Return the value for `deploy --target-concurrency`, from the open requests at the highest rate."""
    return max(round(open_requests / instances * (1 - HEADROOM), 1), 0.1)
