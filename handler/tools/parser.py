"""Sorts a model's text into reasoning, content and calls as it comes. It is the only parser, for streams or not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.formats import Format
from mainstay.handler.tools.output import Output, Part

THINK, END_THINK = "<think>", "</think>"

Thinking = Literal["no", "maybe", "begun"]


@dataclass(frozen=True)
class ParserConfig:
    """What to look for."""

    thinking: Thinking = "no"
    format: Format | None = None
    schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    one_call: bool = False
    constrained: bool = False  # the text is either marked calls or an answer, in which nothing is a call

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.format.markers if self.format else ()), *((THINK, END_THINK) if self.thinking != "no" else ()))


def thinking_after(prompt: str, prefilled: str | None = None) -> Thinking:
    """A template may open the block for the model, or open and close it to keep the model from thinking."""
    if prefilled is not None:  # the caller has begun the answer
        return "begun" if prefilled.lstrip().startswith(THINK) and END_THINK not in prefilled else "no"
    end = prompt.rstrip()
    return "begun" if end.endswith(THINK) else "no" if end.endswith(END_THINK) else "maybe"


class OutputParser:
    def __init__(self, reading: ParserConfig) -> None:
        self.output = Output(reading.schemas, reading.one_call)
        self._cursor = Cursor()
        self._scan = self._read(reading)

    def add(self, text: str) -> list[Part]:
        self._cursor.feed(text)
        next(self._scan, None)
        return self.output.drain()

    def close(self, natural: bool) -> list[Part]:
        self._cursor.ended, self.output.natural_end = True, natural
        return self.add("")

    def _read(self, reading: ParserConfig) -> Scan[None]:
        cursor, output, format = self._cursor, self.output, reading.format
        if reading.thinking != "no":
            yield from self._read_thought(begun=reading.thinking == "begun")
        if format is None or (reading.constrained and not (yield from cursor.sees(format.marker))):
            output.add("content", cursor.claim())
            while (yield from cursor.peek()):
                cursor.take_run()
                output.add("content", cursor.claim())
            return
        if not format.opening:
            yield from format.read(cursor, output)
        output.say("content", cursor.claim())
        while (yield from cursor.peek()):
            if (yield from cursor.sees(format.opening)):
                yield from format.read(cursor, output)
            else:
                cursor.take_run(format.opening[:1])
            output.say("content", cursor.claim())
        output.settle_spaces(keep=not output.begun)

    def _read_thought(self, begun: bool) -> Scan[None]:
        cursor = self._cursor
        yield from cursor.skip_spaces()
        if (yield from cursor.accept(THINK)):
            yield from cursor.skip_spaces()
            cursor.claim()
        elif begun:
            self.output.say("reasoning", cursor.claim().lstrip("\n"))
        else:
            return
        while (yield from cursor.peek()) and not (yield from cursor.accept(END_THINK)):
            cursor.take_run("<")
            self.output.say("reasoning", cursor.claim())
        self.output.settle_spaces(keep=False)
        yield from cursor.accept("\n\n", "\n")
        cursor.claim()
