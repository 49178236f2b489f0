"""Writes each computed token to the journal, and gives a new engine's sequences the pages that earlier engines left.

A page that was left is *unverified*, and no sequence can find it. It is verified when the first request that could use
it arrives. So a heal reads only the pages of the requests that it resumes, however large the prefix cache is. The same
goes for the snapshots of recurrent states.

A page that was computed from a damaged one has good marks and bad contents. So a page is reused only if each page
before it has been verified too, in every copy that was left, unless a window had freed it. And once damage is found,
everything is dropped that the resumed requests do not prove from their start.
"""

from collections.abc import Callable
from typing import NamedTuple

import structlog

from mainstay.engine.core.sequence import KeptTail, Sequence
from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.kv_cache.leftovers import Leftovers
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import PageHasher, in_table

log = structlog.get_logger(target="engine")


class KeptCache(NamedTuple):
    """What the cache manager needs of a KV cache that outlives engines."""

    journal: Journal
    read_checksums: Callable[[list[int], int], list[int]]  # gives the present checksums of these slots of one table
    read_state_checksums: Callable[[list[int]], list[int]]  # and those of these state slots


class _Candidate(NamedTuple):
    """The unverified pages of one name."""

    copies: list[int]
    name: bytes
    table: int
    is_tail: bool


class _Place(NamedTuple):
    """One page's worth of a sequence's tokens, and what was left of it in each table."""

    page_index: int
    tokens: list[int]
    candidates: list[_Candidate]


