"""Nemotron Nano 2's calls: a JSON array between `<TOOLCALL>` tags."""

from functools import partial

from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat

_OPEN = "<TOOLCALL>"
_CLOSE = "</TOOLCALL>"

NEMOTRON = ToolFormat(
    name="nemotron",
    sign=_OPEN,
    read=partial(json_calls.read_tagged, _OPEN, _CLOSE),
    markers=(_OPEN, _CLOSE),
    opening=_OPEN,
    before=("[",),
    after=("]", _CLOSE),
)
