"""Writes each computed token to the journal, and gives a new engine's sequences the pages that earlier engines left.

A page that was left is *unverified*, and no sequence can find it. It is verified when the first request that could use
it arrives. So a heal reads only the pages of the requests that it resumes, however large the prefix cache is.

A page that was computed from a damaged one has good marks and bad contents. So a page is reused only if each page
before it has been verified too, in every copy that was left. And once damage is found, every page is dropped that the
resumed requests do not prove from their start.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import structlog

from mainstay.engine.core.sequence import KeptTail, Sequence
from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import PageHasher

log = structlog.get_logger(target="engine")


class KeptCache(NamedTuple):
    """What the cache manager needs of a KV cache that outlives engines."""

    journal: Journal
    read_checksums: Callable[[list[int]], list[int]]  # gives the present checksum of each of these slots


class _Candidate(NamedTuple):
    """The unverified pages of one name, and what a sequence expects of them. Identical requests leave several."""

    copies: list[int]
    name: bytes
    page_index: int
    tokens: list[int]
    is_tail: bool


def _placeholder(page: int) -> bytes:
    """Return the name under which an unverified page waits in the prefix cache, and ages with the others."""
    return b"unverified %d" % page


class KeptPages:
    """Starts with the journal's pages in the pool. Those that were in use are reserved for the resumed requests."""

    def __init__(self, pool: PagePool, hasher: PageHasher, kept: KeptCache | None) -> None:
        self._pool = pool
        self._hasher = hasher
        self._kept = kept
        self._journal = pool.journal
        self._unverified: defaultdict[bytes, list[int]] = defaultdict(list)  # by name
        self._verified: set[bytes] = set()
        self._found_damage = False
        entries = self._journal.entries()
        for entry in entries:
            self._unverified[entry.name].append(entry.page)
        pool.restore({entry.page: _placeholder(entry.page) for entry in entries})
        # Or the requests of the first HTTP worker to reconnect could take the pages of the others'.
        self.reserved = {entry.page for entry in entries if entry.in_use}
        pool.take(0, self.reserved)

    def release_reserved(self) -> None:
        """Let go of the pages that no resumed request has claimed. They stay in the prefix cache."""
        self._pool.release(list(self.reserved))
        self.reserved.clear()
        if self._found_damage:
            self._distrust_unverified()

    def record(self, sequence: Sequence, start: int, tokens: list[int], checksums: list[int]) -> None:
        """Mark the tokens from position `start` on. Every rank must have finished writing them."""
        if not checksums:  # the KV cache is not kept
            return
        size = self._pool.page_tokens
        position = start
        for token in tokens:
            page_index = position // size
            offset = position % size
            page = sequence.pages[page_index]
            checksum = checksums[position - start]
            if offset:
                self._journal.continue_page(page * size + offset, token, checksum)
            else:
                self._journal.start_page(page, self._hasher.origin(sequence, page_index), token, checksum)
                self._journal.set_name(page, self._hasher.tail_name(sequence, page_index))
            position += 1

    def recover(self, sequence: Sequence) -> None:
        """Verify the pages that a new sequence could start from. Intact ones join the prefix cache, and the rest go."""
        if not (self._kept and self._unverified and (candidates := self._candidates(sequence))):
            return
        size = self._pool.page_tokens
        slots = [
            page * size + offset for each in candidates for page in each.copies for offset in range(len(each.tokens))
        ]
        checksums = iter(self._kept.read_checksums(slots))
        is_sound = True  # so far
        for candidate in candidates:
            origin = self._hasher.origin(sequence, candidate.page_index)
            intact = {
                page: self._journal.intact_tokens(page, origin, candidate.tokens, checksums)
                for page in candidate.copies
            }
            if not candidate.is_tail and min(intact.values()) < size:  # a tail may just end early
                is_sound = False
            del self._unverified[candidate.name]
            best = max(intact, key=intact.__getitem__)
            self._pool.evict(page for page in candidate.copies if page != best)
            if is_sound and intact[best]:
                self._adopt(best, intact[best], candidate, sequence)
            else:
                self._pool.evict([best])
        claimed = [page for each in candidates for page in each.copies if page in self.reserved]
        self.reserved.difference_update(claimed)
        self._pool.release(claimed)
        if not is_sound:
            log.warning("A kept page of the KV cache is damaged", key=f"{sequence.request.key:016x}")
            self._found_damage = True
            self._distrust_unverified()

    def _adopt(self, page: int, intact_tokens: int, candidate: _Candidate, sequence: Sequence) -> None:
        if self._pool.find([candidate.name]):  # this engine has computed the same page meanwhile
            self._pool.evict([page])
        else:
            self._pool.rename(page, candidate.name)
        if candidate.is_tail:
            sequence.prefix.kept_tail = KeptTail(candidate.name, candidate.page_index, intact_tokens)
        else:
            self._verified.add(candidate.name)

    def _distrust_unverified(self) -> None:
        """Drop the unverified pages. Reserved ones may yet be proved, but no later engine will hear of them."""
        for name in list(self._unverified):
            for page in self._copies(name):
                if page in self.reserved:
                    self._journal.erase(page)
                else:
                    self._pool.evict([page])

    def _copies(self, name: bytes) -> list[int]:
        """Return the unverified pages of this name that have not been handed out since."""
        return [page for page in self._unverified.get(name, ()) if self._pool.find([_placeholder(page)])]

    def _candidates(self, sequence: Sequence) -> list[_Candidate]:
        """Return the unverified pages among the sequence's leading full ones, and then its own partly filled one."""
        size = self._pool.page_tokens
        tokens = sequence.tokens[: sequence.skippable_tokens]
        candidates = []
        for page_index, start in enumerate(range(0, len(tokens), size)):
            own_tokens = tokens[start : start + size]
            if len(own_tokens) == size:
                name = self._hasher.page_hash(sequence, page_index)
                if name in self._verified:
                    continue
                if copies := self._copies(name):
                    candidates.append(_Candidate(copies, name, page_index, own_tokens, is_tail=False))
                    continue
            name = self._hasher.tail_name(sequence, page_index)
            if copies := self._copies(name):
                candidates.append(_Candidate(copies, name, page_index, own_tokens, is_tail=True))
            break
        return candidates
