"""Turns a conversation with tools in it into the messages that a model's template can take."""

import json
import string
from collections.abc import Iterator
from hashlib import blake2b
from itertools import groupby
from typing import Any

from mainstay.handler.tools.formats import ToolFormat

TemplateMessage = dict[str, Any]  # a message as a chat template takes it

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

To use tools, answer with the calls alone, in exactly this format:
{example}

Once you have a tool's result, or if no tool is needed, answer the user in plain words."""


def short_id(source: str) -> str:
    """Hash a text to a tool call id of 9 letters and digits."""
    digest = blake2b(source.encode(), digest_size=_ID_LENGTH).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


def for_template(messages: list[TemplateMessage], format: ToolFormat) -> list[TemplateMessage]:
    """Return the messages for a template that knows tools."""
    if format.short_ids:
        messages = [_with_short_ids(message) for message in messages]
    return list(_one_call_per_turn(messages)) if format.one_call_per_turn else messages


def as_plain_text(
    messages: list[TemplateMessage], tools: list[dict[str, Any]], format: ToolFormat, takes_system: bool
) -> list[TemplateMessage]:
    """Return the messages for a template that knows no tools.

    The tools go in the first message, calls are written out, and their results become the user's.
    """
    plain: list[TemplateMessage] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{message['content']}</tool_response>" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += (_with_calls_written(message, format) for message in group)
    if not tools:
        return plain
    example = format.write([("tool_name", {"argument_name": "value"})])
    instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
    system = [message["content"] for message in plain if message["role"] == "system"]
    if system or takes_system:  # as one message, since some templates keep only the last
        others = [message for message in plain if message["role"] != "system"]
        return [{"role": "system", "content": "\n\n".join([*system, instructions])}, *others]
    first, *rest = plain
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def _with_calls_written(message: TemplateMessage, format: ToolFormat) -> TemplateMessage:
    if "tool_calls" not in message:
        return message
    written = format.write(
        [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    )
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], written]))}


def _with_short_ids(message: TemplateMessage) -> TemplateMessage:
    def shortened(id: str) -> str:
        return id if len(id) == _ID_LENGTH and id.isascii() and id.isalnum() else short_id(id)

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": shortened(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": shortened(message["tool_call_id"])} if "tool_call_id" in message else message


def _one_call_per_turn(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """Give each of several calls a turn of its own, followed by its result."""
    waiting: list[TemplateMessage] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        elif waiting:
            ids = [turn["tool_calls"][0]["id"] for turn in waiting]
            yield waiting.pop(ids.index(message["tool_call_id"]) if message["tool_call_id"] in ids else 0)
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting = [message | {"tool_calls": [call]} for call in calls]
        else:
            yield message
    yield from waiting
