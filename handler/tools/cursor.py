"""Lets a parser be written as if it had the whole text. Each question waits until enough has come to answer it.

So no answer depends on where the text was cut, and nor does anything that is built from them.
"""

import re
from collections.abc import Generator
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Scan = Generator[None, None, Result]  # yields when it needs more text

SPACES = " \t\r\n"


@cache
def _any_but(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]*" if characters else ".*", re.DOTALL)


class Cursor:
    """A position in text that is still arriving. What is taken stays unclaimed until `claim` says what it was."""

    def __init__(self) -> None:
        self.ended = False
        self.claimed = 0  # characters, from the start of the text
        self._text = ""
        self._position = 0
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def peek(self) -> Scan[str]:
        """Return the next character, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def sees(self, *options: str) -> Scan[str]:
        """Return the first option that comes next, or "" if none does."""
        for option in options:
            while not self.ended and option != (ahead := self._ahead(option)) and option.startswith(ahead):
                yield
            if self._ahead(option) == option:
                return option
        return ""

    def ends_within(self, option: str) -> Scan[bool]:
        """Tell whether the text ends inside `option`."""
        return not (yield from self.sees(option)) and self.ended and option.startswith(self._ahead(option))

    def accept(self, *options: str) -> Scan[str]:
        """Take and return the first option that comes next, or "" if none does."""
        option = yield from self.sees(*options)
        return self.take(len(option))

    def skip_spaces(self) -> Scan[None]:
        while (yield from self.accept(*SPACES)):
            pass

    def take(self, characters: int) -> str:
        taken = self._text[self._position : self._position + characters]
        self._position += len(taken)
        self._taken.append(taken)
        return taken

    def take_run(self, stop_at: str = "") -> str:
        """Take the next character, and what has already come after it, up to any of `stop_at`."""
        run = _any_but(stop_at).match(self._text, self._position + 1)
        return self.take(run.end() - self._position if run else 0)

    def take_until(self, stop_at: str) -> Scan[str]:
        runs = []
        while (ahead := (yield from self.peek())) and ahead not in stop_at:
            runs.append(self.take_run(stop_at))
        return "".join(runs)

    @property
    def unclaimed(self) -> bool:
        """Whether more than spaces was taken since the last claim."""
        return any(text.strip(SPACES) for text in self._taken)

    def claim(self) -> str:
        """Return all that was taken since the last claim."""
        taken = "".join(self._taken)
        self._taken.clear()
        self.claimed += len(taken)
        return taken

    def _ahead(self, like: str) -> str:
        return self._text[self._position : self._position + len(like)]
