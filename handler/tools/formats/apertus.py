"""Apertus's calls: an array of objects, each with a tool's name as its one key."""

import re

from mainstay.handler.tools.readers.named_calls import NAME_ENDS, NamedCall, Section
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = "<|tools_prefix|>"
_CLOSE = "<|tools_suffix|>"

_CALL = NamedCall(before_name=("{", '"'), name_ends=NAME_ENDS + '"', after_name=('"', ":"), after_arguments=("}",))

APERTUS = ToolFormat(
    name="apertus",
    sign=re.escape(_OPEN),
    read=Section(_OPEN, _CALL, _CLOSE, is_array=True).read,
    markers=(_OPEN, _CLOSE),
    opening=_OPEN,
    before=("[",),
    call=("{", Placeholder.QUOTED_NAME, ": ", Placeholder.ARGUMENTS, "}"),
    after=("]", _CLOSE),
)
