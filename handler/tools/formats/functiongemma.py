"""FunctionGemma's calls: `call:NAME{key:value}`, with `<escape>` for the quotes around a value."""

from mainstay.handler.tools.readers.literals import Literals
from mainstay.handler.tools.readers.named_calls import NamedCall
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = "<start_function_call>"
_CLOSE = "<end_function_call>"
_QUOTE = "<escape>"

_ARGUMENTS = Literals(opening="{", assignment=":", quotes=('"', "'"), raw_quotes=(_QUOTE,))

FUNCTIONGEMMA = ToolFormat(
    name="functiongemma",
    sign=_OPEN,
    read=NamedCall(before_name=(_OPEN, "call:"), read_arguments=_ARGUMENTS.read, after_arguments=(_CLOSE,)).read,
    json_arguments=False,
    markers=(_OPEN, _CLOSE, _QUOTE),
    opening=_OPEN,
    call=("call:", Placeholder.NAME, Placeholder.ARGUMENTS, _CLOSE),
    between=(_OPEN,),
)
