"""Kimi K2's calls. The model names a tool only in the call's id, which is `functions.NAME:NUMBER`."""

import re
from itertools import count

from mainstay.handler.tools import history
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.readers.named_calls import NamedCall, Section
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = "<|tool_calls_section_begin|>"
_CLOSE = "<|tool_calls_section_end|>"
_CALL = "<|tool_call_begin|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"
_END_CALL = "<|tool_call_end|>"

_NAMED_CALL = NamedCall(
    before_name=(_CALL,),
    name_pattern=r"(?:functions\.)?(.*):[0-9]+",
    after_name=(_ARGUMENTS,),
    after_arguments=(_END_CALL,),
)


def _with_own_ids(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Give the calls the ids that the model wrote, numbered through the conversation. It copies any others' form."""
    numbers = count()
    turns: list[TemplateMessage] = []
    for message, results in history.with_their_results(messages):
        if "tool_calls" not in message:
            turns.append(message)
            continue
        waiting = [
            call | {"own_id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in message["tool_calls"]
        ]
        calls = [
            call | {"id": numbered["own_id"]} for call, numbered in zip(message["tool_calls"], waiting, strict=True)
        ]
        turns.append(message | {"tool_calls": calls})
        for result in results:
            turns.append(
                result | {"tool_call_id": history.pop_answered(waiting, result)["own_id"]} if waiting else result
            )
    return turns


KIMI_K2 = ToolFormat(
    name="kimi-k2",
    sign=re.escape(_OPEN),
    read=Section(_OPEN, _NAMED_CALL, _CLOSE).read,
    markers=(_OPEN, _CLOSE, _CALL, _ARGUMENTS, _END_CALL),
    opening=_OPEN,
    call=(_CALL, "functions.", Placeholder.NAME, ":", Placeholder.NUMBER, _ARGUMENTS, Placeholder.ARGUMENTS, _END_CALL),
    between=(),
    after=(_CLOSE,),
    rewrites=(_with_own_ids,),
)
