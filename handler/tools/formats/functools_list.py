"""The calls of Phi-4-mini and FireFunction: a JSON array after the word `functools`."""

import re

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat

_WORD = "functools"  # which only its bracket tells from the name of Python's module


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    yield from cursor.accept(_WORD)
    yield from json_calls.read_calls(cursor, output)


FUNCTOOLS = ToolFormat(
    name="functools",
    sign=re.escape(f"{_WORD}["),
    read=_read,
    markers=(),
    opening=f"{_WORD}[",
    after=("]",),
    templates_garble_calls=True,  # Phi's leaves out the word and the brackets that it asks for
)
