"""Finds sequences that the scheduler should have run and did not, without trusting the scheduler's own queues.

Work goes by priority, and is overtaken only behind a prefill. So a sequence has a reason to wait only while every step
serves those ahead of it, while one of those is in prefill or waits for an image, while it does not fit the KV cache
beside them, or while a cohort of suspects is being tried.
"""

import sys
from collections.abc import Iterable, Iterator

from mainstay.engine.core.sequence import Priority, ScheduledChunk, Sequence
from mainstay.engine.kv_cache.manager import KVCacheManager

STARVED_AFTER_PERIODS = 3
_LAST = Priority(siblings_ahead=sys.maxsize)


class StarvationDetector:
    """Watches the steps of one period, which ends with each call of `find`."""

    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._periods_skipped: dict[Sequence, int] = {}
        self._begin_period()

    def _begin_period(self) -> None:
        self._served: set[Sequence] = set()
        self._first_prefill = _LAST
        self._ran_quarantined = False
        self._was_idle = False

    def record(self, chunks: list[ScheduledChunk]) -> None:
        self._served.update(chunk.sequence for chunk in chunks)
        prefills = (chunk.sequence.priority for chunk in chunks if chunk.size > 1 or not chunk.samples)
        self._first_prefill = min(self._first_prefill, next(prefills, _LAST))
        self._ran_quarantined |= bool(chunks[0].sequence.cohort)

    def record_idle(self) -> None:
        """Note a turn with nothing to run or to wait for. Then those ahead of a sequence are no reason to skip it."""
        self._was_idle = True

    def record_wait_for_images(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._first_prefill = min(self._first_prefill, sequence.priority)
            self._ran_quarantined |= bool(sequence.cohort)

    def find(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """End the period, and return those of the sequences that have been skipped in too many periods in a row."""
        skipped = [] if self._ran_quarantined else self._skipped(sequences)
        self._periods_skipped = {sequence: self._periods_skipped.get(sequence, 0) + 1 for sequence in skipped}
        self._begin_period()
        return [sequence for sequence in skipped if self._periods_skipped[sequence] >= STARVED_AFTER_PERIODS]

    def _skipped(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        last_served = max((sequence.priority for sequence in self._served), default=_LAST)
        due_before = self._first_prefill if self._was_idle else min(self._first_prefill, last_served)
        due = (sequence for sequence in self._fitting(sequences) if sequence.priority < due_before)
        return [sequence for sequence in due if sequence not in self._served]

    def _fitting(self, sequences: Iterable[Sequence]) -> Iterator[Sequence]:
        """Yield the sequences in order of priority, as many as the KV cache could hold together."""
        pages = 0
        for sequence in sorted(sequences, key=lambda sequence: sequence.priority):
            pages += self._kv_cache.most_pages(sequence.length)
            if pages > self._kv_cache.pool.pages:
                return
            yield sequence
