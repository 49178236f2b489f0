"""MiniCPM5's calls: `<function name="NAME">`, and a `<param name="KEY">` for each argument, perhaps with CDATA."""

from mainstay.handler.tools.readers.named_calls import NamedCall
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = '<function name="'
_CLOSE = "</function>"

_PARAMETERS = ParameterTags(
    key_opening='<param name="',
    key_closing='">',
    value_quotes=("<![CDATA[", "]]>"),
    value_closing="</param>",
    call_closings=(_CLOSE,),
)
_CALL = NamedCall(
    before_name=(_OPEN,),
    name_pattern='(.*)"',
    after_name=(">",),
    read_arguments=_PARAMETERS.read,
    after_arguments=(_CLOSE,),
)

MINICPM5 = ToolFormat(
    name="minicpm5",
    sign='<param name="',
    read=_CALL.read,
    json_arguments=False,
    markers=("<function", _CLOSE, "<param", "</param>"),
    opening=_OPEN,
    call=(Placeholder.NAME, '">', Placeholder.ARGUMENTS, _CLOSE),
    between=("\n", _OPEN),
)
