"""Writes each computed token to the journal, and gives a new engine's sequences the pages that earlier engines left.

A page that was left is *unverified*, and no sequence can find it. It is verified when the first request that could use
it arrives. So a heal reads only the pages of the requests that it resumes, however large the prefix cache is.

A page that was computed from a damaged one has good marks and bad contents. So once damage is found, the rest of that
request's pages are dropped, and so is every page that the other resumed requests do not prove from their start.
"""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import structlog

from mainstay.engine.core.sequence import KeptTail, Sequence
from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import PageHasher

log = structlog.get_logger(target="engine")

_UNVERIFIED = b"unverified "  # goes before a page's name, in the prefix cache


class KeptCache(NamedTuple):
    """What the cache manager needs of a KV cache that outlives engines."""

    journal: Journal
    read_checksums: Callable[[list[int]], list[int]]  # gives the present checksum of each of these slots


class _Candidate(NamedTuple):
    """An unverified page, and what a sequence expects of it."""

    page: int
    name: bytes
    page_index: int
    tokens: list[int]
    is_tail: bool


class KeptPages:
    """Starts with the journal's pages in the pool. Those that were in use are reserved for the resumed requests."""

    def __init__(self, pool: PagePool, hasher: PageHasher, kept: KeptCache | None) -> None:
        self._pool = pool
        self._hasher = hasher
        self._journal = pool.journal
        entries = self._journal.entries()
        restored = set(pool.restore([(entry.page, _UNVERIFIED + entry.name) for entry in entries]))
        self._kept = kept
        self._unverified = {entry.page: _UNVERIFIED + entry.name for entry in entries if entry.page in restored}
        self._damaged: set[bytes] = set()  # by name
        # Or the requests of the first HTTP worker to reconnect could take the pages of the others'.
        self.reserved = {entry.page for entry in entries if entry.in_use and entry.page in restored}
        pool.take(0, self.reserved)

    def release_reserved(self) -> None:
        """Let go of the pages that no resumed request has claimed. They stay in the prefix cache."""
        self._pool.release(list(self.reserved))
        self.reserved.clear()
        self._drop_unverified_after_damage()

    def record(self, sequence: Sequence, start: int, tokens: list[int], checksums: list[int]) -> None:
        """Mark the tokens from position `start` on. Every rank must have finished writing them."""
        for position, (token, checksum) in enumerate(zip(tokens, checksums, strict=False), start):
            page_index, offset = divmod(position, self._pool.page_tokens)
            page = sequence.pages[page_index]
            if offset:
                self._journal.continue_page(page, offset, token, checksum)
            else:
                self._journal.start_page(page, self._hasher.origin(sequence, page_index), token, checksum)
                self._journal.set_name(page, self._hasher.tail_name(sequence, page_index))

    def recover(self, sequence: Sequence) -> None:
        """Verify the pages that a new sequence could start from. Intact ones join the prefix cache, and the rest go."""
        if not (self._kept and self._unverified and (candidates := self._candidates(sequence))):
            return
        size = self._pool.page_tokens
        slots = [each.page * size + offset for each in candidates for offset in range(len(each.tokens))]
        checksums = iter(self._kept.read_checksums(slots))
        is_sound = True  # so far
        for page, name, page_index, tokens, is_tail in candidates:
            origin = self._hasher.origin(sequence, page_index)
            intact = self._journal.intact_tokens(page, origin, tokens, list(islice(checksums, len(tokens))))
            if not is_tail and intact < size:  # a tail may just end early
                self._damaged.add(name)
                is_sound = False
            del self._unverified[page]
            if not (is_sound and intact):
                self._pool.evict([page])
                continue
            self._pool.rename(page, name)
            if is_tail:
                sequence.prefix.kept_tail = KeptTail(name, page_index, intact)
        claimed = [each.page for each in candidates if each.page in self.reserved]
        self.reserved.difference_update(claimed)
        self._pool.release(claimed)
        if not is_sound:
            log.warning("A kept page of the KV cache is damaged", key=f"{sequence.request.key:016x}")
            self._drop_unverified_after_damage()

    def _drop_unverified_after_damage(self) -> None:
        if self._damaged:
            for page in self._unverified.keys() - self.reserved:
                self._pool.evict(self._pool.find([self._unverified.pop(page)]))  # unless it has been handed out since

    def _candidates(self, sequence: Sequence) -> list[_Candidate]:
        """Return the unverified pages among the sequence's leading full ones, and then its own partly filled one."""
        size = self._pool.page_tokens
        tokens = sequence.tokens[: sequence.skippable_tokens]
        candidates = []
        for page_index, start in enumerate(range(0, len(tokens), size)):
            own_tokens = tokens[start : start + size]
            if len(own_tokens) == size:
                name = self._hasher.page_hash(sequence, page_index)
                if name in self._damaged:
                    break
                if self._pool.find([name]):
                    continue
                if found := self._pool.find([_UNVERIFIED + name]):
                    candidates.append(_Candidate(found[0], name, page_index, own_tokens, is_tail=False))
                    continue
            name = self._hasher.tail_name(sequence, page_index)
            if found := self._pool.find([_UNVERIFIED + name]):
                candidates.append(_Candidate(found[0], name, page_index, own_tokens, is_tail=True))
            break
        return candidates
