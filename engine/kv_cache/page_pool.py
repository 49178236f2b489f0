"""The KV pool's books: who holds each page, and which prefix a page can be reused for.

A page that nobody holds keeps its contents, and can still be found by its prefix, until it is handed out again.
"""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self.holders = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # reusable and unheld, the least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        found = []
        for digest in digests:
            if digest not in self._page_of:
                break
            found.append(self._page_of[digest])
        return found

    def can_take(self, fresh: int, reused: Iterable[int] = ()) -> bool:
        return fresh + sum(page in self._idle for page in reused) <= self.free

    def take(self, fresh: int, reused: Iterable[int] = ()) -> list[int]:
        pages = list(reused)
        for page in pages:
            self._idle.pop(page, None)
        for _ in range(fresh):
            if not self._blank:
                self.forget([next(iter(self._idle))])
            pages.append(self._blank.pop())
        for page in pages:
            self.holders[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first: the start of a prefix is the likelier to be wanted again, so it should be evicted later.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full, computed page for reuse."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page in self._digest_of:
                del self._page_of[self._digest_of.pop(page)]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
