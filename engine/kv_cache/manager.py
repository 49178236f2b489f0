"""The KV cache manager: each sequence's page tables, and the prefix cache. The scheduler asks it what fits.

Most models have one page table. One with sliding windows has several (see `layout`), and a window's table frees each
page that has left the window. A model with recurrent layers also has `state_slots`.
"""

import sys
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mainstay.engine.core.sequence import PageTable, ScheduledChunk, Sequence
from mainstay.engine.kv_cache import layout
from mainstay.engine.kv_cache.forks import Forks, fork_point
from mainstay.engine.kv_cache.kept_pages import KeptCache, KeptPages
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import PageHasher, Scopes, in_table, private_salt
from mainstay.engine.kv_cache.spec import KVCacheConfig
from mainstay.engine.kv_cache.state_slots import StateSlots, most_running
from mainstay.engine.protocol.prompt_image import two_way_image_around


class CachedPrefix(NamedTuple):
    """What a waiting sequence could start from. Only after a heal can a table's last page be partly filled."""

    tables: list[PageTable]
    tokens: int
    matched_tokens: int  # how far full pages agree with it; a recurrent state may need it to start earlier
    fork_pages: list[int] | None = None  # hold the last of its tokens, and are to be copied to the tables' ends

    @property
    def pages(self) -> list[int]:
        return _held(self.tables)


