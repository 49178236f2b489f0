"""InternLM2's calls: a JSON object in an action that is addressed to a plugin."""

import re
from functools import partial

from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat

_ACTION = "<|action_start|>"
_PLUGIN = "<|plugin|>"
_CLOSE = "<|action_end|>"
_OPEN = _ACTION + _PLUGIN

INTERNLM2 = ToolFormat(
    name="internlm2",
    sign=re.escape(_OPEN),
    read=partial(json_calls.read_tagged, _OPEN, _CLOSE),
    markers=(_ACTION, _PLUGIN, _CLOSE),
    opening=_OPEN,
    before=("\n",),
    between=(_CLOSE, _OPEN, "\n"),
    after=(_CLOSE,),
)
