"""Inkling's turns: messages that each begin with their type. A call is a JSON object, after the tool's name."""

import re

from mainstay.handler.tools.blocks import Block, Blocks
from mainstay.handler.tools.readers.named_calls import NAME_ENDS, NamedCall, Word
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_MODEL = "<|message_model|>"
_THINKING = "<|content_thinking|>"
_TEXT = "<|content_text|>"
_INVOKE = "<|content_invoke_tool_json|>"
_END = "<|end_message|>"

_CALL = NamedCall(
    before_name=(Word(ends=NAME_ENDS), _INVOKE, "{", '"name"', ":", '"'),
    name_ends=NAME_ENDS + '"',
    after_name=('"', ",", '"args"', ":"),
    after_arguments=("}",),
)
_BLOCKS = Blocks(
    reasoning=Block("reasoning", (_THINKING,), _END),
    answer=Block("content", (_TEXT,), _END),
    separator=_MODEL,
    markers=(_MODEL, _THINKING, _TEXT, _INVOKE, _END),
)

INKLING = ToolFormat(
    name="inkling",
    sign=re.escape(_INVOKE),
    read=_CALL.read,
    markers=(),
    opening="",
    call=(Placeholder.NAME, _INVOKE, '{"name":', Placeholder.QUOTED_NAME, ',"args":', Placeholder.ARGUMENTS, "}", _END),
    between=(_MODEL,),
    framing=_BLOCKS.framing,
)
