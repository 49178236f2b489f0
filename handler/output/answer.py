"""Tells a turn's answer from its reasoning, ahead of the parser, since stop strings apply only to the answer."""

from typing import NamedTuple

from mainstay.handler.tools.cursor import Cursor
from mainstay.handler.tools.output import ParsedOutput, join_parts
from mainstay.handler.tools.parser import ParserConfig, read_reasoning


class Stretch(NamedTuple):
    """Some of a turn's text. What is no answer is reasoning, or the markers and headers around either."""

    text: str
    is_answer: bool


class AnswerFinder:
    """Reads the reasoning as the parser will, and holds back text for as long as it could be either."""

    def __init__(self, config: ParserConfig) -> None:
        self._is_no_answer = config.framing.syntax_tracker(config) if config.framing else None
        self._cursor = Cursor()
        self._output = ParsedOutput(schemas={}, one_call=False)
        self._scan = read_reasoning(self._cursor, self._output, config)
        self._reasoning_ended = False
        self._undecided = ""

    def add(self, text: str) -> list[Stretch]:
        """Take a token's text, and return all that can now be told apart."""
        if self._is_no_answer:
            return [Stretch(text, not self._is_no_answer(text))] if text else []
        if self._reasoning_ended:
            return [Stretch(text, True)]
        self._undecided += text
        self._cursor.feed(text)
        claimed_before = self._cursor.claimed
        self._reasoning_ended = next(self._scan, True) is True
        claimed = self._take(self._cursor.claimed - claimed_before)
        # Some formats put the answer between tags, so it is read together with the reasoning.
        answer = join_parts(self._output.drain()).content
        before, answer, after = claimed.rpartition(answer) if answer else (claimed, "", "")
        rest = self._take(len(self._undecided)) if self._reasoning_ended else ""
        stretches = [Stretch(before, False), Stretch(answer, True), Stretch(after, False), Stretch(rest, True)]
        return [stretch for stretch in stretches if stretch.text]

    def close(self) -> list[Stretch]:
        """End the text, and return what was held back."""
        self._cursor.ended = True
        return self.add("")

    def _take(self, characters: int) -> str:
        taken = self._undecided[:characters]
        self._undecided = self._undecided[characters:]
        return taken
