"""Keeps a sequence from the scheduler until all that it needs has been made ready, off the step loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from mainstay.engine.core.sequence import GrammarMatcher, Sequence
from mainstay.engine.protocol.messages import Failure, Submit


class PreparationFailed(Exception):
    """A sequence cannot run. It fails alone, with this message of one line."""

    def failure(self, ticket: int) -> Failure:
        return Failure(ticket, str(self))


class Preparer(ABC):
    """Makes one kind of thing ready, such as a grammar. The step loop calls it, so nothing here may block."""

    @abstractmethod
    def begin(self, sequence: Sequence) -> bool:
        """Start on a new sequence, and return whether it needs anything."""

    def update(self) -> None:  # noqa: B027
        """Do whatever concerns all waiting sequences. It is called before they are asked after."""

    @abstractmethod
    def is_ready(self, sequence: Sequence) -> bool:
        """Return whether a sequence has what it needs, or raise `PreparationFailed`. One yes is final."""

    @abstractmethod
    def end(self, sequence: Sequence) -> None:
        """Let go of what a sequence has or waits for. It is called for each that leaves the engine."""


class Grammars(Preparer):
    """Has each request's grammar compiled, on another thread."""

    def __init__(self, compile_grammar: Callable[[Submit], Future[GrammarMatcher]] | None) -> None:
        self.compile = compile_grammar
        self._jobs: dict[Sequence, Future[GrammarMatcher]] = {}

    def begin(self, sequence: Sequence) -> bool:
        if sequence.request.grammar and self.compile:
            self._jobs[sequence] = self.compile(sequence.request)
        return sequence in self._jobs

    def is_ready(self, sequence: Sequence) -> bool:
        is_done = self._jobs[sequence].done()
        if is_done:
            sequence.grammar = self._jobs.pop(sequence).result()
        return is_done

    def end(self, sequence: Sequence) -> None:
        if job := self._jobs.pop(sequence, None):
            job.cancel()


class Preparations:
    """The sequences that wait for any preparer, in the order of their arrival."""

    def __init__(self, preparers: Iterable[Preparer]) -> None:
        self.waiting: dict[Sequence, list[Preparer]] = {}
        self._preparers = list(preparers)

    def begin(self, sequence: Sequence) -> bool:
        """Return whether a new sequence has to wait."""
        if needed := [preparer for preparer in self._preparers if preparer.begin(sequence)]:
            self.waiting[sequence] = needed
        return bool(needed)

    def take_finished(self) -> list[tuple[Sequence, PreparationFailed | None]]:
        """Return the sequences that wait no longer, each with its failure if it has one."""
        if not self.waiting:
            return []
        for preparer in self._preparers:
            preparer.update()
        finished: list[tuple[Sequence, PreparationFailed | None]] = []
        for sequence, needed in self.waiting.items():
            try:
                needed[:] = [preparer for preparer in needed if not preparer.is_ready(sequence)]
            except PreparationFailed as failure:
                finished.append((sequence, failure))
            else:
                if not needed:
                    finished.append((sequence, None))
        for sequence, _ in finished:
            del self.waiting[sequence]
        return finished

    def end(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        for preparer in self._preparers:
            preparer.end(sequence)
