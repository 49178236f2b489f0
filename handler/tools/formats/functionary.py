"""Functionary's calls. 3.1 has JSON in `<function=NAME>` tags. In 3.2 each part of a turn names its recipient."""

from mainstay.handler.tools.blocks import Block, Blocks
from mainstay.handler.tools.readers.named_calls import NamedCall
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = "<function="
_CLOSE = "</function>"
_NEXT_RECIPIENT = ">>>"  # the prompt has the first

FUNCTIONARY_V3_1 = ToolFormat(
    name="functionary-v3.1",
    sign=rf"{_OPEN}\w+>\{{",
    read=NamedCall(before_name=(_OPEN,), after_name=(">",), after_arguments=(_CLOSE,)).read,
    markers=(),
    opening=_OPEN,
    call=(Placeholder.NAME, ">", Placeholder.ARGUMENTS, _CLOSE),
    between=(_OPEN,),
)
FUNCTIONARY_V3_2 = ToolFormat(
    name="functionary-v3.2",
    sign=f"{_NEXT_RECIPIENT}all",
    read=NamedCall().read,
    markers=(),
    opening="",
    call=(Placeholder.NAME, "\n", Placeholder.ARGUMENTS),
    between=(_NEXT_RECIPIENT,),
    framing=Blocks(answer=Block("content", ("all", "\n"), _NEXT_RECIPIENT), markers=()).framing,
)
