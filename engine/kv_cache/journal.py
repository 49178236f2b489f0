"""The journal: says what each page of the KV cache holds, in memory that outlives the engine.

Nothing in it is trusted. A page's *name* only tells a later engine where to look. Each token in the page has a *mark*,
a hash of the token, of all that came before it, and of the checksum of its keys and values. A token is reused only if
its mark comes out the same from the request's own tokens and from what the page holds now. So a torn write or a stray
one, to a page or to the journal, can only cost a recomputation.

The snapshots of recurrent states have a journal of the same form, in which a slot is a page with a single mark.
"""

import mmap
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from mainstay.engine.kv_cache.record_ring import RecordRing

_WORD_BYTES = 8
_NAME_BYTES = 16
_NO_NAME = bytes(_NAME_BYTES)
_IN_USE = 1 << 62  # as a time of release, later than any other
_RING_BYTES_PER_PAGE = 512
_MAX_RING_BYTES = 2 << 20  # a new engine reads all of it


class Entry(NamedTuple):
    """A page that an earlier engine has left."""

    page: int
    name: bytes
    in_use: bool  # by a running sequence


def _section_bytes(pages: int, page_tokens: int) -> list[int]:
    marks = pages * page_tokens * _WORD_BYTES
    release_times = pages * _WORD_BYTES
    names = pages * _NAME_BYTES
    conversations = min(pages * _RING_BYTES_PER_PAGE, _MAX_RING_BYTES)
    return [marks, release_times, names, conversations]


def _journal_bytes(pages: int, page_tokens: int, state_slots: int) -> int:
    return sum(_section_bytes(pages, page_tokens)) + sum(_section_bytes(state_slots, 1))


def _next_mark(previous: int, token: int, checksum: int) -> int:
    return hash((previous, token, checksum))  # of integers, so it is the same in every process


class Journal:
    """Each page's name, marks and time of release, and the conversations that `Scopes` remembers."""

    def __init__(
        self, buffer: mmap.mmap | bytearray | memoryview, pages: int, page_tokens: int, state_slots: int = 0
    ) -> None:
        self.buffer = buffer
        self._pages = pages
        self._page_tokens = page_tokens
        sections = []
        rest = memoryview(buffer)
        for size in _section_bytes(pages, page_tokens):
            sections.append(rest[:size])
            rest = rest[size:]
        marks, release_times, self._names, conversations = sections
        self._marks = marks.cast("q")
        self._release_times = release_times.cast("q")
        self._releases = 0
        self.conversations = RecordRing(conversations)
        self.snapshots = Journal(rest, state_slots, 1) if state_slots else None

    @classmethod
    def blank(cls, pages: int, page_tokens: int, state_slots: int = 0) -> Self:
        """Return a journal in this process's own memory, for a KV cache that is not kept."""
        return cls(bytearray(_journal_bytes(pages, page_tokens, state_slots)), pages, page_tokens, state_slots)

    @classmethod
    def open(cls, path: Path, pages: int, page_tokens: int, state_slots: int = 0) -> Self:
        """Map the journal in this file. An empty file is a blank journal."""
        with path.open("r+b") as file:
            file.truncate(_journal_bytes(pages, page_tokens, state_slots))
            return cls(mmap.mmap(file.fileno(), 0), pages, page_tokens, state_slots)

    def entries(self) -> list[Entry]:
        """Return the pages that have a name, the least recently used first."""
        names = bytes(self._names)
        entries = []
        for page in sorted(range(self._pages), key=self._release_times.__getitem__):
            name = names[page * _NAME_BYTES : (page + 1) * _NAME_BYTES]
            if name != _NO_NAME:
                entries.append(Entry(page, name, in_use=self._release_times[page] == _IN_USE))
        return entries

    def set_name(self, page: int, name: bytes) -> None:
        self._names[page * _NAME_BYTES : (page + 1) * _NAME_BYTES] = name

    def erase(self, page: int) -> None:
        self.set_name(page, _NO_NAME)

    def set_in_use(self, page: int) -> None:
        self._release_times[page] = _IN_USE

    def set_released(self, page: int) -> None:
        self._releases += 1
        self._release_times[page] = self._releases

    def start_page(self, page: int, origin: bytes, token: int, checksum: int) -> None:
        """Mark a page's first token. `origin` is a hash of all that comes before the page."""
        self._marks[page * self._page_tokens] = _next_mark(int.from_bytes(origin), token, checksum)

    def continue_page(self, slot: int, token: int, checksum: int) -> None:
        """Mark any other token."""
        self._marks[slot] = _next_mark(self._marks[slot - 1], token, checksum)

    def copy_marks(self, source: int, target: int, tokens: int) -> None:
        """Give a page the marks of another's first tokens."""
        source_slot = source * self._page_tokens
        target_slot = target * self._page_tokens
        self._marks[target_slot : target_slot + tokens] = self._marks[source_slot : source_slot + tokens]

    def mark_snapshot(self, slot: int, name: bytes, checksum: int) -> None:
        self._marks[slot] = _next_mark(int.from_bytes(name), 0, checksum)

    def has_snapshot(self, slot: int, name: bytes, checksum: int) -> bool:
        """Return whether a slot with this present checksum holds the snapshot of this name."""
        return self._marks[slot] == _next_mark(int.from_bytes(name), 0, checksum)

    def intact_tokens(self, page: int, origin: bytes, tokens: list[int], checksums: Iterator[int]) -> int:
        """Return how many of these tokens the page holds from its start. It takes a present checksum for each."""
        own_checksums = list(islice(checksums, len(tokens)))
        mark = int.from_bytes(origin)
        first_slot = page * self._page_tokens
        for offset, (token, checksum) in enumerate(zip(tokens, own_checksums, strict=True)):
            mark = _next_mark(mark, token, checksum)
            if mark != self._marks[first_slot + offset]:
                return offset
        return len(tokens)
