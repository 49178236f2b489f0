"""The calls of GLM-4.5 and later: a name after `<tool_call>`, and `<arg_key>` and `<arg_value>` for each argument."""

from mainstay.handler.tools.formats.hermes import CLOSE, OPEN
from mainstay.handler.tools.readers.named_calls import NamedCall
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_KEY = "<arg_key>"
_END_KEY = "</arg_key>"
_VALUE = "<arg_value>"
_END_VALUE = "</arg_value>"

_PARAMETERS = ParameterTags(
    key_opening=_KEY,
    key_closing=_END_KEY,
    value_openings={_VALUE: None},
    value_closing=_END_VALUE,
    call_closings=(CLOSE,),
)

GLM = ToolFormat(
    name="glm",
    sign=_KEY,
    read=NamedCall(before_name=(OPEN,), read_arguments=_PARAMETERS.read, after_arguments=(CLOSE,)).read,
    json_arguments=False,
    markers=(OPEN, CLOSE, _KEY, _END_KEY, _VALUE, _END_VALUE),
    opening=OPEN,
    call=(Placeholder.NAME, "\n", Placeholder.ARGUMENTS, CLOSE),
    between=(OPEN,),
)
