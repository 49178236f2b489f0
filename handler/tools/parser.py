"""The reasoning parser and tool parser, for streamed and unstreamed replies alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput, Part
from mainstay.handler.tools.reasoning import THINK, ReasoningFormat, Thinking
from mainstay.handler.tools.tool_format import Framing, ToolFormat


@dataclass(frozen=True)
class ParserConfig:
    """What to look for in one request's output. With no `format`, nothing is a tool call."""

    thinking: Thinking = "no"
    format: ToolFormat | None = None
    schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    one_call: bool = False
    constrained: bool = False  # the text is either marked calls or constrained content, in which nothing is a call
    reasoning: ReasoningFormat = THINK
    framing: Framing | None = None  # the model's, which its output has even where it can call no tool

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that the parser must see, even where they are special tokens."""
        if self.framing:
            return self.framing.markers
        markers = self.format.markers if self.format else ()
        return markers if self.thinking == "no" else (*markers, *self.reasoning.markers)


class OutputParser:
    """Splits a model's text into reasoning, content and tool calls as it comes."""

    def __init__(self, config: ParserConfig) -> None:
        self.output = ParsedOutput(config.schemas, config.one_call)
        self._cursor = Cursor()
        read_turn = config.framing.read if config.framing else _read_turn
        self._scan = read_turn(self._cursor, self.output, config)

    @property
    def parsed_characters(self) -> int:
        """How much of the text has been made into parts, or passed over as syntax."""
        return self._cursor.claimed

    def add(self, text: str) -> list[Part]:
        self._cursor.feed(text)
        next(self._scan, None)
        return self.output.drain()

    def close(self, natural: bool) -> list[Part]:
        """End the text, and return its last parts. `natural` says that the model ended it."""
        self._cursor.ended = True
        self.output.natural_end = natural
        return self.add("")


def read_rest_as_content(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    output.add("content", cursor.claim())
    while (yield from cursor.peek()):
        cursor.take_run()
        output.add("content", cursor.claim())


def read_reasoning(cursor: Cursor, output: ParsedOutput, config: ParserConfig) -> Scan[None]:
    """Read any reasoning at the start of a turn, and an answer that its format puts between tags."""
    if config.thinking != "no":
        has_reasoned = yield from config.reasoning.read(cursor, output, config.thinking)
        if has_reasoned and not config.constrained:
            yield from config.reasoning.read_tagged_answer(cursor, output)


def _read_turn(cursor: Cursor, output: ParsedOutput, config: ParserConfig) -> Scan[None]:
    """Read any reasoning, and then text with calls in it."""
    format = config.format
    yield from read_reasoning(cursor, output, config)
    if format is None or (config.constrained and not (yield from cursor.sees(format.marker))):
        yield from read_rest_as_content(cursor, output)
        return
    if not format.opening:
        yield from format.read(cursor, output)
    output.add_holding_spaces("content", cursor.claim())
    first_characters = "".join(opening[:1] for opening in format.openings)
    while (yield from cursor.peek()):
        if (yield from cursor.sees(*format.openings)):
            yield from format.read(cursor, output)
        else:
            cursor.take_run(first_characters)
        output.add_holding_spaces("content", cursor.claim())
    output.release_spaces(keep=not output.calls_begun)
