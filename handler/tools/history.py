"""Rewrites a conversation with tools in it, a step at a time, into the messages that a model's template can take."""

import json
import string
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from itertools import groupby, takewhile
from typing import Any

TemplateMessage = dict[str, Any]  # a message as a chat template takes it
Rewrite = Callable[[list[TemplateMessage]], list[TemplateMessage]]
CallWriter = Callable[[Sequence[tuple[str, Any]]], str]  # from each call's name and arguments to the model's text

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

To use tools, answer with the calls alone, in exactly this format:
{example}

{answer}"""
_ANSWER = "Once you have a tool's result, or if no tool is needed, answer the user "


def short_id(source: str) -> str:
    """Hash a text to a tool call id of 9 letters and digits."""
    digest = blake2b(source.encode(), digest_size=_ID_LENGTH).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


def with_tools_described(
    messages: list[TemplateMessage], tools: list[dict[str, Any]], write: CallWriter, answer_schema: str
) -> list[TemplateMessage]:
    """Put the tools, how to call them and how to answer in the system message."""
    example = write([("tool_name", {"argument_name": "value"})])
    answer = _how_to_answer(answer_schema)
    instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example, answer=answer)
    return with_one_system_message([*messages, {"role": "system", "content": instructions}])


def with_answer_described(messages: list[TemplateMessage], answer_schema: str) -> list[TemplateMessage]:
    """Put the answer's schema in the leading system message, for a template that describes the tools itself."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    instruction = {"role": "system", "content": _how_to_answer(answer_schema)}
    return with_one_system_message([*leading, instruction]) + messages[len(leading) :]


def _how_to_answer(schema: str) -> str:
    return _ANSWER + (f"with JSON alone, in this schema: {schema}" if schema else "in plain words.")


def with_one_system_message(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Join the system messages into a first one, since some templates keep only the first or the last."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(filter(None, system))}, *others] if system else others


def with_calls_written(messages: list[TemplateMessage], write: CallWriter) -> list[TemplateMessage]:
    """Write each message's calls into its content, as the model wrote them."""

    def written(message: TemplateMessage) -> TemplateMessage:
        calls = write([(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]])
        content = "\n".join(filter(None, [message["content"], calls]))
        return _without(message, "tool_calls") | {"content": content}

    return [written(message) if "tool_calls" in message else message for message in messages]


def with_results_from_the_user(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Turn each run of tool results into a message of the user's."""
    plain: list[TemplateMessage] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{message['content']}</tool_response>" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += group
    return plain


def with_arguments_as_text(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Encode each call's arguments as JSON, for a template that joins them to other text."""

    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        message | {"tool_calls": list(map(encoded, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def with_short_ids(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Replace each id that is not 9 letters or digits."""

    def shortened(id: str) -> str:
        return id if len(id) == _ID_LENGTH and id.isascii() and id.isalnum() else short_id(id)

    def rewritten(message: TemplateMessage) -> TemplateMessage:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": shortened(call["id"])} for call in message["tool_calls"]]}
        return message | {"tool_call_id": shortened(message["tool_call_id"])} if "tool_call_id" in message else message

    return list(map(rewritten, messages))


def with_one_call_per_turn(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Give each of several calls a turn of its own, followed by its result. The first turn has the text."""
    turns: list[TemplateMessage] = []
    for message, results in with_their_results(messages):
        waiting = list(message.get("tool_calls", ()))
        if len(waiting) < 2:
            turns += [message, *results]
            continue
        for result in results:
            if waiting:
                turns.append(message | {"tool_calls": [pop_answered(waiting, result)]})
                message = {"role": "assistant", "content": ""}
            turns.append(result)
        for call in waiting:
            turns.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
    return turns


def with_their_results(messages: list[TemplateMessage]) -> Iterator[tuple[TemplateMessage, list[TemplateMessage]]]:
    """Yield each message with the tool results that follow it. A result that follows no call stands alone."""
    index = 0
    while index < len(messages):
        message = messages[index]
        end = index + 1
        while "tool_calls" in message and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        yield message, messages[index + 1 : end]
        index = end


def pop_answered(calls: list[dict[str, Any]], result: TemplateMessage) -> dict[str, Any]:
    """Remove and return the call that a result answers: the one with its id, or else the first."""
    ids = [call["id"] for call in calls]
    return calls.pop(ids.index(result["tool_call_id"]) if result["tool_call_id"] in ids else 0)


def content_as_reasoning(message: TemplateMessage) -> TemplateMessage:
    """Move the text that came before a message's calls to the end of its reasoning."""
    if "tool_calls" not in message or not message["content"]:
        return message
    reasoning = "\n".join(filter(None, [message.get("reasoning"), message["content"]]))
    return message | {"content": "", "reasoning": reasoning, "reasoning_content": reasoning}


def _without(message: TemplateMessage, key: str) -> TemplateMessage:
    return {name: value for name, value in message.items() if name != key}
