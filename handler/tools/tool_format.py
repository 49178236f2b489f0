"""What describes a tool call format. One layout gives both a format's grammar and its text in a prompt."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.history import CallWriter, Rewrite
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.reasoning import Thinking

if TYPE_CHECKING:
    from mainstay.handler.tools.grammar import AllowedOutput, GrammarBuilder
    from mainstay.handler.tools.parser import ParserConfig


class Placeholder(Enum):
    """A placeholder in the layout of a call."""

    NAME = auto()
    QUOTED_NAME = auto()
    NUMBER = auto()  # of the call
    ARGUMENTS = auto()  # as a JSON object


def object_layout(key: str) -> tuple[str | Placeholder, ...]:
    """Return the layout of a call that is one JSON object, with its arguments under `key`."""
    # Cut as JSON's own tokens are, so that a grammar can follow a call and JSON content side by side.
    return "{", '"name"', ": ", Placeholder.QUOTED_NAME, ", ", f'"{key}"', ": ", Placeholder.ARGUMENTS, "}"


@dataclass(frozen=True, kw_only=True)
class Framing:
    """A turn in which reasoning, content and calls are all messages with headers, so that no part is bare text."""

    markers: tuple[str, ...]  # these also begin other roles' messages, so no caller's text may have them
    reasoning_end: str  # what ends a message of reasoning, and begins the next message
    read: Callable[[Cursor, ParsedOutput, "ParserConfig"], Scan[None]]
    start_rule: Callable[["GrammarBuilder", "AllowedOutput", "ParserConfig"], str]
    # Makes a function that takes the text of each of a turn's tokens, and tells whether it is syntax or reasoning.
    syntax_tracker: Callable[["ParserConfig"], Callable[[str], bool]]
    thinking_after: Callable[[str], Thinking] = lambda prompt: "maybe"  # "no" if the prompt has opened the answer


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """One format: its parser, and its layout, which is `opening`, `before`, the calls with `between`, and `after`.

    The layout has JSON for arguments, since that is what a grammar can hold to a schema. So the parser of a format
    that has another syntax for them takes both.
    """

    name: str
    # A regex that matches in the chat templates of this format, or in the calls that they write. With none, it takes
    # a written call to choose this format.
    sign: str
    read: Callable[[Cursor, ParsedOutput], Scan[object]]
    markers: tuple[str, ...]  # those that may be special tokens, which the parser must still see

    opening: str  # with none, calls can only be the whole output
    other_openings: tuple[str, ...] = ()  # what models write in its place
    before: tuple[str, ...] = ()
    call: tuple[str | Placeholder, ...] = object_layout("arguments")
    between: tuple[str, ...] = (", ",)
    after: tuple[str, ...] = ()
    json_arguments: bool = True  # the layout is the model's own syntax, so its calls can be held to it unasked
    writer: CallWriter | None = None  # where a prompt must show calls in another syntax than the layout's

    rewrites: tuple[Rewrite, ...] = ()  # what its templates need done to a conversation
    templates_garble_calls: bool = False  # they ask for this format but do not keep to it, so `write` takes over
    framing: Framing | None = None
    efforts: Mapping[str, str] = field(default_factory=dict)  # the nearest `reasoning_effort` to each that it lacks

    @property
    def marker(self) -> str:
        return self.opening or self.markers[0]

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, *self.other_openings)

    def spell(self, name: str, arguments: str, number: int = 0) -> list[str]:
        """Return the layout of one call with its placeholders filled in."""
        values = {
            Placeholder.NAME: name,
            Placeholder.QUOTED_NAME: json.dumps(name, ensure_ascii=False),
            Placeholder.NUMBER: str(number),
            Placeholder.ARGUMENTS: arguments,
        }
        return [values[item] if isinstance(item, Placeholder) else item for item in self.call]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Return calls as the model would write them."""
        if self.writer:
            return self.writer(calls)
        written = (
            "".join(self.spell(name, json.dumps(arguments, ensure_ascii=False), number))
            for number, (name, arguments) in enumerate(calls)
        )
        return "".join([self.opening, *self.before, "".join(self.between).join(written), *self.after])
