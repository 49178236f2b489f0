"""Gemma 4's calls: `call:NAME{key:value}`, with a token of its own for the quotes around a string."""

import re

from mainstay.handler.input.images import parts
from mainstay.handler.tools import history
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.readers.literals import Literals
from mainstay.handler.tools.readers.named_calls import NamedCall
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = "<|tool_call>"
_CLOSE = "<tool_call|>"
_QUOTE = '<|"|>'

_ARGUMENTS = Literals(opening="{", assignment=":", quotes=('"', "'"), raw_quotes=(_QUOTE,))


def _with_results_in_the_turn(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Put results in the message that made the calls, which is the one form that all of Gemma 4's templates know."""
    turns = []
    for message, results in history.with_their_results(messages):
        if any(parts.image_indexes(result["content"]) for result in results):  # only a message can have parts
            turns += [message, *results]
            continue
        waiting = list(message.get("tool_calls", ()))
        responses = []
        for result in results:
            name = history.pop_answered(waiting, result)["function"]["name"] if waiting else result.get("name", "")
            responses.append({"name": name, "response": result["content"]})
        turns.append(message | {"tool_responses": responses} if responses else message)
    return turns


def _with_the_turn_left_open(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Keep content out of the calls since the user last spoke. Templates put it after the results, and end there."""
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [*messages[:last_user], *map(history.content_as_reasoning, messages[last_user:])]


GEMMA_4 = ToolFormat(
    name="gemma4",
    sign=re.escape(_OPEN),
    read=NamedCall(before_name=(_OPEN, "call:"), read_arguments=_ARGUMENTS.read, after_arguments=(_CLOSE,)).read,
    json_arguments=False,
    markers=(_OPEN, _CLOSE, _QUOTE),
    opening=_OPEN,
    call=("call:", Placeholder.NAME, Placeholder.ARGUMENTS, _CLOSE),
    between=(_OPEN,),
    rewrites=(_with_the_turn_left_open, _with_results_in_the_turn),
)
