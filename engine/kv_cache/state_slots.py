"""The slots of recurrent states: which one each sequence reads, which it writes, and the snapshots among them.

A recurrent state cannot be wound back. So a step reads a sequence's state from one slot and writes it to a fresh one,
and the old one is freed only once the step has been launched. Each draft token gets a slot too, and the sequence goes
on from that of the last one accepted.

A *snapshot* is a state at the end of a page, cached under that page's prefix hash. It takes no copy: the slot is just
never written again. Each step leaves one at the last page boundary that it passes, for a heal or a preemption to go on
from. That one is the first to be evicted once the next has landed, unless another request is likely to start there.
A prompt with several samples also leaves one at its fork point (see `forks`), in mid-page.
"""

from mainstay.engine.core.sequence import RecurrentState, ScheduledChunk, Sequence, StateWrite
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import PageHasher

# A running sequence has its state, the slot that the next step writes, and its latest snapshot.
SLOTS_PER_SEQUENCE = 3
# One slot in this many is left to other snapshots, however many sequences want to run.
_SLOTS_PER_SPARE = 8
# A chat template may end a prompt with about this many tokens that the next turn does not repeat.
_UNREPEATED_TOKENS = 8


def most_running(slots: int) -> int:
    """Return how many sequences can run on this many slots."""
    return (slots - slots // _SLOTS_PER_SPARE) // SLOTS_PER_SEQUENCE


class StateSlots:
    """Hands out the slots of `pool`, each of which is a page of one entry."""

    def __init__(self, pool: PagePool, hasher: PageHasher, page_tokens: int, prefix_caching: bool) -> None:
        self.pool = pool
        self._hasher = hasher
        self._page_tokens = page_tokens
        self._prefix_caching = prefix_caching

    # A waiting sequence.

    def has_snapshot(self, sequence: Sequence, pages: int) -> bool:
        """Return whether its state after this many pages is cached."""
        return bool(self._find(sequence, pages))

    def has_fork(self, sequence: Sequence) -> bool:
        """Return whether its state at a fork point in mid-page is cached."""
        return bool(self._find_fork(sequence))

    def is_snapshot_on_its_way(self, sequence: Sequence, cached_tokens: int, others: list[Sequence]) -> bool:
        """Return whether one of the `others` is about to leave a snapshot that would lengthen its cached prefix."""
        return any(
            cached_tokens < tokens <= sequence.skippable_tokens
            and self._name(other, tokens) == self._name(sequence, tokens)
            for other in others
            if other.state
            for tokens in other.state.wanted
        )

    def start(self, sequence: Sequence, cached_tokens: int, matched_tokens: int) -> None:
        """Let it go on from its snapshot at `cached_tokens`. The cached pages agree with it up to `matched_tokens`."""
        state = sequence.state = RecurrentState()
        if cached_tokens:
            [state.slot] = self.pool.take(0, self.pool.find([self._name(sequence, cached_tokens)]))
        if pages := cached_tokens // self._page_tokens:
            [state.snapshot] = self.pool.take(0, self._find(sequence, pages))
            state.keeps_snapshot = True
        if self._is_shared(sequence):
            request = sequence.request
            last_token = request.prompt_length - 1
            likely_starts = (request.scope.shared_tokens, matched_tokens, last_token - _UNREPEATED_TOKENS, last_token)
            boundaries = (tokens - tokens % self._page_tokens for tokens in likely_starts)
            state.wanted = {tokens for tokens in boundaries if cached_tokens < tokens < len(sequence.tokens)}

    # A step.

    def assign(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Give each chunk the slots that it will write, and return those that can run.

        A chunk finds no slot only while the snapshots of the step in flight take them up, and then waits for that step.
        Snapshots and drafts get what is left.
        """
        chunks = chunks[: self.pool.free]
        for sequence, _, end in chunks:
            self._plan(sequence, end)
        for sequence, start, end in chunks:
            last_boundary = end - end % self._page_tokens
            for tokens in (last_boundary, *sorted(_state(sequence).wanted), sequence.prefix.fork_point):
                if start < tokens < end:
                    self._plan(sequence, tokens)
        for sequence, _, end in chunks:
            sequence.draft_tokens = sequence.draft_tokens[: self.pool.free]
            for tokens in range(end + 1, end + 1 + len(sequence.draft_tokens)):
                self._plan(sequence, tokens)
        return chunks

    def on_abandoned(self, sequence: Sequence) -> None:
        """Free the slots of a step that was not launched. The sequence's state is as it was."""
        if state := sequence.state:
            self.pool.release([write.slot for write in state.planned])
            state.planned = []

    def on_launched(self, sequence: Sequence) -> None:
        if state := sequence.state:  # the step before may have ended or preempted it since this one was scheduled
            state.in_flight = state.planned
            state.planned = []
            self._advance(state, sequence.computed)

    def on_written(self, sequence: Sequence, end: int, checksums: list[int]) -> None:
        """Cache the snapshots of a step that has landed, with one checksum each if they are kept.

        `end` counts the drafts that were accepted.
        """
        state = _state(sequence)
        self._advance(state, end)
        snapshots = [write for write in state.in_flight if write.is_snapshot]
        for write, checksum in zip(snapshots, checksums, strict=False):
            self.pool.journal.mark_snapshot(write.slot, self._name(sequence, write.tokens), checksum)
        for write in sorted(snapshots):
            name = self._name(sequence, write.tokens)
            self.pool.cache(write.slot, name)
            if write.tokens % self._page_tokens == 0:  # a heal could not find any other
                self._hold_snapshot(state, self.pool.find([name])[0], keeps=write.tokens in state.wanted)
        self.pool.release([write.slot for write in state.in_flight])
        state.in_flight = []
        if state.wanted:
            state.wanted = {tokens for tokens in state.wanted if tokens > end}

    # Its end.

    def invalidate(self, sequence: Sequence) -> None:
        """Evict every snapshot along its tokens."""
        for pages in range(1, len(sequence.tokens) // self._page_tokens + 1):
            self.pool.evict(self._find(sequence, pages))
        self.pool.evict(self._find_fork(sequence))

    def free(self, sequence: Sequence) -> None:
        """Free its slots. Its latest snapshot stays cached, for its next turn or for when it runs again."""
        if sequence.state is None:
            return
        slots = sequence.state.slots()
        if not self._is_shared(sequence):
            self.pool.evict(slots)
        self.pool.release(slots)
        sequence.state = None

    def _plan(self, sequence: Sequence, tokens: int) -> None:
        planned = _state(sequence).planned
        if self.pool.free and all(write.tokens != tokens for write in planned):
            [slot] = self.pool.take(1)
            is_snapshot = tokens % self._page_tokens == 0 or tokens == sequence.prefix.fork_point
            planned.append(StateWrite(tokens, slot, is_snapshot))

    def _advance(self, state: RecurrentState, tokens: int) -> None:
        """Go on from the slot to which the step in flight writes the state after this many tokens."""
        slot = next(write.slot for write in state.in_flight if write.tokens == tokens)
        if slot != state.slot:
            self.pool.take(0, [slot])
            if state.slot is not None:
                self.pool.release([state.slot])
            state.slot = slot

    def _hold_snapshot(self, state: RecurrentState, slot: int, keeps: bool) -> None:
        self.pool.take(0, [slot])
        if state.snapshot is not None:
            self.pool.release([state.snapshot])
            if not state.keeps_snapshot:
                self.pool.evict_first(state.snapshot)
        state.snapshot = slot
        state.keeps_snapshot = keeps

    def _is_shared(self, sequence: Sequence) -> bool:
        return self._prefix_caching or sequence.request.samples > 1

    def _find_fork(self, sequence: Sequence) -> list[int]:
        return self.pool.find([self._hasher.fork_name(sequence)])

    def _name(self, sequence: Sequence, tokens: int) -> bytes:
        """Return the name of its snapshot after this many tokens: at the end of a page, or else at its fork point."""
        if tokens % self._page_tokens:
            return self._hasher.fork_name(sequence)
        return self._hasher.page_hash(sequence, tokens // self._page_tokens - 1)

    def _find(self, sequence: Sequence, pages: int) -> list[int]:
        return self.pool.find([self._hasher.page_hash(sequence, pages - 1)])


def _state(sequence: Sequence) -> RecurrentState:
    assert sequence.state is not None
    return sequence.state
