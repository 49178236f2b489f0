"""Solar Open's turns: messages of reasoning, content or calls. The model gives each call an id, which is not kept."""

import re

from mainstay.handler.tools.blocks import Block, Blocks
from mainstay.handler.tools.readers.named_calls import NAME_ENDS, NamedCall, Section, Word
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_BEGIN = "<|begin|>"
_THINK = "<|think|>"
_CONTENT = "<|content|>"
_END = "<|end|>"
_OPEN = "<|tool_calls|>"
_CALL = "<|tool_call:begin|>"
_NAME = "<|tool_call:name|>"
_ARGUMENTS = "<|tool_call:args|>"
_END_CALL = "<|tool_call:end|>"

_NAMED_CALL = NamedCall(
    before_name=(_CALL, Word(ends=NAME_ENDS), _NAME), after_name=(_ARGUMENTS,), after_arguments=(_END_CALL,)
)
_BLOCKS = Blocks(
    reasoning=Block("reasoning", (_THINK,), _END),
    answer=Block("content", (_CONTENT,), _END),
    separator=f"{_BEGIN}assistant",
    markers=(_BEGIN, _THINK, _CONTENT, _END, _OPEN, _CALL, _NAME, _ARGUMENTS, _END_CALL),
)

SOLAR = ToolFormat(
    name="solar",
    sign=re.escape(_NAME),
    read=Section(_OPEN, _NAMED_CALL, _END).read,
    markers=(),
    opening="",
    before=(_OPEN,),
    call=(_CALL, Placeholder.NUMBER, _NAME, Placeholder.NAME, _ARGUMENTS, Placeholder.ARGUMENTS, _END_CALL),
    between=(),
    framing=_BLOCKS.framing,
)
