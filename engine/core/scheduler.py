"""Decides who runs in a step.

There are no phases. A sequence has tokens that are known and tokens that are computed, and each step spends one
budget on closing the gaps. Chunked prefill, prefix hits and resuming all follow from that.

Rows, pages and the budget go by priority: each call's first answer before any call's second, and then the oldest
first. Only short work overtakes, as `token_budget` says, and it gives its pages back when those ahead can use them.

A step may be planned while the one before it is in flight. Its pages may even be handed on then: a device runs steps
in the order of their launch, so the next holder comes after the last step that uses them.
"""

from array import array
from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field
from heapq import merge
from operator import attrgetter
from typing import NamedTuple, Protocol

from mainstay.engine.core import token_budget
from mainstay.engine.core.ngram_proposer import NgramProposer
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.prefix_hash import Salts, Scopes, prefix_hash
from mainstay.engine.protocol.messages import Submit

_PRIORITY = attrgetter("priority")


class Priority(NamedTuple):
    """The lower goes first, and no two are equal."""

    ahead: int = 0  # how many of its own call's answers are ahead of it and have not ended
    since: float = 0.0
    arrival: int = 0


class GrammarMatcher(Protocol):
    """Follows a sequence through its grammar."""

    def allowed(self, tokens: list[int]) -> bytes:
        """A bit for each token that may come after these."""

    @property
    def error(self) -> str: ...


@dataclass(eq=False, slots=True)
class Sequence:
    request: Submit
    tokens: list[int]
    client: int = 0
    priority: Priority = Priority()  # noqa: RUF009
    suspicion: int = 0  # the key under which it is a suspect
    alone_until: int = 0
    computed: int = 0  # counting the step in flight
    in_flight: "ScheduledChunk | None" = None
    pages: list[int] = field(default_factory=list)
    published: int = 0  # how many of its pages have been offered for reuse
    salts: Salts = field(default_factory=dict)
    digests: list[bytes] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[tuple[tuple[int, float], ...]] = field(default_factory=list)
    guide: GrammarMatcher | None = None
    bias: "tuple[array[int], array[float]] | None" = None  # the request's, which may name every token, as arrays
    guesser: NgramProposer = field(default_factory=NgramProposer)
    guesses: tuple[int, ...] = ()  # of the tokens after its last, computed in the same step as that one
    started: bool = False
    had_nan: bool = False
    long: bool = False  # its pages hold keys that were rotated by longrope's long frequencies

    @property
    def length(self) -> int:
        """Its tokens, and the one that is being chosen for it, unless that will be its last."""
        known, row, most = len(self.tokens), self.in_flight, self.request.max_length - 1
        length = known + (row is not None and row.end >= known)
        return length if length < most else most

    @property
    def suspect(self) -> bool:
        """It was in a step that failed, and is not yet past that point."""
        return len(self.tokens) <= self.alone_until

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt."""
        return range(len(self.prompt_logprobs), self.request.prompt_length - 1 if self.request.score_prompt else 0)


class ScheduledChunk(NamedTuple):
    """One sequence's part of a step: its tokens from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def samples(self) -> bool:
        return self.end >= len(self.sequence.tokens)


