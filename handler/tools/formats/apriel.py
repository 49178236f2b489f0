"""JSON objects between `<tool_calls>` tags: an array from Apriel and Hunyuan A13B, and lines from MiniMax M1."""

from dataclasses import replace

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.reasoning import APRIEL as APRIEL_REASONING
from mainstay.handler.tools.reasoning import HUNYUAN as HUNYUAN_REASONING
from mainstay.handler.tools.tool_format import ToolFormat

_OPEN = "<tool_calls>"
_CLOSE = "</tool_calls>"
# The calls stand inside the answer's tags.
_ANSWER_CLOSINGS = [format.answer_tags[1] for format in (APRIEL_REASONING, HUNYUAN_REASONING) if format.answer_tags]


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    yield from cursor.accept(_OPEN)
    while (yield from json_calls.read_calls(cursor, output)) and not cursor.unclaimed:
        yield from cursor.skip_spaces()
        if not (yield from cursor.sees("{")):
            for closing in (_CLOSE, *_ANSWER_CLOSINGS):
                yield from json_calls.close(cursor, closing)
            return


APRIEL = ToolFormat(
    name="apriel",
    sign=rf"{_OPEN}\s*\[",
    read=_read,
    markers=(_OPEN, _CLOSE),
    opening=_OPEN,
    before=("[",),
    after=("]", _CLOSE),
)
MINIMAX_M1 = replace(
    APRIEL, name="minimax-m1", sign=rf"{_OPEN}\s*\{{", before=("\n",), between=("\n",), after=("\n", _CLOSE)
)
