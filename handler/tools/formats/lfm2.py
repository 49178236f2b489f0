"""LFM2's calls: a Python list of calls with keyword arguments, or of JSON objects. They are parsed, never evaluated."""

from collections.abc import Sequence
from typing import Any

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.readers.literals import Literals
from mainstay.handler.tools.readers.named_calls import NAME_ENDS, NamedCall
from mainstay.handler.tools.readers.value_types import quoted
from mainstay.handler.tools.tool_format import ToolFormat

_OPEN = "<|tool_call_start|>"
_CLOSE = "<|tool_call_end|>"

_ARGUMENTS = Literals(opening="(", assignment="=", quotes=('"""', "'''", '"', "'"))
_PYTHON_CALL = NamedCall(name_ends=NAME_ENDS + "(", read_arguments=_ARGUMENTS.read)


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    yield from cursor.accept(_OPEN)
    if (yield from json_calls.read_calls(cursor, output, _read_call)):
        yield from json_calls.close(cursor, _CLOSE)


def _read_call(cursor: Cursor, output: ParsedOutput) -> Scan[bool]:
    if (yield from cursor.sees("{")):
        return (yield from json_calls.read_object(cursor, output))
    return (yield from _PYTHON_CALL.read(cursor, output))


def _write(calls: Sequence[tuple[str, Any]]) -> str:
    def keywords(arguments: dict[str, Any]) -> str:
        return ", ".join(
            f"{key}={quoted(value) if isinstance(value, str) else value}" for key, value in arguments.items()
        )

    listed = ", ".join(f"{name}({keywords(arguments)})" for name, arguments in calls)
    return f"{_OPEN}[{listed}]{_CLOSE}"


LFM2 = ToolFormat(
    name="lfm2",
    sign=r"<\|tool_call_start\|>|List of tools: (\[|<\|tool_list_start\|>)",
    read=_read,
    markers=(_OPEN, _CLOSE),
    opening=_OPEN,
    before=("[",),
    after=("]", _CLOSE),
    writer=_write,
)
