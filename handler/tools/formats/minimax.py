"""MiniMax M2's calls: `<invoke name="NAME">`, and a `<parameter name="KEY">` for each argument."""

from mainstay.handler.tools.readers.named_calls import NamedCall, Section
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = "<minimax:tool_call>"
_CLOSE = "</minimax:tool_call>"
_INVOKE = '<invoke name="'
_END_INVOKE = "</invoke>"

_PARAMETERS = ParameterTags(
    key_opening='<parameter name="',
    key_closing='">',
    value_closing="</parameter>",
    call_closings=(_END_INVOKE, _CLOSE),
)
_CALL = NamedCall(
    before_name=(_INVOKE,),
    name_pattern='(.*)"',
    after_name=(">",),
    read_arguments=_PARAMETERS.read,
    after_arguments=(_END_INVOKE,),
)

MINIMAX_M2 = ToolFormat(
    name="minimax-m2",
    sign=_OPEN,
    read=Section(_OPEN, _CALL, _CLOSE).read,
    json_arguments=False,
    markers=(_OPEN, _CLOSE),
    opening=_OPEN,
    before=("\n",),
    call=(_INVOKE, Placeholder.NAME, '">\n', Placeholder.ARGUMENTS, "\n", _END_INVOKE),
    between=("\n",),
    after=("\n", _CLOSE),
)