class KeptPages:
    """Starts with what the journal names in the pools. `windows` has each page table's, or 0."""

    def __init__(
        self,
        pool: PagePool,
        state_pool: PagePool,
        windows: tuple[int, ...],
        hasher: PageHasher,
        kept: KeptCache | None,
    ) -> None:
        self.pages = Leftovers(pool)
        self.snapshots = Leftovers(state_pool)
        self._pool = pool
        self._windows = windows
        self._hasher = hasher
        self._kept = kept
        self._journal = pool.journal
        self._verified: set[bytes] = set()
        self._damaged: set[bytes] = set()  # the prefix hashes at which damage has been found

    def release_reserved(self) -> None:
        """Let go of what no resumed request has claimed. It stays in the prefix cache."""
        for leftovers in (self.pages, self.snapshots):
            leftovers.release(leftovers.reserved)
            if self._damaged:
                leftovers.distrust()

    def record(self, sequence: Sequence, start: int, tokens: list[int], checksums: list[int]) -> None:
        """Mark the tokens from position `start` on. Every rank must have finished writing them.

        Each token has a checksum for each page table.
        """
        if not checksums:  # the KV cache is not kept
            return
        size = self._pool.page_tokens
        position = start
        marked = 0
        for token in tokens:
            page_index = position // size
            offset = position % size
            for table in sequence.tables:
                page = table.pages[page_index]
                if offset:
                    self._journal.continue_page(page * size + offset, token, checksums[marked])
                else:
                    origin = in_table(self._hasher.origin(sequence, page_index), table.number)
                    self._journal.start_page(page, origin, token, checksums[marked])
                    self._journal.set_name(page, in_table(self._hasher.tail_name(sequence, page_index), table.number))
                marked += 1
            position += 1

    def recover(self, sequence: Sequence) -> None:
        """Verify what a new sequence could start from. What is intact joins the prefix cache, and the rest goes."""
        if not (self._kept and (self.pages or self.snapshots)):
            return
        places, proven_pages = self._places(sequence)
        damaged_page = self._verify_pages(sequence, places, self._kept)
        if damaged_page is not None:
            self._report_damage(sequence, damaged_page, "A kept page of the KV cache is damaged")
            proven_pages = min(proven_pages, damaged_page)
        if self.snapshots:
            self._verify_latest_snapshot(sequence, proven_pages, self._kept)

    def _places(self, sequence: Sequence) -> tuple[list[_Place], int]:
        """Return what is unverified among the sequence's leading full pages, and then its own partly filled one.

        Also return the number of those full pages.
        """
        size = self._pool.page_tokens
        tokens = sequence.tokens[: sequence.skippable_tokens]
        places: list[_Place] = []
        for page_index, start in enumerate(range(0, len(tokens), size)):
            place = _Place(page_index, tokens[start : start + size], [])
            page_hash = self._hasher.page_hash(sequence, page_index) if len(place.tokens) == size else None
            if page_hash in self._damaged:
                return places, page_index
            is_last = page_hash is None
            for table, window in enumerate(self._windows):
                name = page_hash and in_table(page_hash, table)
                if name in self._verified:
                    continue
                if name and (copies := self.pages.copies(name)):
                    place.candidates.append(_Candidate(copies, name, table, is_tail=False))
                    continue
                name = in_table(self._hasher.tail_name(sequence, page_index), table)
                if copies := self.pages.copies(name):
                    place.candidates.append(_Candidate(copies, name, table, is_tail=True))
                if copies or not window:
                    is_last = True
            if place.candidates:
                places.append(place)
            if is_last:
                return places, page_index
        return places, len(tokens) // size

    def _verify_pages(self, sequence: Sequence, places: list[_Place], kept: KeptCache) -> int | None:
        """Settle each candidate, and return the index of the first damaged page, if there is one."""
        size = self._pool.page_tokens
        slots: list[list[int]] = [[] for _ in self._windows]
        for place in places:
            for candidate in place.candidates:
                for page in candidate.copies:
                    slots[candidate.table] += range(page * size, page * size + len(place.tokens))
        checksums = [iter(kept.read_checksums(own, table)) for table, own in enumerate(slots)]

        damaged_page = None
        for page_index, tokens, candidates in places:
            origin = self._hasher.origin(sequence, page_index)
            intact_tokens = {
                page: self._journal.intact_tokens(page, in_table(origin, each.table), tokens, checksums[each.table])
                for each in candidates
                for page in each.copies
            }
            full_pages = [page for each in candidates if not each.is_tail for page in each.copies]
            if damaged_page is None and any(intact_tokens[page] < size for page in full_pages):  # a tail may end early
                damaged_page = page_index
            tails = {}
            for copies, name, _, is_tail in candidates:
                best = max(copies, key=intact_tokens.__getitem__)
                is_sound = damaged_page is None and intact_tokens[best] > 0
                self.pages.settle(name, best if is_sound else None)
                if is_sound and is_tail:
                    tails[name] = intact_tokens[best]
                elif is_sound:
                    self._verified.add(name)
            if len(tails) == len(self._windows):
                sequence.prefix.kept_tail = KeptTail(list(tails), page_index, min(tails.values()))
            else:
                self._pool.evict(self._pool.find_each(tails))
        return damaged_page

    def _verify_latest_snapshot(self, sequence: Sequence, proven_pages: int, kept: KeptCache) -> None:
        """Find the last intact snapshot within the sequence's proven pages. The earlier ones are not read."""
        state_pool = self.snapshots.pool
        for page_index in reversed(range(proven_pages)):
            name = self._hasher.page_hash(sequence, page_index)
            if copies := self.snapshots.copies(name):
                checksums = zip(copies, kept.read_state_checksums(copies), strict=True)
                is_sound = all(state_pool.journal.has_snapshot(slot, name, checksum) for slot, checksum in checksums)
                self.snapshots.settle(name, copies[0] if is_sound else None)
                if not is_sound:
                    self._report_damage(sequence, page_index, "A kept snapshot of a recurrent state is damaged")
                    self._drop_pages(sequence, range(page_index + 1, proven_pages))
            if state_pool.find([name]):
                return

    def _drop_pages(self, sequence: Sequence, page_indices: range) -> None:
        """Evict pages that may have been computed from a damaged snapshot, and the sequence's partly filled one."""
        hashes = [self._hasher.page_hash(sequence, page_index) for page_index in page_indices]
        names = [in_table(page_hash, table) for page_hash in hashes for table in range(len(self._windows))]
        if tail := sequence.prefix.kept_tail:
            sequence.prefix.kept_tail = None
            names += tail.names
        self._pool.evict(self._pool.find_each(names))

    def _report_damage(self, sequence: Sequence, page_index: int, message: str) -> None:
        log.warning(message, key=f"{sequence.request.key:016x}")
        self._damaged.add(self._hasher.page_hash(sequence, page_index))
        self.pages.distrust()
        self.snapshots.distrust()
