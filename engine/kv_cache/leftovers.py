"""The pages, or the snapshots, that earlier engines have left in a pool and that this one has not verified yet."""

from collections import defaultdict
from collections.abc import Iterable

from mainstay.engine.kv_cache.page_pool import PagePool


def _placeholder(page: int) -> bytes:
    """Return the name under which an unverified page waits in the prefix cache, and ages with the others."""
    return b"unverified %d" % page


class Leftovers:
    """Starts with the journal's pages in the pool. Those that were in use are reserved for the resumed requests."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self._by_name: defaultdict[bytes, list[int]] = defaultdict(list)
        entries = pool.journal.entries()
        for entry in entries:
            self._by_name[entry.name].append(entry.page)
        pool.restore({entry.page: _placeholder(entry.page) for entry in entries})
        # Or the requests of the first HTTP worker to reconnect could take the pages of the others'.
        self.reserved = {entry.page for entry in entries if entry.in_use}
        pool.take(0, self.reserved)

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def copies(self, name: bytes) -> list[int]:
        """Return the pages of this name that have not been handed out since. Identical requests leave several."""
        return [page for page in self._by_name.get(name, ()) if self.pool.find([_placeholder(page)])]

    def settle(self, name: bytes, intact_page: int | None) -> None:
        """Cache the copy that has proved intact, if there is one, and drop the other pages of this name."""
        copies = self.copies(name)
        self._by_name.pop(name, None)
        if intact_page is not None and not self.pool.find([name]):  # this engine may have computed it meanwhile
            self.pool.evict(page for page in copies if page != intact_page)
            self.pool.rename(intact_page, name)
        else:
            self.pool.evict(copies)
        self.release(page for page in copies if page in self.reserved)

    def release(self, pages: Iterable[int]) -> None:
        """Let go of reserved pages. They stay in the prefix cache."""
        released = list(pages)
        self.reserved.difference_update(released)
        self.pool.release(released)

    def distrust(self) -> None:
        """Drop them all. Reserved ones may yet be proved, but no later engine will hear of them."""
        for name in self._by_name:
            for page in self.copies(name):
                if page in self.reserved:
                    self.pool.journal.erase(page)
                else:
                    self.pool.evict([page])