class KVCacheManager:
    """Hands out pages and state slots.

    Without prefix caching, a sequence's pages are cached for itself alone and while it runs, so that a heal finds them.
    The samples of one prompt share theirs even then.
    """

    def __init__(
        self,
        config: KVCacheConfig,
        prefix_caching: bool = True,
        long_rope_after: int | None = None,
        kept: KeptCache | None = None,
    ) -> None:
        self.config = config
        self.pool = PagePool(config.pool_pages, config.page_tokens, kept.journal if kept else None)
        self.step_tokens = config.page_tokens  # the scheduler sets it; a window's table has room for its steps
        self._page_tokens = config.page_tokens
        self._windows = config.windows
        self._window_pages = [layout.window_pages(window, config.page_tokens) for window in config.windows]
        self.has_windows = any(config.windows)
        self._is_hybrid = self.has_windows or bool(config.state_slots)
        self._prefix_caching = prefix_caching
        self._long_rope_after = long_rope_after
        self._hasher = PageHasher(config.page_tokens)
        self._scopes = Scopes(config.page_tokens, config.pages, self.pool.journal.conversations)
        state_pool = PagePool(config.state_slots, 1, kept.journal.snapshots if kept else None)
        self.states = (
            StateSlots(state_pool, self._hasher, config.page_tokens, prefix_caching) if config.state_slots else None
        )
        self.kept = KeptPages(self.pool, state_pool, config.windows, self._hasher, kept)
        self.forks = Forks(self.pool, self._hasher, len(config.windows))

    # The pool as a whole.

    @property
    def most_running(self) -> int:
        """Return how many sequences its state slots let run."""
        return most_running(self.config.state_slots) if self.states else sys.maxsize

    @property
    def pages_used(self) -> int:
        """Return the memory in use, in pages that hold all layers."""
        return -(-(self.pool.pages - self.pool.free) // len(self._windows))

    def most_pages(self, tokens: int) -> int:
        """Return the most pages of the pool that a sequence holds at a time, on its way to this many tokens."""
        return sum(layout.most_pages(window, tokens, self._page_tokens, self.step_tokens) for window in self._windows)

    # A waiting sequence.

    def register(self, sequence: Sequence) -> None:
        """Decide with whom a new sequence may share pages, and verify those that an earlier engine has left for it."""
        request = sequence.request
        if self._prefix_caching:
            sequence.prefix.salts = request.salts or self._scopes.salts(request)
        else:
            sequence.prefix.salts = {0: request.prompt_id if request.samples > 1 else private_salt(request)}
        sequence.prefix.fork_point = fork_point(request)
        self._update_rope(sequence)
        self.kept.recover(sequence)

    def find_prefix(self, sequence: Sequence) -> CachedPrefix:
        """Return its longest cached prefix: all the full layers' pages, each window's last ones, and a snapshot.

        It never ends inside an image whose tokens attend to each other both ways.
        """
        self._update_rope(sequence)
        prefix = self._with_kept_tail(sequence, self._find_full_pages(sequence, self._skippable_pages(sequence)))
        while image := two_way_image_around(sequence.request.images, prefix.tokens):
            prefix = self._find_full_pages(sequence, image.start // self._page_tokens)
        return self._with_fork(sequence, prefix)

    def _find_full_pages(self, sequence: Sequence, most_pages: int) -> CachedPrefix:
        if self._is_hybrid:
            return self._find_hybrid_prefix(sequence, most_pages)
        pages = self._find(sequence, 0, range(most_pages))
        tokens = len(pages) * self._page_tokens
        return CachedPrefix([PageTable(0, array("i", pages))], tokens, tokens)

    def _with_kept_tail(self, sequence: Sequence, prefix: CachedPrefix) -> CachedPrefix:
        tail = sequence.prefix.kept_tail
        if tail and tail.page_index * self._page_tokens == prefix.tokens and not self.states:
            tail_pages = self.pool.find(tail.names)
            if len(tail_pages) == len(prefix.tables):
                for table, page in zip(prefix.tables, tail_pages, strict=True):
                    table.pages.append(page)
                return prefix._replace(tokens=prefix.tokens + tail.tokens)
        return prefix

    def _with_fork(self, sequence: Sequence, prefix: CachedPrefix) -> CachedPrefix:
        """Lengthen a prefix to the fork point, if another sample has left the rest and there is room for a copy."""
        end = sequence.prefix.fork_point
        lacks_only_last_page = prefix.tokens == end - end % self._page_tokens
        if not (lacks_only_last_page and prefix.tokens < end <= sequence.skippable_tokens):
            return prefix
        if self.states and not self.states.has_fork(sequence):
            return prefix
        pages = self.forks.find(sequence)
        if pages and self.pool.can_take(len(pages), prefix.pages + pages):
            return prefix._replace(tokens=end, fork_pages=pages)
        return prefix

    def cached_tokens(self, sequence: Sequence) -> int:
        """Return only the length of that prefix. The scheduler may ask it of the whole queue in each step."""
        if self._is_hybrid or sequence.prefix.kept_tail or self._long_rope_after is not None:
            return self.find_prefix(sequence).tokens
        hashes = (self._hasher.page_hash(sequence, index) for index in range(self._skippable_pages(sequence)))
        return len(self.pool.find(hashes)) * self._page_tokens

    def new_pages_needed(self, sequence: Sequence, prefix: CachedPrefix) -> int:
        return sum(self._pages_to_reserve(sequence, table) for table in prefix.tables)

    def can_allocate(self, sequence: Sequence, prefix: CachedPrefix, preempting: Iterable[Sequence] = ()) -> bool:
        """Return whether a waiting sequence's tokens fit, if need be once the `preempting` have freed their pages."""
        needed = self.new_pages_needed(sequence, prefix)
        cached = prefix.pages
        if self.pool.can_take(needed, cached):
            return True
        their_references = Counter(page for other in preempting for page in _held(other.tables))
        freed = {page for page, count in their_references.items() if count == self.pool.ref_counts[page]}
        return self.pool.can_take(needed - len(freed.difference(cached)), cached)

    def allocate(self, sequence: Sequence, prefix: CachedPrefix) -> None:
        """Give a waiting sequence pages for its tokens, beginning with the cached `prefix`."""
        self.pool.take(0, prefix.pages)
        sequence.tables = prefix.tables
        sequence.prefix.cached_pages = min(prefix.tokens, prefix.matched_tokens) // self._page_tokens
        if tail := sequence.prefix.kept_tail:
            sequence.prefix.kept_tail = None
            tail_pages = self.pool.find_each(tail.names)
            if prefix.tokens > prefix.matched_tokens and not prefix.fork_pages:  # it goes on writing there
                for page in tail_pages:
                    self.pool.uncache(page)
            else:
                self.pool.evict(tail_pages)
        if prefix.fork_pages:
            self.forks.take(sequence, prefix.fork_pages)
        for table in sequence.tables:
            table.pages.extend(self.pool.take(self._pages_to_reserve(sequence, table)))
        self._update_room(sequence)
        if self.states:
            self.states.start(sequence, prefix.tokens, prefix.matched_tokens)

    def is_prefix_on_its_way(self, sequence: Sequence, prefix: CachedPrefix, prefilling: list[Sequence]) -> bool:
        """Return whether one of the `prefilling` is about to cache the very thing that would lengthen this prefix."""
        if self.states and self.states.is_snapshot_on_its_way(sequence, prefix.tokens, prefilling):
            return True
        index = max(prefix.tokens, prefix.matched_tokens) // self._page_tokens
        return index < self._skippable_pages(sequence) and any(
            other.prefix.cached_pages <= index < self._full_pages(other)
            and self._hasher.page_hash(other, index) == self._hasher.page_hash(sequence, index)
            for other in prefilling
        )

    # A running sequence.

    def has_pages_to_cache(self, sequence: Sequence) -> bool:
        return self._full_pages(sequence) > sequence.prefix.cached_pages

    def full(self, running: list[Sequence]) -> list[Sequence]:
        """Return the sequences whose pages may lack a slot for their next token."""
        return [sequence for sequence in running if len(sequence.tokens) >= sequence.room]

    def can_grow(self, sequence: Sequence, tokens: int) -> bool:
        pages = self.pool.pages_for(tokens)
        return self.pool.can_take(sum(max(pages - len(table.pages), 0) for table in sequence.tables))

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """Add pages until it has room for this many tokens."""
        for table in sequence.tables:
            table.pages.extend(self.pool.take(self.pool.pages_for(tokens) - len(table.pages)))
        self._update_room(sequence)

    def pages_beyond(self, sequence: Sequence, tokens: int) -> int:
        return sum(max(len(table.pages) - self.pool.pages_for(tokens), 0) for table in sequence.tables)

    def shrink(self, sequence: Sequence, pages: int) -> None:
        """Free its last pages, which it must not have computed yet."""
        for _ in range(pages):
            longest = max(sequence.tables, key=lambda table: len(table.pages))
            self.pool.release([longest.pages.pop()])
        self._update_room(sequence)

    def slots_after(self, sequence: Sequence, end: int) -> int:
        """Return how many tokens can follow position `end` without a new page, and without making its keys stale."""
        free_slots = -end % self._page_tokens
        if self.states:  # a page's last token makes a snapshot, whose hash a draft cannot give
            free_slots = max(free_slots - 1, 0)
        if self._long_rope_after is None or sequence.use_long_rope:
            return free_slots
        return min(free_slots, self._long_rope_after - end)

    def on_written(
        self,
        sequence: Sequence,
        start: int,
        tokens: list[int],
        checksums: list[int],
        snapshot_checksums: Iterable[int] = (),
    ) -> None:
        """Journal its tokens from `start` on, and cache the pages that are full. The device must have finished."""
        if not sequence.tables:
            return
        self.kept.record(sequence, start, tokens, checksums)
        end = start + len(tokens)
        written_pages = end // self._page_tokens
        prefix = sequence.prefix
        if start < prefix.fork_point <= end:
            self.forks.leave(sequence)
        while prefix.cached_pages < written_pages and self.has_pages_to_cache(sequence):  # a draft has no hash yet
            index = prefix.cached_pages
            page_hash = self._hasher.page_hash(sequence, index)
            for table in sequence.tables:
                self.pool.cache(table.pages[index], in_table(page_hash, table.number))
            prefix.cached_pages += 1
            if self.has_windows:
                self._slide(sequence)
        if self.states:
            self.states.on_written(sequence, end, list(snapshot_checksums))

    def assign_states(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Give a step's chunks the state slots that they will write, and return those that can run."""
        return self.states.assign(chunks) if self.states else chunks

    def on_launched(self, chunks: list[ScheduledChunk]) -> None:
        if self.states:
            for chunk in chunks:
                self.states.on_launched(chunk.sequence)

    def on_abandoned(self, chunks: list[ScheduledChunk]) -> None:
        """Take back what `assign_states` gave to a step that could not be launched."""
        if self.states:
            for chunk in chunks:
                self.states.on_abandoned(chunk.sequence)

    def stale(self, running: list[Sequence]) -> list[Sequence]:
        """Return the sequences whose keys must all be computed again, in other pages, since others may share these."""
        if self._long_rope_after is None:
            return []
        return [sequence for sequence in running if self._has_outgrown_its_rope(sequence)]

    def held_pages(self, sequence: Sequence) -> list[int]:
        return _held(sequence.tables)

    def invalidate(self, sequences: list[Sequence]) -> set[int]:
        """Take these sequences' pages and snapshots out of the prefix cache, and return the pages."""
        pages: set[int] = set()
        for sequence in sequences:
            pages.update(_held(sequence.tables), self.forks.find_each(sequence))
            for table in sequence.tables:
                pages.update(self.pool.find_each(self._names(sequence, table.number, range(table.first))))
            if self.states:
                self.states.invalidate(sequence)
        self.pool.evict(pages)
        return pages

    def remember_conversation(self, sequence: Sequence) -> None:
        """Note a sequence that has ended with its whole answer, so that its caller's next turn finds its pages."""
        if self._prefix_caching:
            self._scopes.remember(sequence.request, sequence.tokens, sequence.prefix.salts)

    def free(self, sequence: Sequence) -> None:
        pages = _held(sequence.tables)
        if not self._prefix_caching and sequence.request.samples == 1:
            self.pool.evict(pages)
        self.pool.release(pages)
        sequence.tables = []
        sequence.room = 0
        sequence.prefix.cached_pages = 0
        if self.states:
            self.states.free(sequence)

    # Windows and recurrent states.

    def _find_hybrid_prefix(self, sequence: Sequence, pages: int) -> CachedPrefix:
        found = {}
        for number, window in enumerate(self._windows):
            if not window:
                found[number] = self._find(sequence, number, range(pages))
                pages = len(found[number])
        matched_pages = pages = self._last_with_windows(sequence, pages)
        while self.states and pages and not self.states.has_snapshot(sequence, pages):
            pages = self._last_with_windows(sequence, pages - 1)

        tables = []
        for number, window in enumerate(self._windows):
            first = self._first_needed(number, pages)
            held = self._find(sequence, number, range(first, pages)) if window else found[number][:pages]
            tables.append(PageTable(number, array("i", [0] * first + held), first))
        return CachedPrefix(tables, pages * self._page_tokens, matched_pages * self._page_tokens)

    def _first_needed(self, table: int, page_index: int) -> int:
        """Return the index of the first page of a table that the tokens of this page attend to."""
        window_pages = self._window_pages[table]
        return max(page_index - window_pages, 0) if window_pages else 0

    def _last_with_windows(self, sequence: Sequence, pages: int) -> int:
        """Return the most leading pages, up to this many, after which every window's pages are cached."""
        while self.has_windows and pages:
            first_gap = pages
            for number, window in enumerate(self._windows):
                if window:
                    first = self._first_needed(number, pages)
                    first_gap = min(first_gap, first + len(self._find(sequence, number, range(first, pages))))
            if first_gap == pages:
                break
            pages = first_gap
        return pages

    def _pages_to_reserve(self, sequence: Sequence, table: PageTable) -> int:
        """Return the pages that a table lacks for all the sequence's tokens, or with a window for its next steps."""
        tokens = len(sequence.tokens) - table.first * self._page_tokens
        pages = layout.most_pages(self._windows[table.number], tokens, self._page_tokens, self.step_tokens)
        return max(table.first + pages - len(table.pages), 0)

    def _slide(self, sequence: Sequence) -> None:
        """Free the pages that have left a window. They stay cached, and the rest of a prompt gets as many new ones."""
        for table in sequence.tables:
            first = self._first_needed(table.number, sequence.prefix.cached_pages)
            if first > table.first:
                self.pool.release(table.pages[table.first : first].tolist())
                table.first = first
                table.pages.extend(self.pool.take(min(self._pages_to_reserve(sequence, table), self.pool.free)))
        self._update_room(sequence)

    def _update_room(self, sequence: Sequence) -> None:
        sequence.room = min(len(table.pages) for table in sequence.tables) * self._page_tokens

    # Hashes.

    def _names(self, sequence: Sequence, table: int, page_indices: range) -> Iterable[bytes]:
        hashes = (self._hasher.page_hash(sequence, index) for index in page_indices)
        return (in_table(page_hash, table) for page_hash in hashes) if table else hashes

    def _find(self, sequence: Sequence, table: int, page_indices: range) -> list[int]:
        return self.pool.find(self._names(sequence, table, page_indices))

    def _update_rope(self, sequence: Sequence) -> None:
        if self._has_outgrown_its_rope(sequence):
            sequence.use_long_rope = True
            sequence.prefix.hashes = []

    def _has_outgrown_its_rope(self, sequence: Sequence) -> bool:
        """Return whether it has just passed LongRoPE's original length, which changes the rotation of all its keys."""
        if self._long_rope_after is None or sequence.use_long_rope:
            return False
        return sequence.length > self._long_rope_after

    def _full_pages(self, sequence: Sequence) -> int:
        return len(sequence.tokens) // self._page_tokens

    def _skippable_pages(self, sequence: Sequence) -> int:
        return sequence.skippable_tokens // self._page_tokens


def _held(tables: list[PageTable]) -> list[int]:
    """Return the pages that these tables hold, in the order of their positions. The pool evicts the last first."""
    if len(tables) == 1:
        return tables[0].pages[tables[0].first :].tolist()
    indexed = [pair for table in tables for pair in enumerate(table.pages[table.first :], table.first)]
    return [page for _, page in sorted(indexed)]
