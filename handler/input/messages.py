"""A conversation's messages: their types, their checks, and the dicts that a chat template takes.

The types follow OpenAI's chat API, as templates do. A dialect with other shapes maps its own to them.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

import msgspec
from msgspec import Struct

from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input import limits
from mainstay.handler.input.images import parts
from mainstay.handler.input.images.source import ImageSource
from mainstay.handler.tools.cut_off import is_cut_off, recover_arguments
from mainstay.handler.tools.history import TemplateMessage


class ImageUrl(Struct):
    """Where an image is. A `data:` URL holds the image itself."""

    url: str


class ContentPart(Struct):
    """A part of a message's content: a text or an image."""

    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None

    @property
    def url(self) -> str | None:
        """The URL of an image part, and None for any other."""
        if self.type != "image_url":
            return None
        return self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url


class FunctionCall(Struct):
    """The function of an earlier tool call. `arguments` is a JSON object, or one in a string."""

    name: str
    arguments: str | dict[str, Any] | None = None


class MessageToolCall(Struct):
    """A tool call in an earlier turn of the assistant."""

    function: FunctionCall
    id: str | int | None = None


class Message(Struct):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | int | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


def image_sources(messages: list[Message]) -> list[ImageSource]:
    """Return the images of all messages, in order."""
    return [
        ImageSource(part.url.strip(), f"messages[{index}].content[{position}]")
        for index, message in enumerate(messages)
        if isinstance(message.content, list)
        for position, part in enumerate(message.content)
        if part.url is not None
    ]


def template_messages(messages: list[Message]) -> Iterator[TemplateMessage]:
    """Check each message, and yield it as the dict that chat templates expect. Its content is always one string."""
    image_indexes = count()
    limits.at_most(limits.MAX_MESSAGES, messages, "messages", "messages")
    called_names: dict[str, str] = {}  # by the call's id
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        # Templates do not know `developer`: some drop it silently.
        role = "system" if message.role == "developer" else message.role
        turn: TemplateMessage = {"role": role, "content": _content(field, message, image_indexes)}
        if message.tool_calls:  # some templates ask only whether the key is there
            if role != "assistant":
                raise Invalid(f"`{field}.tool_calls` needs the role `assistant`", f"{field}.tool_calls")
            turn["tool_calls"] = _tool_calls(f"{field}.tool_calls", message.tool_calls)
            called_names |= {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
        name = message.name
        if role == "tool":
            turn["tool_call_id"] = _call_id(message.tool_call_id)
            name = name or called_names.get(turn["tool_call_id"])
        if name:
            turn["name"] = name
        if reasoning := message.reasoning or message.reasoning_content:
            turn["reasoning"] = turn["reasoning_content"] = reasoning
        yield turn


def _content(field: str, message: Message, image_indexes: Iterator[int]) -> str:
    content = message.content
    if content is None and message.role != "assistant":
        raise Invalid(f"`{field}.content` is required", f"{field}.content")
    if not isinstance(content, list):
        return content or ""
    if any(part.url is None and (part.type != "text" or part.text is None) for part in content):
        rule = "each part must have the type `text` and a `text`, or the type `image_url` and an `image_url`"
        raise Unsupported(f"{field}.content", rule)
    if all(part.url is None for part in content):
        return "\n".join(part.text or "" for part in content)
    return parts.join((part.text or "") if part.url is None else next(image_indexes) for part in content)


def _tool_calls(field: str, calls: list[MessageToolCall]) -> list[dict[str, Any]]:
    limits.at_most(limits.MAX_CALLS_A_MESSAGE, calls, field, "calls")
    return [_tool_call(f"{field}[{index}]", call) for index, call in enumerate(calls)]


def _tool_call(field: str, call: MessageToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        arguments = _arguments(f"{field}.function.arguments", arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _call_id(call.id), "type": "function", "function": function}


def _arguments(field: str, text: str) -> dict[str, Any]:
    try:
        return msgspec.convert(limits.decode_json(text), dict[str, Any] | None) or {}
    except msgspec.DecodeError as error:
        if is_cut_off(text):
            return recover_arguments(text, limits.MAX_NESTING)
        raise Invalid(f"`{field}` must be a JSON object, or one in a string: {error}", field) from error


def _call_id(id: str | int | None) -> str:
    return "" if id is None else str(id)
