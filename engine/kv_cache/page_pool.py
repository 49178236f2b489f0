"""The pool of KV cache pages (vLLM's blocks): their reference counts, and the prefix hash under which each is cached.

A page with no references keeps its contents, and can still be found by its hash, until it is handed out again.
"""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Keeps count of pages by their numbers. It holds no tensor."""

    def __init__(self, pages: int, page_tokens: int) -> None:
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
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first: the start of a prefix is the likelier to be wanted again, so it should be evicted later.
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._empty.append(page)

    def cache(self, page: int, page_hash: bytes) -> None:
        """Add a full, computed page to the prefix cache."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def evict(self, pages: Iterable[int]) -> None:
        """Take pages out of the prefix cache."""
        for page in pages:
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]
            if page in self._evictable:
                del self._evictable[page]
                self._empty.append(page)
