"""The reasoning parser and tool parser, for streamed and unstreamed replies alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.formats import ToolFormat
from mainstay.handler.tools.output import ParsedOutput, Part

THINK = "<think>"
END_THINK = "</think>"

# Whether the output has a reasoning block: never, if the model opens one, or one that the prompt has opened.
Thinking = Literal["no", "maybe", "begun"]


@dataclass(frozen=True)
class ParserConfig:
    """What to look for in one request's output. With no `format`, nothing is a tool call."""

    thinking: Thinking = "no"
    format: ToolFormat | None = None
    schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    one_call: bool = False
    constrained: bool = False  # the text is either marked calls or constrained content, in which nothing is a call

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that the parser must see, even where they are special tokens."""
        markers = self.format.markers if self.format else ()
        return markers if self.thinking == "no" else (*markers, THINK, END_THINK)


def thinking_after(prompt: str, prefilled: str | None = None) -> Thinking:
    """Return where a prompt leaves reasoning. A template may open the block, or also close it to prevent any."""
    if prefilled is not None:  # the caller has begun the assistant's turn
        return "begun" if prefilled.lstrip().startswith(THINK) and END_THINK not in prefilled else "no"
    end = prompt.rstrip()
    if end.endswith(THINK):
        return "begun"
    return "no" if end.endswith(END_THINK) else "maybe"


class OutputParser:
    """Splits a model's text into reasoning, content and tool calls as it comes."""

    def __init__(self, config: ParserConfig) -> None:
        self.output = ParsedOutput(config.schemas, config.one_call)
        self._cursor = Cursor()
        self._scan = self._read(config)

    def add(self, text: str) -> list[Part]:
        self._cursor.feed(text)
        next(self._scan, None)
        return self.output.drain()

    def close(self, natural: bool) -> list[Part]:
        """End the text, and return its last parts. `natural` says that the model ended it."""
        self._cursor.ended = True
        self.output.natural_end = natural
        return self.add("")

    def _read(self, config: ParserConfig) -> Scan[None]:
        cursor = self._cursor
        output = self.output
        format = config.format
        if config.thinking != "no":
            yield from self._read_reasoning(begun=config.thinking == "begun")
        if format is None or (config.constrained and not (yield from cursor.sees(format.marker))):
            output.add("content", cursor.claim())
            while (yield from cursor.peek()):
                cursor.take_run()
                output.add("content", cursor.claim())
            return
        if not format.opening:
            yield from format.read(cursor, output)
        output.add_holding_spaces("content", cursor.claim())
        while (yield from cursor.peek()):
            if (yield from cursor.sees(format.opening)):
                yield from format.read(cursor, output)
            else:
                cursor.take_run(format.opening[:1])
            output.add_holding_spaces("content", cursor.claim())
        output.release_spaces(keep=not output.calls_begun)

    def _read_reasoning(self, begun: bool) -> Scan[None]:
        cursor = self._cursor
        yield from cursor.skip_spaces()
        if (yield from cursor.accept(THINK)):
            yield from cursor.skip_spaces()
            cursor.claim()
        elif begun:
            self.output.add_holding_spaces("reasoning", cursor.claim().lstrip("\n"))
        else:
            return
        while (yield from cursor.peek()) and not (yield from cursor.accept(END_THINK)):
            cursor.take_run("<")
            self.output.add_holding_spaces("reasoning", cursor.claim())
        self.output.release_spaces(keep=False)
        yield from cursor.accept("\n\n", "\n")
        cursor.claim()
