"""The turns of Cohere's models from Command R7B on: a plan, and then a response or an array of actions."""

import re

from mainstay.handler.tools import history
from mainstay.handler.tools.blocks import Block, Blocks
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.readers.named_calls import NAME_ENDS, NamedCall, Section, Word
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat


def _tags(word: str) -> tuple[str, str]:
    return f"<|START_{word}|>", f"<|END_{word}|>"


_OPEN, _CLOSE = _tags("ACTION")
_CALL = NamedCall(
    before_name=("{", '"tool_call_id"', ":", Word(ends=",{}<"), ",", '"tool_name"', ":", '"'),
    name_ends=NAME_ENDS + '"',
    after_name=('"', ",", '"parameters"', ":"),
    after_arguments=("}",),
)


def _with_plans(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Make a plan of all the text before a message's calls, since the templates have no other place for it."""
    return [
        message | {"tool_plan": message.get("reasoning", "")} if "tool_calls" in message else message
        for message in map(history.content_as_reasoning, messages)
    ]


def _format(name: str, answer_word: str) -> ToolFormat:
    thinking, end_thinking = _tags("THINKING")
    answer, end_answer = _tags(answer_word)
    blocks = Blocks(
        reasoning=Block("reasoning", (thinking,), end_thinking),
        answer=Block("content", (answer,), end_answer),
        markers=(thinking, end_thinking, answer, end_answer, _OPEN, _CLOSE),
    )
    return ToolFormat(
        name=name,
        sign=rf"(?s)\A(?=.*{re.escape(_OPEN)})(?=.*{re.escape(answer)})",
        read=Section(_OPEN, _CALL, _CLOSE, is_array=True).read,
        markers=(),
        opening="",
        before=(_OPEN, "[\n    "),
        call=(
            '{"tool_call_id": "',
            Placeholder.NUMBER,
            '", "tool_name": ',
            Placeholder.QUOTED_NAME,
            ', "parameters": ',
            Placeholder.ARGUMENTS,
            "}",
        ),
        between=(",\n    ",),
        after=("\n]", _CLOSE),
        rewrites=(_with_plans,),
        framing=blocks.framing,
    )


COMMAND_A = _format("command-a", "RESPONSE")
COHERE_MOE = _format("cohere-moe", "TEXT")
