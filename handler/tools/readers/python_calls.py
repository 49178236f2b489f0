"""Parses and writes a Python list of calls with keyword arguments. They are parsed, never evaluated."""

from collections.abc import Sequence
from typing import Any

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.readers.literals import Literals
from mainstay.handler.tools.readers.named_calls import NAME_ENDS, NamedCall
from mainstay.handler.tools.readers.value_types import quoted

_ARGUMENTS = Literals(opening="(", assignment="=", quotes=('"""', "'''", '"', "'"))
_PYTHON_CALL = NamedCall(name_ends=NAME_ENDS + "(", read_arguments=_ARGUMENTS.read)


def read_call(cursor: Cursor, output: ParsedOutput) -> Scan[bool]:
    """Read one call of the list: in Python, or as the JSON object that a grammar has written."""
    if (yield from cursor.sees("{")):
        return (yield from json_calls.read_object(cursor, output, needs_arguments=True))
    return (yield from _PYTHON_CALL.read(cursor, output))


def write(calls: Sequence[tuple[str, Any]]) -> str:
    def keywords(arguments: dict[str, Any]) -> str:
        return ", ".join(
            f"{key}={quoted(value) if isinstance(value, str) else value}" for key, value in arguments.items()
        )

    listed = ", ".join(f"{name}({keywords(arguments)})" for name, arguments in calls)
    return f"[{listed}]"
