"""LFM2's calls: a Python list of calls with keyword arguments, or of JSON objects. They are parsed, never evaluated."""

from collections.abc import Sequence
from typing import Any

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls, python_calls
from mainstay.handler.tools.tool_format import ToolFormat

_OPEN = "<|tool_call_start|>"
_CLOSE = "<|tool_call_end|>"


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    yield from cursor.accept(_OPEN)
    if (yield from json_calls.read_calls(cursor, output, python_calls.read_call)):
        yield from json_calls.close(cursor, _CLOSE)


def _write(calls: Sequence[tuple[str, Any]]) -> str:
    return f"{_OPEN}{python_calls.write(calls)}{_CLOSE}"


LFM2 = ToolFormat(
    name="lfm2",
    sign=r"<\|tool_call_start\|>|List of tools: (\[|<\|tool_list_start\|>)",
    read=_read,
    json_arguments=False,
    markers=(_OPEN, _CLOSE),
    opening=_OPEN,
    before=("[",),
    after=("]", _CLOSE),
    writer=_write,
)
