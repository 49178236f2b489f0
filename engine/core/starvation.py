"""Finds sequences that the scheduler should have run and did not, without trusting the scheduler's own lists.

Work goes by priority, and is overtaken only behind a prompt. So a sequence has a reason to wait only while all steps
serve those ahead of it, while the prompt of one of those is being computed, while it does not fit the pool beside them,
or while suspects are being tried.
"""

import sys
from collections.abc import Iterable, Iterator

from mainstay.engine.core.scheduler import Priority, ScheduledChunk, Sequence
from mainstay.engine.kv_cache.page_pool import PagePool

PATIENCE_ROLL_CALLS = 3
_LAST = Priority(sys.maxsize)


class Starvation:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._served: set[Sequence] = set()
        self._first_prompt = _LAST
        self._tried_suspect = False
        self._passed_over: dict[Sequence, int] = {}

    def saw(self, rows: list[ScheduledChunk]) -> None:
        self._served.update(row.sequence for row in rows)
        prompts = (row.sequence.priority for row in rows if row.size > 1 or not row.samples)
        self._first_prompt = min(self._first_prompt, next(prompts, _LAST))
        self._tried_suspect |= rows[0].sequence.suspect

    def find(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Close one period between roll calls, and name those passed over for too many in a row."""
        served, self._served = self._served, set()
        excused, self._tried_suspect = self._tried_suspect, False
        first_prompt, self._first_prompt = self._first_prompt, _LAST
        due_before = min(first_prompt, max((each.priority for each in served), default=_LAST))
        due = [] if excused else [each for each in self._fitting(sequences) if each.priority < due_before]
        skipped = [each for each in due if each not in served]
        self._passed_over = {each: self._passed_over.get(each, 0) + 1 for each in skipped}
        return [each for each in skipped if self._passed_over[each] >= PATIENCE_ROLL_CALLS]

    def _fitting(self, sequences: Iterable[Sequence]) -> Iterator[Sequence]:
        """Yield the first in line, as many as the pool could hold together."""
        pages = 0
        for sequence in sorted(sequences, key=lambda each: each.priority):
            pages += self._pool.pages_for(sequence.length)
            if pages > self._pool.pages:
                return
            yield sequence
