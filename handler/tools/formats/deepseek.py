"""DeepSeek's calls up to V3.1. V3 and R1 name the call's type and fence its JSON, and V3.1 does neither."""

from dataclasses import replace

from mainstay.handler.tools.readers.named_calls import NamedCall, Section
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat


def _token(words: str) -> str:
    """Spell a token as DeepSeek does: between full-width bars, and with low blocks for spaces."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_OPEN = _token("tool calls begin")
_CLOSE = _token("tool calls end")
_CALL = _token("tool call begin")
_END_CALL = _token("tool call end")
_SEPARATOR = _token("tool sep")

_PLAIN_CALL = NamedCall(before_name=(_CALL,), after_name=(_SEPARATOR,), after_arguments=(_END_CALL,))
_FENCED_CALL = NamedCall(
    before_name=(_CALL, "function", _SEPARATOR), after_name=("```json",), after_arguments=("```", _END_CALL)
)

DEEPSEEK_V3_1 = ToolFormat(
    name="deepseek-v3.1",
    sign=_OPEN,
    read=Section(_OPEN, _PLAIN_CALL, _CLOSE).read,
    markers=(_OPEN, _CLOSE, _CALL, _END_CALL, _SEPARATOR),
    opening=_OPEN,
    call=(_CALL, Placeholder.NAME, _SEPARATOR, Placeholder.ARGUMENTS, _END_CALL),
    between=(),
    after=(_CLOSE,),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    name="deepseek-v3",
    sign=f"{_SEPARATOR}(?s:.*)```json",
    read=Section(_OPEN, _FENCED_CALL, _CLOSE).read,
    call=(_CALL, "function", _SEPARATOR, Placeholder.NAME, "\n```json\n", Placeholder.ARGUMENTS, "\n```", _END_CALL),
    between=("\n",),
)
