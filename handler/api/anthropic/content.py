"""The messages and content blocks of a Messages request, and the chat messages that they become."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from mainstay.handler.api import packed_reasoning
from mainstay.handler.api.over_chat import join_runs, text_part, unsupported_type
from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input.messages import ContentPart, FunctionCall, Message, MessageToolCall

# Claude Code puts such a block first. It is no instruction, and it differs in each request, so nothing would be cached.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_ERROR_LEAD = "Error:"  # chat templates have no field that marks a tool's result as a failure


class Source(Struct):
    """Where an image or a document is."""

    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "str | list[InputBlock]" = ""


class InputBlock(Struct):
    """A content block of any type. It is one struct, so that a type that cannot be served is refused by its name."""

    type: str
    text: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[InputBlock] | dict[str, Any] | None" = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None


class InputMessage(Struct):
    """One turn of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]
    clear_at: Literal["never"] | None = None
    output_config: None = None


def chat_messages(system: str | list[InputBlock] | None, messages: list[InputMessage]) -> list[Message]:
    """Return a conversation as chat messages. Those that follow each other with one role are one turn."""
    if not messages:
        raise Invalid("`messages` cannot be empty", "messages")
    system_parts = [part for part in _parts("system", system) if not _is_billing_line(part)]
    pieces = [Message("system", system_parts)] if system_parts else []
    for index, message in enumerate(messages):
        # Templates want a call's result right after it.
        pieces += sorted(_pieces(f"messages[{index}].content", message), key=lambda piece: piece.role != "tool")
    *earlier, last = join_runs(pieces, roles=("system", "user", "assistant"))
    is_empty_prefill = last.role == "assistant" and not (last.content or last.tool_calls)
    return earlier if is_empty_prefill else [*earlier, last]


def referenced_tools(messages: list[InputMessage]) -> set[str | None]:
    """Return the names of the tools that a tool's result has loaded, by a `tool_reference`."""
    blocks = (block for message in messages if isinstance(message.content, list) for block in message.content)
    return {inner.tool_name for block in blocks if isinstance(block.content, list) for inner in block.content}


def _is_billing_line(part: ContentPart) -> bool:
    text = part.text or ""
    return text.startswith(_BILLING_BLOCK) and "\n" not in text.strip()


def _pieces(field: str, message: InputMessage) -> Iterator[Message]:
    """Yield a chat message for each block."""
    role = message.role
    if isinstance(message.content, str) or not message.content:
        yield Message(role, _parts(field, message.content))
        return
    for index, block in enumerate(message.content):
        place = f"{field}[{index}]"
        if block.type == "tool_result":
            _require_role("user", message, place, block)
            yield _tool_result(place, block)
        elif block.type == "tool_use":
            _require_role("assistant", message, place, block)
            if not block.name:
                raise Invalid(f"`{place}.name` is required", f"{place}.name")
            yield Message(role, tool_calls=[MessageToolCall(FunctionCall(block.name, block.input), block.id)])
        elif block.type in ("thinking", "redacted_thinking"):  # only Anthropic's models can read a redacted one
            _require_role("assistant", message, place, block)
            yield Message(role, reasoning=block.thinking or packed_reasoning.unpack(block.signature))
        else:
            yield Message(role, _block_parts(place, block))


def _require_role(role: str, message: InputMessage, field: str, block: InputBlock) -> None:
    if message.role != role:
        raise Invalid(f"`{field}` has the type `{block.type}`, which needs the role `{role}`", field)


def _tool_result(field: str, block: InputBlock) -> Message:
    if block.status == "running":
        raise Unsupported(f"{field}.status", "a call cannot stay open, so send its result when it has ended")
    parts = _parts(f"{field}.content", block.content)
    failed = block.is_error or block.status == "failed"
    return Message("tool", [text_part(_ERROR_LEAD), *parts] if failed else parts, tool_call_id=block.tool_use_id)


def _parts(field: str, content: str | list[InputBlock] | dict[str, Any] | None) -> list[ContentPart]:
    if isinstance(content, dict):
        raise Invalid(f"`{field}` must be a string or a list of blocks", field)
    if not isinstance(content, list):
        return [text_part(content)] if content else []
    return [part for index, block in enumerate(content) for part in _block_parts(f"{field}[{index}]", block)]


def _block_parts(field: str, block: InputBlock) -> list[ContentPart]:
    """Return a block that the model reads as text and images."""
    if block.type == "text":
        if block.text is None:
            raise Invalid(f"`{field}.text` is required", f"{field}.text")
        return _parts(field, block.text)
    if block.type == "image":
        return [ContentPart(type="image_url", image_url=_image_url(field, _source(field, block)))]
    if block.type == "tool_reference":
        return _parts(field, block.tool_name)
    if block.type not in ("document", "search_result"):
        raise unsupported_type(field, block.type, "only text, images, documents and your own tools' blocks are read")
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        raise Unsupported(f"{field}.citations", "the model cannot cite, so turn them off")
    origin = block.source if isinstance(block.source, str) else None
    heading = [text_part(line) for line in (block.title, origin, block.context) if line]
    if block.type == "search_result":
        return heading + _parts(f"{field}.content", block.content)
    source = _source(field, block)
    if source.type not in ("text", "content"):
        raise unsupported_type(f"{field}.source", source.type, "a `document` is read only as text, not a PDF or a file")
    return heading + _parts(f"{field}.source.content", source.data or source.content)


def _source(field: str, block: InputBlock) -> Source:
    if not isinstance(block.source, Source):
        raise Invalid(f"`{field}.source` must be an object", f"{field}.source")
    return block.source


def _image_url(field: str, source: Source) -> str:
    if source.type == "base64":
        return f"data:{source.media_type};base64,{source.data}"
    if source.type == "url":
        return source.url
    raise unsupported_type(f"{field}.source", source.type, "no file is stored, so send the image as `base64`")
