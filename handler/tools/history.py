"""Turns a conversation with tools in it into the messages that a model's template can take."""

import json
import string
from collections.abc import Iterator
from hashlib import blake2b
from itertools import groupby
from typing import Any

from mainstay.handler.tools.formats import Format

Message = dict[str, Any]

_ID_CHARACTERS = string.ascii_letters + string.digits
_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

To use tools, answer with the calls alone, in exactly this format:
{example}

Once you have a tool's result, or if no tool is needed, answer the user in plain words."""


def short_id(source: str) -> str:
    return "".join(_ID_CHARACTERS[each % 62] for each in blake2b(source.encode(), digest_size=9).digest())


def for_template(messages: list[Message], format: Format) -> list[Message]:
    """For a template that knows tools."""
    if format.short_ids:
        messages = [_with_short_ids(message) for message in messages]
    return list(_a_call_a_turn(messages)) if format.one_call_a_turn else messages


def as_plain_text(messages: list[Message], tools: list[Message], format: Format, takes_system: bool) -> list[Message]:
    """For one that does not: the tools go in the first message, calls are written out, and results are the user's."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += (_with_calls_written(message, format) for message in run)
    if not tools:
        return plain
    example = format.write([("tool_name", {"argument_name": "value"})])
    instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
    system = [each["content"] for each in plain if each["role"] == "system"]
    if system or takes_system:  # as one message, since some templates keep only the last
        others = [each for each in plain if each["role"] != "system"]
        return [{"role": "system", "content": "\n\n".join([*system, instructions])}, *others]
    first, *rest = plain
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def _with_calls_written(message: Message, format: Format) -> Message:
    if "tool_calls" not in message:
        return message
    written = format.write(
        [(each["function"]["name"], each["function"]["arguments"]) for each in message["tool_calls"]]
    )
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], written]))}


def _with_short_ids(message: Message) -> Message:
    def shortened(id: str) -> str:
        return id if len(id) == 9 and id.isascii() and id.isalnum() else short_id(id)

    if "tool_calls" in message:
        return message | {"tool_calls": [each | {"id": shortened(each["id"])} for each in message["tool_calls"]]}
    return message | {"tool_call_id": shortened(message["tool_call_id"])} if "tool_call_id" in message else message


def _a_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each of several calls gets a turn of its own, followed by its result."""
    waiting: list[Message] = []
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
