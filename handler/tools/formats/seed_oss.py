"""Seed-OSS's calls: `<function=NAME>` and a `<parameter=KEY>` for each argument, with nothing around a value."""

from mainstay.handler.tools.readers.named_calls import NamedCall, Section
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = "<seed:tool_call>"
_CLOSE = "</seed:tool_call>"
_FUNCTION = "<function="
_END_FUNCTION = "</function>"

_PARAMETERS = ParameterTags(
    key_opening="<parameter=", key_closing=">", value_closing="</parameter>", call_closings=(_END_FUNCTION, _CLOSE)
)
_CALL = NamedCall(
    before_name=(_FUNCTION,), after_name=(">",), read_arguments=_PARAMETERS.read, after_arguments=(_END_FUNCTION,)
)

SEED_OSS = ToolFormat(
    name="seed-oss",
    sign=_OPEN,
    read=Section(_OPEN, _CALL, _CLOSE).read,
    json_arguments=False,
    markers=(_OPEN, _CLOSE),
    opening=_OPEN,
    call=("\n", _FUNCTION, Placeholder.NAME, ">\n", Placeholder.ARGUMENTS, "\n", _END_FUNCTION, "\n", _CLOSE),
    between=("\n", _OPEN),
)