class SpeculativeConfig(NamedTuple):
    tokens: int = 0  # the most guesses for one sequence
    step_tokens: int = 0  # guesses only fill a step up to this size, below which a token more costs next to nothing


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        step_tokens: int,
        max_rows: int,
        prefix_caching: bool = True,
        short_tokens: int | None = None,
        speculation: SpeculativeConfig = SpeculativeConfig(),  # noqa: B008
    ) -> None:
        self.pool = pool
        self.step_tokens = step_tokens
        self.running: list[Sequence] = []  # both by priority
        self.waiting: list[Sequence] = []
        self._max_rows = max_rows
        self._prefix_caching = prefix_caching
        self._short_tokens = short_tokens
        self._speculation = speculation
        self._ran_alone = False
        self._scopes = Scopes(pool.page_tokens, pool.pages)
        self._calls: dict[int, list[Sequence]] = {}  # by their group

    def add(self, sequence: Sequence) -> None:
        if self._prefix_caching:
            sequence.salts = self._scopes.salts(sequence.request)
        if sequence.request.group:
            answers = self._calls.setdefault(sequence.request.group, [])
            sequence.priority = sequence.priority._replace(ahead=len(answers))
            answers.append(sequence)
        insort(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: Sequence) -> None:
        sequence.in_flight = None
        self._release(sequence)
        if sequence in (answers := self._calls.get(sequence.request.group, [])):
            answers.remove(sequence)
            self._move_up(sequence.request.group)

    def remember(self, sequence: Sequence) -> None:
        """Note that a sequence has its whole answer, from which its caller may go on."""
        if self._prefix_caching:
            self._scopes.remember(sequence.request, sequence.tokens, sequence.salts)

    def plan(self) -> list[ScheduledChunk]:
        if self._short_tokens:
            for sequence in [each for each in self.running if self._has_outgrown(each)]:
                self._preempt(sequence)
        if self._grow():
            self._admit()
        suspects = [sequence for sequence in self.running if sequence.alone_until and sequence.suspect]
        others = [sequence for sequence in self.running if not sequence.suspect] if suspects else self.running
        # Suspects and the rest take turns, so that neither waits for the other to end.
        self._ran_alone = bool(suspects) and not (self._ran_alone and others)
        chosen = suspects[:1] if self._ran_alone else others
        first_answers = bisect_left(chosen, (1,), key=_PRIORITY)
        sizes = token_budget.share([each.length - each.computed for each in chosen], first_answers, self.step_tokens)
        rows = [
            ScheduledChunk(each, each.computed, each.computed + size)
            for each, size in zip(chosen, sizes, strict=True)
            if size
        ]
        if self._speculation.tokens:
            self._guess(rows)
        return rows

    def may_guess(self) -> bool:
        """If so, the step in flight should land before the next is planned, since guesses follow from its tokens."""
        has_room = self._speculation.tokens > 0 and len(self.running) < self._speculation.step_tokens
        return has_room and any(not each.guide and each.guesser.guess(each.tokens, 1) for each in self.running)

    def launch(self, rows: list[ScheduledChunk]) -> None:
        for row in rows:
            sequence = row.sequence
            if sequence.pages:  # or the step before ended or evicted it after this one was planned
                sequence.computed, sequence.in_flight = row.end, row

    def land(self, row: ScheduledChunk) -> bool:
        """Whether the row's outcome is still wanted. One that was preempted in flight keeps its token."""
        wanted = row.sequence.in_flight is row
        if wanted:
            row.sequence.in_flight = None
        return wanted

    def commit(self, row: ScheduledChunk, tokens: int) -> None:
        """Of the `tokens` that the row gave, all but the last were guessed, and so are computed already."""
        sequence, size = row.sequence, self.pool.page_tokens
        if sequence.guesses:
            sequence.guesser.learn(len(sequence.guesses), tokens - 1, len(sequence.tokens) + tokens)
            sequence.computed, sequence.guesses = sequence.computed + tokens - 1, ()
        while sequence.published < row.end // size and self._prefix_caching and sequence.pages:
            self.pool.publish(sequence.pages[sequence.published], self._digest(sequence, sequence.published))
            sequence.published += 1

    def evict(self, sequences: list[Sequence]) -> list[int]:
        """Take these sequences' pages out of use and preempt all who hold them. Returns those pages."""
        tainted = {page for sequence in sequences for page in sequence.pages}
        self.pool.forget(tainted)
        for holder in [each for each in self.running if not tainted.isdisjoint(each.pages)]:
            self._preempt(holder)
        return sorted(tainted)

    def _move_up(self, group: int) -> None:
        """Give the place of a call's answer that has ended to its next, so that no answer waits for ever."""
        if not (answers := self._calls[group]):
            del self._calls[group]
            return
        for ahead, sequence in enumerate(answers):
            sequence.priority = sequence.priority._replace(ahead=ahead)
        self.running.sort(key=_PRIORITY)
        self.waiting.sort(key=_PRIORITY)

    def _has_outgrown(self, sequence: Sequence) -> bool:
        """Then all its keys must be computed anew, in other pages, since short sequences may share these."""
        return self._short_tokens is not None and not sequence.long and sequence.length > self._short_tokens

    def _grow(self) -> bool:
        """Give each running sequence room for its new tokens, at the cost of the last in line. True if all fitted."""
        before, size = len(self.running), self.pool.page_tokens
        for sequence in self.running:  # preemption shortens the list from its end
            if len(sequence.tokens) < len(sequence.pages) * size:
                continue
            missing = self._pages_due(sequence) - len(sequence.pages)
            while sequence.pages and not self.pool.can_take(missing):
                self._preempt(self.running[-1])
            if sequence.pages:
                sequence.pages += self.pool.take(missing)
        return len(self.running) == before

    def _pages_due(self, sequence: Sequence) -> int:
        """Return how many pages a running sequence must hold for the next step."""
        return self.pool.pages_for(min(sequence.length, sequence.computed + self.step_tokens))

    def _admit(self) -> None:
        """Start waiting sequences. Only those ahead of one stand in its way: the others are preempted for it."""
        ahead, pending, filling = 0, 0, list[Sequence]()
        while self.waiting:
            sequence = self.waiting[0]
            place = bisect_left(self.running, sequence.priority, key=_PRIORITY)
            if sequence.in_flight or place >= self._max_rows:
                return
            for each in self.running[ahead:place]:
                if each.alone_until and each.suspect:
                    return
                pending += each.length - each.computed
                if self._is_filling(each):
                    filling.append(each)
            ahead = place
            reused = self._reusable(sequence)
            if (
                pending >= self.step_tokens
                or self._would_repeat(sequence, len(reused), filling)
                or not self._would_fit(sequence, reused, behind=self.running[place:])
            ):
                self._admit_overtakers()
                return
            while not self._start(sequence, reused):
                self._preempt(self.running[-1])

    def _would_fit(self, sequence: Sequence, reused: list[int], behind: list[Sequence]) -> bool:
        """Return whether the pool has a waiting sequence's pages, once those behind it are preempted."""
        fresh = self._fresh_pages(sequence, reused)
        if self.pool.can_take(fresh, reused):
            return True
        holds = Counter(page for each in behind for page in each.pages)
        freed = {page for page, count in holds.items() if count == self.pool.holders[page]}
        return self.pool.can_take(fresh - len(freed.difference(reused)), reused)

    def _admit_overtakers(self) -> None:
        """Start short sequences while others wait for the budget or for pages. They preempt no call's first answer."""
        line = [each for each in merge(self.running, self.waiting, key=_PRIORITY) if not each.priority.ahead]
        reusable = {each: self._reusable(each) for each in line if not each.pages}
        size = self.pool.page_tokens
        gaps = [each.length - (each.computed if each.pages else len(reusable[each]) * size) for each in line]
        pending = 0
        for index in token_budget.overtakers(gaps):
            if pending >= self.step_tokens // 2:
                return
            sequence = line[index]
            if not sequence.pages:
                reused = self._reusable(sequence)  # again, since one that has just started may have evicted them
                filling = list(filter(self._is_filling, self.running))
                if sequence.in_flight or sequence.suspect or self._would_repeat(sequence, len(reused), filling):
                    continue
                while not self._start(sequence, reused):
                    if self.running and self.running[-1].priority.ahead:
                        self._preempt(self.running[-1])
                    elif not self._borrow(self._fresh_pages(sequence, reused)):
                        return
            pending += gaps[index]

    def _borrow(self, pages: int) -> bool:
        """Free the last pages of a prompt that is far from them, if there is one. `_grow` gives them back in time."""
        if len(self.running) >= self._max_rows:
            return False
        for lender in self.running:
            if len(lender.pages) - self._pages_due(lender) >= token_budget.OVERTAKING_FACTOR * pages:
                self.pool.release(lender.pages[-pages:])
                lender.pages = lender.pages[:-pages]
                return True
        return False

    def _fresh_pages(self, sequence: Sequence, reused: list[int]) -> int:
        return self.pool.pages_for(len(sequence.tokens)) - len(reused)

    def _start(self, sequence: Sequence, reused: list[int]) -> bool:
        """Give a waiting sequence its row and its pages, if they are free."""
        fresh = self._fresh_pages(sequence, reused)
        if len(self.running) >= self._max_rows or not self.pool.can_take(fresh, reused):
            return False
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_PRIORITY)
        sequence.pages = self.pool.take(fresh, reused)
        sequence.computed, sequence.published = len(reused) * self.pool.page_tokens, len(reused)
        return True

    def _is_filling(self, sequence: Sequence) -> bool:
        """Return whether it has whole pages that it is yet to compute and offer for reuse."""
        return len(sequence.tokens) // self.pool.page_tokens > sequence.published

    def _would_repeat(self, sequence: Sequence, index: int, filling: list[Sequence]) -> bool:
        """Whether another sequence is computing the very page that this one needs next. Then it waits a step."""
        return index < self._reusable_pages(sequence) and any(
            each.published <= index < len(each.tokens) // self.pool.page_tokens
            and self._digest(each, index) == self._digest(sequence, index)
            for each in filling
        )

    def _guess(self, rows: list[ScheduledChunk]) -> None:
        """Guesses stay within the page in hand, so none needs memory. Each is sampled as a row of its own."""
        tokens = sum(row.size for row in rows)
        room = min(min(self._speculation.step_tokens, self.step_tokens) - tokens, self._max_rows - len(rows))
        for sequence, start, end in rows:
            sequence.guesses = ()
            # A guide cannot take a token back, and a suspect must fail at its own point.
            free = not (sequence.guide or sequence.suspect or sequence.in_flight)
            if room > 0 and free and end == len(sequence.tokens) == start + 1:
                last = sequence.request.max_length - 1
                if self._short_tokens and not sequence.long:
                    last = min(last, self._short_tokens)
                most = min(self._speculation.tokens, room, -end % self.pool.page_tokens, last - end)
                sequence.guesses = tuple(sequence.guesser.guess(sequence.tokens, most))
                room -= len(sequence.guesses)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        insort(self.waiting, sequence, key=_PRIORITY)

    def _release(self, sequence: Sequence) -> None:
        for line in (self.running, self.waiting):
            at = bisect_left(line, sequence.priority, key=_PRIORITY)
            if line[at : at + 1] == [sequence]:
                del line[at]
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.published = [], 0, 0

    def _reusable(self, sequence: Sequence) -> list[int]:
        """Return the cached pages that a waiting sequence could start from."""
        if self._has_outgrown(sequence):
            sequence.long, sequence.digests = True, []
        return self.pool.find(self._digest(sequence, index) for index in range(self._reusable_pages(sequence)))

    def _reusable_pages(self, sequence: Sequence) -> int:
        if sequence.had_nan or not self._prefix_caching:
            return 0
        # Logits come only from tokens that are computed: the last one, and any that the prompt's scores need.
        tokens = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        return tokens // self.pool.page_tokens

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        digests, size = sequence.digests, self.pool.page_tokens
        while len(digests) <= index:
            start = len(digests) * size
            earlier = digests[-1] if digests else b"L" * sequence.long
            digests.append(
                prefix_hash(earlier, sequence.salts.get(len(digests), b""), sequence.tokens[start : start + size])
            )
        return digests[index]
