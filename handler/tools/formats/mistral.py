"""Mistral's calls, after `[TOOL_CALLS]`: a name and its arguments, or before tokenizer v11 a JSON array."""

import re
from dataclasses import replace

from mainstay.handler.tools import history
from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.readers.named_calls import NAME_ENDS
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_TOOL_CALLS = "[TOOL_CALLS]"
_ARGS = "[ARGS]"
_CALL_ID = "[CALL_ID]"


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    yield from cursor.accept(_TOOL_CALLS)
    yield from cursor.skip_spaces()
    if (yield from cursor.sees("[", "{")):
        yield from json_calls.read_calls(cursor, output)
        return
    name = yield from cursor.take_until(NAME_ENDS)
    if (yield from cursor.accept(_CALL_ID)):
        yield from cursor.take_until(NAME_ENDS)
    yield from cursor.accept(_ARGS)
    yield from cursor.skip_spaces()
    if name in output.schemas:
        yield from json_calls.read_arguments(cursor, output, name)


MISTRAL_ARRAY = ToolFormat(
    name="mistral-array",
    sign=re.escape(_TOOL_CALLS),
    read=_read,
    markers=(_TOOL_CALLS, _ARGS, _CALL_ID),
    opening=_TOOL_CALLS,
    before=("[",),
    after=("]",),
    rewrites=(history.with_short_ids,),
)
MISTRAL = replace(
    MISTRAL_ARRAY,
    name="mistral",
    sign=re.escape(_ARGS),
    before=(),
    call=(Placeholder.NAME, _ARGS, Placeholder.ARGUMENTS),
    between=(_TOOL_CALLS,),
    after=(),
)
