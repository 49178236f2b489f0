"""Llama 3's calls: JSON objects that are the whole output."""

from mainstay.handler.tools import history
from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat, object_layout

_PYTHON_TAG = "<|python_tag|>"


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    """Read the calls. They need no marker, so an object with a name and no arguments is just content."""
    yield from cursor.skip_spaces()
    yield from cursor.accept(_PYTHON_TAG)
    yield from cursor.skip_spaces()
    while (yield from json_calls.read_object(cursor, output, needs_arguments=True)):
        yield from json_calls.close(cursor, ";")
        yield from cursor.skip_spaces()


LLAMA_3 = ToolFormat(
    name="llama3",
    sign="ipython",
    read=_read,
    markers=(_PYTHON_TAG,),
    opening="",
    call=object_layout("parameters"),
    between=("; ",),
    rewrites=(history.with_one_call_per_turn,),
)
