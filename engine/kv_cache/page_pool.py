"""The pool of KV cache pages (vLLM's blocks): their reference counts, and the prefix hash under which each is cached.

A page with no references keeps its contents, and can still be found by its hash, until it is handed out again. After
a heal, `kept_pages` also caches pages under names of its own: unverified ones, and sequences' partly filled last pages.
"""

from collections import OrderedDict
from collections.abc import Iterable

from mainstay.engine.kv_cache.journal import Journal


class PagePool:
    """Keeps count of pages by their numbers, and the journal in step with that. It holds no tensor."""

    def __init__(self, pages: int, page_tokens: int, journal: Journal | None = None) -> None:
        self.journal = journal or Journal.blank(pages, page_tokens)
        self.pages = pages
        self.page_tokens = page_tokens
        self.ref_counts = [0] * pages
        self._empty = list(reversed(range(pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unreferenced, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the pages of the longest cached prefix."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_of:
                break
            pages.append(self._page_of[page_hash])
        return pages

    def find_each(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the pages of all those that are cached."""
        return [self._page_of[page_hash] for page_hash in hashes if page_hash in self._page_of]

    def can_take(self, new: int, cached: Iterable[int] = ()) -> bool:
        return new + sum(page in self._evictable for page in cached) <= self.free

    def take(self, new: int, cached: Iterable[int] = ()) -> list[int]:
        """Add a reference to the `cached` pages and to this many `new` ones, and return them all."""
        pages = list(cached)
        for page in pages:
            self._evictable.pop(page, None)
        for _ in range(new):
            if not self._empty:
                self.evict([next(iter(self._evictable))])
            pages.append(self._empty.pop())
        for page in pages:
            self.ref_counts[page] += 1
            self.journal.set_in_use(page)
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first: the start of a prefix is the likelier to be wanted again, so it should be evicted later.
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if page in self._hash_of:
                self._evictable[page] = None
                self.journal.set_released(page)
            else:
                self.journal.erase(page)
                self._empty.append(page)

    def cache(self, page: int, page_hash: bytes) -> None:
        """Add a full, computed page to the prefix cache."""
        self.journal.set_name(page, page_hash)
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def restore(self, names: dict[int, bytes]) -> None:
        """Fill a new pool's prefix cache with these pages, least recently used first. The journal keeps its names."""
        for page, name in names.items():
            self._page_of[name] = page
            self._hash_of[page] = name
            self._evictable[page] = None
            self.journal.set_released(page)
        self._empty = [page for page in self._empty if page not in names]

    def rename(self, page: int, name: bytes) -> None:
        """Cache a cached page under a name that no other has, as the most recently used."""
        self.uncache(page)
        self.cache(page, name)
        if page in self._evictable:
            self._evictable.move_to_end(page)

    def uncache(self, page: int) -> None:
        """Let nobody else find a page that is in use. The journal keeps its name."""
        del self._page_of[self._hash_of.pop(page)]

    def evict_first(self, page: int) -> None:
        """Make a cached page that nobody holds the next to be evicted."""
        if page in self._evictable:
            self._evictable.move_to_end(page, last=False)

    def evict(self, pages: Iterable[int]) -> None:
        """Take pages out of the prefix cache and the journal."""
        for page in pages:
            self.journal.erase(page)
            if page in self._hash_of:
                self.uncache(page)
            if page in self._evictable:
                del self._evictable[page]
                self._empty.append(page)
