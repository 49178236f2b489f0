"""Fits a conversation to a template whose roles must alternate, or that has little or no place for a system message."""

from collections.abc import Iterator
from itertools import groupby

from mainstay.handler.tools.history import TemplateMessage, with_one_system_message

_ACKNOWLEDGEMENT = "OK."  # Mistral's templates refuse an assistant's turn that is empty
_TEXT_KEYS = ("content", "reasoning", "reasoning_content")


def fittings(messages: list[TemplateMessage]) -> Iterator[list[TemplateMessage]]:
    """Yield the conversation as it is, and then in other forms, from the least changed on. None loses any text."""
    tried = []
    for fitted in _forms(messages):
        if fitted not in tried:
            tried.append(fitted)
            yield fitted


def _forms(messages: list[TemplateMessage]) -> Iterator[list[TemplateMessage]]:
    yield messages
    one_system = with_one_system_message(messages)
    yield one_system
    for form in (messages, one_system, _without_system(one_system)):
        alternating = _alternating(form)
        yield alternating
        yield _with_calls_answered(alternating)


def _without_system(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Have the user say what the system did."""
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def _alternating(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Leave out the assistant's empty turns, join consecutive turns of one role, and have the user speak first."""
    *earlier, last = messages
    spoken = [message for message in earlier if not _is_empty_answer(message)]
    turns: list[TemplateMessage] = []
    for role, group in groupby([*spoken, last], lambda message: message["role"]):
        run: list[TemplateMessage] = []
        for message in group:
            run.append(message)
            if role == "tool" or "tool_calls" in message:  # text may go before calls, but none after them
                turns.append(_joined(run))
                run = []
        if run:
            turns.append(_joined(run))
    first = int(turns[0]["role"] == "system")
    if first == len(turns) or turns[first]["role"] == "assistant":
        turns.insert(first, {"role": "user", "content": ""})
    return turns


def _is_empty_answer(message: TemplateMessage) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message


def _joined(messages: list[TemplateMessage]) -> TemplateMessage:
    texts = {key: "\n\n".join(filter(None, (message.get(key) for message in messages))) for key in _TEXT_KEYS}
    return messages[-1] | {key: text for key, text in texts.items() if text}


def _with_calls_answered(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Have the assistant speak before the user does again, for templates that count no call or result as a turn."""
    turns: list[TemplateMessage] = []
    for message in messages:
        if message["role"] == "user" and turns and (turns[-1]["role"] == "tool" or "tool_calls" in turns[-1]):
            turns.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        turns.append(message)
    return turns
