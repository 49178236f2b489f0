"""Parses tool calls in which the tool's name stands between marks, ahead of the arguments."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.readers.json_calls import close

NAME_ENDS = "[{<>" + SPACES  # no tool's name has one of these


class Word(NamedTuple):
    """Among a call's marks, a text that the model chooses and that is of no use, such as an id."""

    ends: str


@dataclass(frozen=True, kw_only=True)
class NamedCall:
    """The marks of one call, in order. Any spaces may stand between them."""

    before_name: tuple[str | Word, ...] = ()
    name_pattern: str = "(.*)"  # of the word that has the name in it
    name_ends: str = NAME_ENDS
    after_name: tuple[str | Word, ...] = ()
    # Given the name, it begins the call if arguments come next, and returns whether they ended.
    read_arguments: Callable[[Cursor, ParsedOutput, str], Scan[bool]] = json_calls.read_arguments
    after_arguments: tuple[str, ...] = ()

    def read(self, cursor: Cursor, output: ParsedOutput) -> Scan[bool]:
        """Read one call, and return whether it was whole. Its closing marks may be missing."""
        if not (yield from _accept_all(cursor, self.before_name)):
            return False
        word = yield from cursor.take_until(self.name_ends)
        match = re.fullmatch(self.name_pattern, word)
        if not match or match[1] not in output.schemas:
            return False
        if not (yield from _accept_all(cursor, self.after_name)):
            return False
        if not (yield from self.read_arguments(cursor, output, match[1])):
            return False
        for mark in self.after_arguments:
            yield from close(cursor, mark)
        return True


@dataclass(frozen=True)
class Section:
    """Any number of calls between two marks."""

    opening: str
    call: NamedCall
    closing: str
    is_array: bool = False  # the calls are in square brackets, with commas between them

    def read(self, cursor: Cursor, output: ParsedOutput) -> Scan[None]:
        if not (yield from _accept_all(cursor, (self.opening, "[") if self.is_array else (self.opening,))):
            return
        while (yield from self.call.read(cursor, output)):
            if self.is_array and not (yield from close(cursor, ",")):
                yield from close(cursor, "]")
                break
        yield from close(cursor, self.closing)


def _accept_all(cursor: Cursor, marks: tuple[str | Word, ...]) -> Scan[bool]:
    """Take the marks and the spaces around them. Return whether all were there."""
    yield from cursor.skip_spaces()
    for mark in marks:
        if isinstance(mark, Word):
            yield from cursor.take_until(mark.ends)
        elif not (yield from cursor.accept(mark)):
            return False
        yield from cursor.skip_spaces()
    return True
