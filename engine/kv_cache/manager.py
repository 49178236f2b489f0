"""The KV cache manager: each sequence's page table, and the prefix cache. The scheduler asks it what fits."""

from collections import Counter
from collections.abc import Iterable

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import Scopes, prefix_hash
from mainstay.engine.kv_cache.spec import KVCacheConfig

# The chain of a sequence's page hashes starts from one of these, since the two kinds of keys differ.
_USUAL_ROOT = b""
_LONG_ROPE_ROOT = b"long rope"


class KVCacheManager:
    """Hands out pages. One page table serves all of a model's layers."""

    def __init__(self, config: KVCacheConfig, prefix_caching: bool = True, long_rope_after: int | None = None) -> None:
        self.pool = PagePool(config.pages, config.page_tokens)
        self._page_tokens = config.page_tokens
        self._prefix_caching = prefix_caching
        self._long_rope_after = long_rope_after
        self._scopes = Scopes(config.page_tokens, max_conversations=config.pages)

    # A waiting sequence.

    def register(self, sequence: Sequence) -> None:
        """Decide with whom a new sequence may share pages."""
        if self._prefix_caching:
            sequence.prefix.salts = self._scopes.salts(sequence.request)

    def find_prefix(self, sequence: Sequence) -> list[int]:
        """Return the cached pages that a waiting sequence could start from."""
        if self._has_outgrown_its_rope(sequence):
            sequence.use_long_rope = True
            sequence.prefix.hashes = []
        return self.pool.find(self._hash(sequence, index) for index in range(self._skippable_pages(sequence)))

    def tokens_in(self, pages: list[int]) -> int:
        return len(pages) * self._page_tokens

    def new_pages_needed(self, sequence: Sequence, prefix: list[int]) -> int:
        return self.pool.pages_for(len(sequence.tokens)) - len(prefix)

    def can_allocate(self, sequence: Sequence, prefix: list[int], preempting: Iterable[Sequence] = ()) -> bool:
        """Return whether a waiting sequence's tokens fit, if need be once the `preempting` have freed their pages."""
        needed = self.new_pages_needed(sequence, prefix)
        if self.pool.can_take(needed, prefix):
            return True
        their_references = Counter(page for other in preempting for page in other.pages)
        freed = {page for page, count in their_references.items() if count == self.pool.ref_counts[page]}
        return self.pool.can_take(needed - len(freed.difference(prefix)), prefix)

    def allocate(self, sequence: Sequence, prefix: list[int]) -> None:
        """Give a waiting sequence pages for all its tokens, beginning with the cached `prefix`."""
        sequence.pages = self.pool.take(self.new_pages_needed(sequence, prefix), prefix)
        sequence.prefix.cached_pages = len(prefix)

    def is_prefix_on_its_way(self, sequence: Sequence, prefix: list[int], prefilling: list[Sequence]) -> bool:
        """Return whether one of the `prefilling` is about to cache the very page that would lengthen this prefix."""
        index = len(prefix)
        return index < self._skippable_pages(sequence) and any(
            other.prefix.cached_pages <= index < self._full_pages(other)
            and self._hash(other, index) == self._hash(sequence, index)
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

    def cache_full_pages(self, sequence: Sequence, computed: int) -> None:
        """Cache the pages that its first `computed` tokens fill. The device must have finished writing them."""
        if not (self._prefix_caching and sequence.pages):
            return
        prefix = sequence.prefix
        while prefix.cached_pages < computed // self._page_tokens:
            self.pool.cache(sequence.pages[prefix.cached_pages], self._hash(sequence, prefix.cached_pages))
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
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.prefix.cached_pages = 0

    def _has_outgrown_its_rope(self, sequence: Sequence) -> bool:
        """Return whether it has just passed LongRoPE's original length, which changes the rotation of all its keys."""
        if self._long_rope_after is None or sequence.use_long_rope:
            return False
        return sequence.length > self._long_rope_after

    def _full_pages(self, sequence: Sequence) -> int:
        return len(sequence.tokens) // self._page_tokens

    def _skippable_pages(self, sequence: Sequence) -> int:
        return sequence.skippable_tokens // self._page_tokens if self._prefix_caching else 0

    def _hash(self, sequence: Sequence, page_index: int) -> bytes:
        """Return the prefix hash of one of its pages. All that decides a page's contents or its sharing goes in."""
        hashes = sequence.prefix.hashes
        while (index := len(hashes)) <= page_index:
            root = _LONG_ROPE_ROOT if sequence.use_long_rope else _USUAL_ROOT
            parent = hashes[-1] if hashes else root
            tokens = sequence.tokens[index * self._page_tokens : (index + 1) * self._page_tokens]
            hashes.append(prefix_hash(parent, sequence.prefix.salts.get(index, b""), tokens))
        return hashes[page_index]
