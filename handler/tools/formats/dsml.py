"""The calls of DeepSeek V3.2 and V4: `invoke` and `parameter` tags, each with the DSML token before its name."""

from mainstay.handler.tools.readers.named_calls import NamedCall, Section
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_DSML = "\uff5cDSML\uff5c"  # between full-width bars
_INVOKE = f'<{_DSML}invoke name="'
_END_INVOKE = f"</{_DSML}invoke>"


def _format(name: str, section: str) -> ToolFormat:
    opening = f"<{_DSML}{section}>"
    closing = f"</{_DSML}{section}>"
    parameters = ParameterTags(
        key_opening=f'<{_DSML}parameter name="',
        key_closing='"',
        value_openings={'string="true">': {"string"}, 'string="false">': set(), ">": None},
        value_closing=f"</{_DSML}parameter>",
        call_closings=(_END_INVOKE, closing),
    )
    call = NamedCall(
        before_name=(_INVOKE,),
        name_pattern='(.*)"',
        after_name=(">",),
        read_arguments=parameters.read,
        after_arguments=(_END_INVOKE,),
    )
    return ToolFormat(
        name=name,
        sign=opening,
        read=Section(opening, call, closing).read,
        json_arguments=False,
        markers=(_DSML,),
        opening=opening,
        before=("\n",),
        call=(_INVOKE, Placeholder.NAME, '">\n', Placeholder.ARGUMENTS, "\n", _END_INVOKE),
        between=("\n",),
        after=("\n", closing),
    )


DEEPSEEK_V3_2 = _format("deepseek-v3.2", "function_calls")
DEEPSEEK_V4 = _format("deepseek-v4", "tool_calls")
