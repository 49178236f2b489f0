"""Muse's turns: messages that each name a recipient, which is `self` for reasoning and a tool's name for a call."""

from mainstay.handler.tools.blocks import Block, Blocks
from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers.named_calls import NAME_ENDS, NamedCall, Section
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_START = "<|start|>"
_MESSAGE = "<|message|>"
_END = "<|eom|>"
_TO = " to="
_OPEN = "<atem:function_calls>"
_CLOSE = "</atem:function_calls>"
_INVOKE = '<atem:invoke name="'
_END_INVOKE = "</atem:invoke>"

_PARAMETERS = ParameterTags(
    key_opening='<atem:parameter name="',
    key_closing='">',
    value_closing="</atem:parameter>",
    call_closings=(_END_INVOKE, _CLOSE),
)
_CALL = NamedCall(
    before_name=(_INVOKE,),
    name_pattern='(.*)"',
    after_name=(">",),
    read_arguments=_PARAMETERS.read,
    after_arguments=(_END_INVOKE,),
)
_BLOCKS = Blocks(
    reasoning=Block("reasoning", (_TO, "self", _MESSAGE), _END),
    answer=Block("content", (_TO, "user", _MESSAGE), _END),
    other_contents=(Block("content", (_TO, "commentary", _MESSAGE), _END), Block("content", (_MESSAGE,), _END)),
    separator=f"{_START}assistant",
    markers=(_START, _MESSAGE, _END),
)


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    if (yield from cursor.accept(_TO.lstrip())):
        yield from cursor.take_until(NAME_ENDS)
        if (yield from cursor.accept(_MESSAGE)) and (yield from cursor.sees(_OPEN)):
            yield from Section(_OPEN, _CALL, _CLOSE).read(cursor, output)


MUSE = ToolFormat(
    name="muse",
    sign=_OPEN,
    read=_read,
    json_arguments=False,
    markers=(),
    opening="",
    call=(
        _TO,
        Placeholder.NAME,
        f"{_MESSAGE}{_OPEN}\n{_INVOKE}",
        Placeholder.NAME,
        '">\n',
        Placeholder.ARGUMENTS,
        f"\n{_END_INVOKE}\n{_CLOSE}",
    ),
    between=(_END, _BLOCKS.separator),
    framing=_BLOCKS.framing,
)
