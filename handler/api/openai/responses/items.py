"""The input items of a Responses request, and the chat messages that they become."""

from typing import Any, Literal

from msgspec import Struct

from mainstay.handler.api import packed_reasoning
from mainstay.handler.api.openai.responses.tools import function_name
from mainstay.handler.api.over_chat import text_part, unsupported_type
from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input.messages import ContentPart, FunctionCall, ImageUrl, Message, MessageToolCall

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class InputPart(Struct):
    """A part of an item's content, of any type."""

    type: str = ""
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class InputItem(Struct):
    """An input item of any type. It is one struct, so that a type that cannot be served is refused by its name."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: Any = None
    output: str | list[InputPart] | dict[str, Any] | None = None

    @property
    def is_unfinished_answer(self) -> bool:
        return self.role == "assistant" and self.status in ("in_progress", "incomplete")


def chat_message(field: str, item: InputItem) -> Message:
    """Return an item as a chat message. The items of one turn of the assistant have yet to be joined."""
    type = item.type or ("item_reference" if item.id and not item.role else "message")
    if type == "message":
        if item.role is None or (item.content is None and item.role != "assistant"):
            raise Invalid(f"`{field}` needs a `role` and `content`", field)
        return Message("system" if item.role == "developer" else item.role, _parts(f"{field}.content", item.content))
    if type == "reasoning":
        return Message("assistant", reasoning=_reasoning(field, item))
    if type in ("function_call", "custom_tool_call"):
        if not item.name:
            raise Invalid(f"`{field}.name` is required", f"{field}.name")
        arguments = item.arguments if type == "function_call" else {"input": item.input}
        function = FunctionCall(function_name(item.namespace, item.name), arguments)
        return Message("assistant", tool_calls=[MessageToolCall(function, item.call_id)])
    if type in ("function_call_output", "custom_tool_call_output"):
        if item.output is None or isinstance(item.output, dict):
            raise Invalid(f"`{field}.output` must be a string or a list of parts", f"{field}.output")
        return Message("tool", _parts(f"{field}.output", item.output), tool_call_id=item.call_id)
    if type == "item_reference":
        raise unsupported_type(field, type, "nothing is stored, so send the item itself, as with `store` set to false")
    raise unsupported_type(field, type, "only messages, reasoning and your own tools' calls and outputs are read")


def _reasoning(field: str, item: InputItem) -> str:
    """Return the reasoning from wherever the client has kept it."""

    def text(name: str, content: str | list[InputPart] | None) -> str:
        return "\n".join(part.text or "" for part in _parts(f"{field}.{name}", content))

    unpacked = packed_reasoning.unpack(item.encrypted_content)
    return text("content", item.content) or unpacked or text("summary", item.summary)


def _parts(field: str, content: str | list[InputPart] | None) -> list[ContentPart]:
    if isinstance(content, list):
        parts = [_part(f"{field}[{index}]", part) for index, part in enumerate(content)]
    else:
        parts = [text_part(content or "")]
    return [part for part in parts if part.text != ""]  # an empty text would still add a line break


def _part(field: str, part: InputPart) -> ContentPart:
    if part.type in _TEXT_TYPES:
        if part.text is None:
            raise Invalid(f"`{field}.text` is required", f"{field}.text")
        return text_part(part.text)
    if part.type == "refusal":
        return text_part(part.refusal or "")
    if part.type != "input_image":
        raise unsupported_type(field, part.type, "only text and images are read")
    if not part.image_url:
        raise Unsupported(f"{field}.file_id", "no file is stored, so send the image in `image_url`")
    return ContentPart(type="image_url", image_url=part.image_url)
