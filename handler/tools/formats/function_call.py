"""A JSON object after a marker, with no closing: the calls of Granite 20B and of GigaChat 3.1."""

import re
from functools import partial

from mainstay.handler.tools import history
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat

_GRANITE_OPEN = "<function_call>"
_GIGACHAT_OPEN = "<|function_call|>"

GRANITE_20B = ToolFormat(
    name="granite-20b",
    sign=_GRANITE_OPEN,
    read=partial(json_calls.read_tagged, _GRANITE_OPEN, ""),
    markers=(_GRANITE_OPEN,),
    opening=_GRANITE_OPEN,
    before=(" ",),
    between=("\n", _GRANITE_OPEN, " "),
)
GIGACHAT = ToolFormat(
    name="gigachat",
    sign=re.escape(_GIGACHAT_OPEN),
    read=partial(json_calls.read_tagged, _GIGACHAT_OPEN, ""),
    markers=(_GIGACHAT_OPEN,),
    opening=_GIGACHAT_OPEN,
    between=(_GIGACHAT_OPEN,),
    rewrites=(history.with_one_call_per_turn,),
)
