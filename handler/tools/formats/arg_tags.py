"""The calls of Hy3 and K2 Horizon: those of GLM inside a section, with the family's own spelling of each tag."""

import re
from collections.abc import Mapping

from mainstay.handler.tools.readers.named_calls import NamedCall, Section
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat


def _format(name: str, spelling: str, after_name: tuple[str, ...], efforts: Mapping[str, str]) -> ToolFormat:
    def tags(word: str) -> tuple[str, str]:
        return f"<{spelling.format(word)}>", f"</{spelling.format(word)}>"

    opening, closing = tags("tool_calls")
    call, end_call = tags("tool_call")
    key, end_key = tags("arg_key")
    value, end_value = tags("arg_value")
    parameters = ParameterTags(
        key_opening=key,
        key_closing=end_key,
        value_openings={value: None},
        value_closing=end_value,
        call_closings=(end_call, closing),
    )
    named_call = NamedCall(
        before_name=(call,), after_name=after_name, read_arguments=parameters.read, after_arguments=(end_call,)
    )
    return ToolFormat(
        name=name,
        sign=re.escape(opening),
        read=Section(opening, named_call, closing).read,
        json_arguments=False,
        markers=(opening, closing, call, end_call, key, end_key, value, end_value, *after_name),
        opening=opening,
        before=("\n",),
        call=(call, Placeholder.NAME, *after_name, "\n", Placeholder.ARGUMENTS, "\n", end_call),
        between=("\n",),
        after=("\n", closing),
        efforts=efforts,
    )


HY3 = _format(
    "hy3",
    spelling="{}:opensource",
    after_name=("<tool_sep:opensource>",),
    efforts={"none": "no_think", "minimal": "low", "medium": "high", "xhigh": "high", "max": "high"},
)
K2_HORIZON = _format(
    "k2-horizon",
    spelling="ifm|{}",
    after_name=(),
    # Each lower effort has tags of its own, which the one reasoning format would miss.
    efforts=dict.fromkeys(("none", "minimal", "low", "medium", "xhigh", "max"), "high"),
)
