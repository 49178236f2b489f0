"""The formats in which models write tool calls. One layout gives both a format's grammar and its text in a prompt."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from mainstay.handler.tools import json_calls, qwen_coder
from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.json_calls import ARGS, CALL_ID, CLOSE, OPEN, PYTHON_TAG, TOOL_CALLS
from mainstay.handler.tools.output import ParsedOutput


class Placeholder(Enum):
    """A placeholder in the layout of a call."""

    NAME = auto()
    QUOTED_NAME = auto()
    ARGUMENTS = auto()


def _object(key: str) -> tuple[str | Placeholder, ...]:
    # Cut as JSON's own tokens are, so that a grammar can follow a call and JSON content side by side.
    return "{", '"name"', ": ", Placeholder.QUOTED_NAME, ", ", f'"{key}"', ": ", Placeholder.ARGUMENTS, "}"


@dataclass(frozen=True)
class ToolFormat:
    """One format: its parser, and its layout, which is `opening`, `before`, the calls with `between`, and `after`."""

    read: Callable[[Cursor, ParsedOutput], Scan[None]]
    opening: str  # with none, calls can only be the whole output
    markers: tuple[str, ...]  # those that may be special tokens, which the parser must still see
    before: tuple[str, ...] = ()
    call: tuple[str | Placeholder, ...] = _object("arguments")
    between: tuple[str, ...] = (", ",)
    after: tuple[str, ...] = ()
    short_ids: bool = False  # its templates take only ids of 9 letters or digits
    one_call_per_turn: bool = False

    @property
    def marker(self) -> str:
        return self.opening or self.markers[0]

    def spell(self, name: str, arguments: str) -> list[str]:
        """Return the layout of one call with its placeholders filled in."""
        values = {
            Placeholder.NAME: name,
            Placeholder.QUOTED_NAME: json.dumps(name, ensure_ascii=False),
            Placeholder.ARGUMENTS: arguments,
        }
        return [values[item] if isinstance(item, Placeholder) else item for item in self.call]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Return calls as the model would write them."""
        written = ("".join(self.spell(name, json.dumps(arguments, ensure_ascii=False))) for name, arguments in calls)
        return "".join([self.opening, *self.before, "".join(self.between).join(written), *self.after])


_HERMES = ToolFormat(
    json_calls.read_tagged,
    opening=OPEN,
    markers=(OPEN, CLOSE),
    before=("\n",),
    between=("\n", CLOSE, "\n", OPEN, "\n"),
    after=("\n", CLOSE),
)
_MISTRAL = ToolFormat(json_calls.read_mistral, opening=TOOL_CALLS, markers=(TOOL_CALLS, ARGS, CALL_ID), short_ids=True)

FORMATS = {
    "hermes": _HERMES,
    "smollm2": ToolFormat(
        json_calls.read_tagged, opening=OPEN, markers=(OPEN, CLOSE), before=("[",), after=("]", CLOSE)
    ),
    "qwen3-coder": replace(_HERMES, read=qwen_coder.read),
    "mistral": replace(_MISTRAL, call=(Placeholder.NAME, ARGS, Placeholder.ARGUMENTS), between=(TOOL_CALLS,)),
    "mistral-array": replace(_MISTRAL, before=("[",), after=("]",)),
    "llama3": ToolFormat(
        json_calls.read_llama,
        opening="",
        markers=(PYTHON_TAG,),
        call=_object("parameters"),
        between=("; ",),
        one_call_per_turn=True,
    ),
}
# For a model that is told of tools by our own prompt.
FALLBACK_FORMAT = "smollm2"


def detect_format(template: str) -> str | None:
    """Return the name of the format that a chat template writes calls in."""
    for name, signs in (
        ("qwen3-coder", (OPEN, qwen_coder.FUNCTION)),
        ("hermes", (OPEN,)),
        ("mistral", (TOOL_CALLS, ARGS)),
        ("mistral-array", (TOOL_CALLS,)),
        ("llama3", ("ipython", "parameters")),
    ):
        if all(sign in template for sign in signs):
            return name
    return None
