"""The ways in which models write calls. One layout gives both the grammar of a format and its text in a prompt."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from mainstay.handler.tools import json_calls, qwen_coder
from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.json_calls import ARGS, CALL_ID, CLOSE, OPEN, PYTHON_TAG, TOOL_CALLS
from mainstay.handler.tools.output import Output


class Slot(Enum):
    NAME = auto()
    QUOTED_NAME = auto()
    ARGUMENTS = auto()


def _object(key: str) -> tuple[str | Slot, ...]:
    # Cut as JSON's own tokens are, so that a grammar can follow a call and an answer in JSON side by side.
    return "{", '"name"', ": ", Slot.QUOTED_NAME, ", ", f'"{key}"', ": ", Slot.ARGUMENTS, "}"


@dataclass(frozen=True)
class Format:
    read: Callable[[Cursor, Output], Scan[None]]
    opening: str  # with none, calls can only be the whole answer
    markers: tuple[str, ...]  # those that may be special tokens, which the reader must still see
    before: tuple[str, ...] = ()
    call: tuple[str | Slot, ...] = _object("arguments")
    between: tuple[str, ...] = (", ",)
    after: tuple[str, ...] = ()
    short_ids: bool = False  # its templates take only ids of 9 letters or digits
    one_call_a_turn: bool = False

    @property
    def marker(self) -> str:
        return self.opening or self.markers[0]

    def spell(self, name: str, arguments: str) -> list[str]:
        slots = {Slot.NAME: name, Slot.QUOTED_NAME: json.dumps(name, ensure_ascii=False), Slot.ARGUMENTS: arguments}
        return [slots[each] if isinstance(each, Slot) else each for each in self.call]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = ("".join(self.spell(name, json.dumps(given, ensure_ascii=False))) for name, given in calls)
        return "".join([self.opening, *self.before, "".join(self.between).join(written), *self.after])


_HERMES = Format(
    json_calls.read_tagged, OPEN, (OPEN, CLOSE), ("\n",), between=("\n", CLOSE, "\n", OPEN, "\n"), after=("\n", CLOSE)
)
_MISTRAL = Format(json_calls.read_mistral, TOOL_CALLS, (TOOL_CALLS, ARGS, CALL_ID), short_ids=True)

FORMATS = {
    "hermes": _HERMES,
    "smollm2": Format(json_calls.read_tagged, OPEN, (OPEN, CLOSE), ("[",), after=("]", CLOSE)),
    "qwen3-coder": replace(_HERMES, read=qwen_coder.read),
    "mistral": replace(_MISTRAL, call=(Slot.NAME, ARGS, Slot.ARGUMENTS), between=(TOOL_CALLS,)),
    "mistral-array": replace(_MISTRAL, before=("[",), after=("]",)),
    "llama3": Format(
        json_calls.read_llama, "", (PYTHON_TAG,), call=_object("parameters"), between=("; ",), one_call_a_turn=True
    ),
}
# For a model that is told of tools by our own prompt.
PROMPTED = "smollm2"


def format_of(template: str) -> str | None:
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
