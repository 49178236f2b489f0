"""The calls of Granite 20B: a JSON object after `<function_call>`, with no closing."""

from functools import partial

from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat

_OPEN = "<function_call>"

GRANITE_20B = ToolFormat(
    name="granite-20b",
    sign=_OPEN,
    read=partial(json_calls.read_tagged, _OPEN, ""),
    markers=(_OPEN,),
    opening=_OPEN,
    before=(" ",),
    between=("\n", _OPEN, " "),
)
