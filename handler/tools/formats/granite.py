"""Granite 3's calls: a JSON array after `<|tool_call|>`, which Granite 3.1 may spell as `<tool_call>`."""

import re

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.formats import hermes
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat

_OPEN = "<|tool_call|>"


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    if (yield from cursor.accept(_OPEN)):
        yield from json_calls.read_calls(cursor, output)
    else:
        yield from hermes.HERMES.read(cursor, output)


GRANITE = ToolFormat(
    name="granite",
    sign=re.escape(_OPEN),
    read=_read,
    markers=(_OPEN, *hermes.HERMES.markers),
    opening=_OPEN,
    other_openings=(hermes.OPEN,),
    before=("[",),
    after=("]",),
)
