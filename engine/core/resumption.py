"""Measures what a heal cost the requests that a new engine resumes. The watchdog puts the figures in the incident."""

from collections.abc import Callable, Collection

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.protocol.heartbeat import Heartbeat

# The HTTP workers reconnect within some tens of milliseconds of an engine's start. But each needs a turn of the
# engine's loop to be accepted and another to be read, however long those take.
ARRIVAL_SECONDS = 0.5
ARRIVAL_TURNS = 3
# A resumed request claims its kept pages only once it is prepared. But it may wait for one that needs those pages.
PREPARATION_SECONDS = 10.0


class Resumption:
    """Follows each resumed sequence until it runs again. `on_all_arrived` is called when no more are expected."""

    def __init__(self, heartbeat: Heartbeat, clock: Callable[[], float], on_all_arrived: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._clock = clock
        self._on_all_arrived = on_all_arrived
        self._arrivals_end_at: float | None = None
        self._turns = 0
        self._is_over = False
        self._interrupted: set[Sequence] = set()
        self._longest_pause = 0.0

    def admit(self, sequence: Sequence) -> None:
        if not self._is_over and (sequence.request.computed or sequence.request.last_token_at):
            self._interrupted.add(sequence)

    def on_started(self, sequence: Sequence, cached_tokens: int) -> None:
        if sequence not in self._interrupted:
            return
        request = sequence.request
        kept_tokens = min(cached_tokens, request.computed)
        self._heartbeat.add("kept_tokens", kept_tokens)
        self._heartbeat.add("recomputed_tokens", request.computed - kept_tokens)
        if not request.last_token_at:  # its caller was still waiting for a first token
            self.forget(sequence)

    def on_token(self, sequence: Sequence) -> None:
        if sequence in self._interrupted:
            self._longest_pause = max(self._longest_pause, self._clock() - sequence.request.last_token_at)
            self._heartbeat.set(longest_pause_ms=round(self._longest_pause * 1000))
            self.forget(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._interrupted.discard(sequence)

    def update(self, preparing: Collection[Sequence] = ()) -> None:
        """Publish that the resumption is over, once it is. Call it just after the commands have been read."""
        if self._is_over:
            return
        if self._arrivals_end_at is None:
            self._arrivals_end_at = self._clock() + ARRIVAL_SECONDS
        self._turns += 1
        if self._clock() < self._arrivals_end_at or self._turns < ARRIVAL_TURNS:
            return
        if not self._interrupted.isdisjoint(preparing) and self._clock() < self._arrivals_end_at + PREPARATION_SECONDS:
            return
        self._on_all_arrived()
        if not self._interrupted:
            self._is_over = True
            self._heartbeat.set(resumed=True)
