"""Lets the samples of one prompt (`n`, `best_of`) share its last, partly filled page. They share the full ones anyway.

The first sample to reach the *fork point*, just before the prompt's last token, leaves a copy of that page in the
prefix cache, under a name that only the others have. Each of those copies it into a page of its own, and computes one
token, whose logits it needs. Nobody holds the cached copy: it outlasts the first sample, and if it is evicted, the next
sample computes the page and leaves another. `state_slots` keeps a recurrent state for the same point.
"""

from collections.abc import Callable

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import PageHasher, in_table
from mainstay.engine.protocol.messages import Submit
from mainstay.engine.protocol.prompt_image import two_way_image_around


def fork_point(request: Submit) -> int:
    """Return how many leading tokens a request can take from another sample of its prompt. It may be none."""
    tokens = request.prompt_length - 1
    return tokens if request.samples > 1 and not two_way_image_around(request.images, tokens) else 0


class Forks:
    """Leaves, finds and copies the pages at fork points. There is one for each page table."""

    copy_pages: Callable[[list[int], list[int]], None]  # from sources to targets; the engine loop sets it

    def __init__(self, pool: PagePool, hasher: PageHasher, tables: int) -> None:
        self._pool = pool
        self._hasher = hasher
        self._tables = tables

    def leave(self, sequence: Sequence) -> None:
        """Cache a copy of its pages at the fork point, if there is room. Their step must have landed."""
        page_index, tokens = divmod(sequence.prefix.fork_point, self._pool.page_tokens)
        if not tokens or self.find(sequence) or not self._pool.can_take(self._tables):
            return
        self._pool.evict(self.find_each(sequence))
        copies = self._copy([table.pages[page_index] for table in sequence.tables], tokens)
        for page, name in zip(copies, self._names(sequence), strict=True):
            self._pool.cache(page, name)
        self._pool.release(copies)

    def find(self, sequence: Sequence) -> list[int]:
        """Return the pages that another sample has left, or none unless all are there."""
        pages = self._pool.find(self._names(sequence))
        return pages if len(pages) == self._tables else []

    def take(self, sequence: Sequence, pages: list[int]) -> None:
        """End each of its tables with a copy of one of these, which the journal names as its own."""
        page_index, tokens = divmod(sequence.prefix.fork_point, self._pool.page_tokens)
        self._pool.take(0, pages)  # or making room for the copies could evict them
        copies = self._copy(pages, tokens)
        self._pool.release(pages)
        name = self._hasher.tail_name(sequence, page_index)
        for table, page in zip(sequence.tables, copies, strict=True):
            table.pages.append(page)
            self._pool.journal.set_name(page, in_table(name, table.number))

    def find_each(self, sequence: Sequence) -> list[int]:
        """Return those of the pages that are still there."""
        return self._pool.find_each(self._names(sequence))

    def _names(self, sequence: Sequence) -> list[bytes]:
        name = self._hasher.fork_name(sequence)
        return [in_table(name, table) for table in range(self._tables)]

    def _copy(self, sources: list[int], tokens: int) -> list[int]:
        """Return new pages that hold the first tokens of these.

        The marks are copied at once. If the device never makes the copy, they fail a later engine's check.
        """
        targets = self._pool.take(len(sources))
        self.copy_pages(sources, targets)
        for source, target in zip(sources, targets, strict=True):
            self._pool.journal.copy_marks(source, target, tokens)
        return targets
