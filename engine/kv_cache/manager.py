"""The KV cache manager: each sequence's page table, and the prefix cache. The scheduler asks it what fits."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.kv_cache.kept_pages import KeptCache, KeptPages
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import PageHasher, Scopes, private_salt
from mainstay.engine.kv_cache.spec import KVCacheConfig


class CachedPrefix(NamedTuple):
    """The pages that a waiting sequence could start from. Only after a heal can the last be partly filled."""

    pages: list[int]
    tokens: int


class KVCacheManager:
    """Hands out pages. One page table serves all of a model's layers.

    Without prefix caching, a sequence's pages are cached for itself alone and while it runs, so that a heal finds them.
    """

    def __init__(
        self,
        config: KVCacheConfig,
        prefix_caching: bool = True,
        long_rope_after: int | None = None,
        kept: KeptCache | None = None,
    ) -> None:
        self.pool = PagePool(config.pages, config.page_tokens, kept.journal if kept else None)
        self._page_tokens = config.page_tokens
        self._prefix_caching = prefix_caching
        self._long_rope_after = long_rope_after
        self._hasher = PageHasher(config.page_tokens)
        self._scopes = Scopes(config.page_tokens, config.pages, self.pool.journal.conversations)
        self.kept = KeptPages(self.pool, self._hasher, kept)

    # A waiting sequence.

    def register(self, sequence: Sequence) -> None:
        """Decide with whom a new sequence may share pages, and verify those that an earlier engine has left for it."""
        request = sequence.request
        if self._prefix_caching:
            sequence.prefix.salts = request.salts or self._scopes.salts(request)
        else:
            sequence.prefix.salts = {0: private_salt(request)}
        self._update_rope(sequence)
        self.kept.recover(sequence)

    def find_prefix(self, sequence: Sequence) -> CachedPrefix:
        self._update_rope(sequence)
        hashes = (self._hasher.page_hash(sequence, index) for index in range(self._skippable_pages(sequence)))
        pages = self.pool.find(hashes)
        tokens = len(pages) * self._page_tokens
        tail = sequence.prefix.kept_tail
        if tail and tail.page_index == len(pages) and (tail_page := self.pool.find([tail.name])):
            return CachedPrefix(pages + tail_page, tokens + tail.tokens)
        return CachedPrefix(pages, tokens)

    def new_pages_needed(self, sequence: Sequence, prefix: CachedPrefix) -> int:
        return self.pool.pages_for(len(sequence.tokens)) - len(prefix.pages)

    def can_allocate(self, sequence: Sequence, prefix: CachedPrefix, preempting: Iterable[Sequence] = ()) -> bool:
        """Return whether a waiting sequence's tokens fit, if need be once the `preempting` have freed their pages."""
        needed = self.new_pages_needed(sequence, prefix)
        if self.pool.can_take(needed, prefix.pages):
            return True
        their_references = Counter(page for other in preempting for page in other.pages)
        freed = {page for page, count in their_references.items() if count == self.pool.ref_counts[page]}
        return self.pool.can_take(needed - len(freed.difference(prefix.pages)), prefix.pages)

    def allocate(self, sequence: Sequence, prefix: CachedPrefix) -> None:
        """Give a waiting sequence pages for all its tokens, beginning with the cached `prefix`."""
        sequence.pages = self.pool.take(self.new_pages_needed(sequence, prefix), prefix.pages)
        sequence.prefix.cached_pages = len(prefix.pages)
        if tail := sequence.prefix.kept_tail:
            sequence.prefix.kept_tail = None
            tail_page = self.pool.find([tail.name])
            if tail_page and tail_page[0] in prefix.pages:  # it goes on writing there
                self.pool.uncache(tail_page[0])
                sequence.prefix.cached_pages -= 1
            else:
                self.pool.evict(tail_page)

    def is_prefix_on_its_way(self, sequence: Sequence, prefix: CachedPrefix, prefilling: list[Sequence]) -> bool:
        """Return whether one of the `prefilling` is about to cache the very page that would lengthen this prefix."""
        index = prefix.tokens // self._page_tokens
        return index < self._skippable_pages(sequence) and any(
            other.prefix.cached_pages <= index < self._full_pages(other)
            and self._hasher.page_hash(other, index) == self._hasher.page_hash(sequence, index)
            for other in prefilling
        )

    # A running sequence.

    def has_pages_to_cache(self, sequence: Sequence) -> bool:
        return self._full_pages(sequence) > sequence.prefix.cached_pages

    def is_full(self, sequence: Sequence) -> bool:
        """Return whether its pages may lack a slot for its next token."""
        return len(sequence.tokens) >= len(sequence.pages) * self._page_tokens

    def can_grow(self, sequence: Sequence, tokens: int) -> bool:
        return self.pool.can_take(self.pool.pages_for(tokens) - len(sequence.pages))

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """Add pages until it has room for this many tokens."""
        sequence.pages += self.pool.take(self.pool.pages_for(tokens) - len(sequence.pages))

    def pages_beyond(self, sequence: Sequence, tokens: int) -> int:
        return len(sequence.pages) - self.pool.pages_for(tokens)

    def shrink(self, sequence: Sequence, pages: int) -> None:
        """Free its last pages, which it must not have computed yet."""
        self.pool.release(sequence.pages[-pages:])
        sequence.pages = sequence.pages[:-pages]

    def slots_after(self, sequence: Sequence, end: int) -> int:
        """Return how many tokens can follow position `end` without a new page, and without making its keys stale."""
        free_slots_in_page = -end % self._page_tokens
        if self._long_rope_after is None or sequence.use_long_rope:
            return free_slots_in_page
        return min(free_slots_in_page, self._long_rope_after - end)

    def on_written(self, sequence: Sequence, start: int, tokens: list[int], checksums: list[int]) -> None:
        """Journal its tokens from `start` on, and cache the pages that are full. The device must have finished."""
        if not sequence.pages:
            return
        self.kept.record(sequence, start, tokens, checksums)
        prefix = sequence.prefix
        written_pages = (start + len(tokens)) // self._page_tokens
        while prefix.cached_pages < written_pages and self.has_pages_to_cache(sequence):  # a draft has no hash yet
            index = prefix.cached_pages
            self.pool.cache(sequence.pages[index], self._hasher.page_hash(sequence, index))
            prefix.cached_pages += 1

    def stale(self, running: list[Sequence]) -> list[Sequence]:
        """Return the sequences whose keys must all be computed again, in other pages, since others may share these."""
        if self._long_rope_after is None:
            return []
        return [sequence for sequence in running if self._has_outgrown_its_rope(sequence)]

    def invalidate(self, sequences: list[Sequence]) -> set[int]:
        """Take these sequences' pages out of the prefix cache, and return them."""
        pages = {page for sequence in sequences for page in sequence.pages}
        self.pool.evict(pages)
        return pages

    def remember_conversation(self, sequence: Sequence) -> None:
        """Note a sequence that has ended with its whole answer, so that its caller's next turn finds its pages."""
        if self._prefix_caching:
            self._scopes.remember(sequence.request, sequence.tokens, sequence.prefix.salts)

    def free(self, sequence: Sequence) -> None:
        if not self._prefix_caching:
            self.pool.evict(sequence.pages)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.prefix.cached_pages = 0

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
