"""GigaChat 3.1's calls: a JSON object after `<|function_call|>`, one in a turn."""

import re
from functools import partial

from mainstay.handler.tools import history
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat

_OPEN = "<|function_call|>"

GIGACHAT = ToolFormat(
    name="gigachat",
    sign=re.escape(_OPEN),
    read=partial(json_calls.read_tagged, _OPEN, ""),
    markers=(_OPEN,),
    opening=_OPEN,
    between=(_OPEN,),
    rewrites=(history.with_one_call_per_turn,),
)
