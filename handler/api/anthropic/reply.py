"""What the Messages API sends: a message with its blocks, the events of a stream, and an error."""

from typing import Any, Literal

from msgspec import UNSET, UnsetType

from mainstay.handler.api.base import Reply
from mainstay.handler.api.over_chat import NamedEvent
from mainstay.handler.observability.timing import Timings

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextBlock(Reply, tag="text"):
    """A stretch of the answer."""

    text: str


class ThinkingBlock(Reply, tag="thinking"):
    """The reasoning. Where `thinking` is omitted, `signature` holds it."""

    thinking: str
    signature: str


class ToolUseBlock(Reply, tag="tool_use"):
    """A tool call."""

    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(Reply):
    """How many of the output's tokens were reasoning."""

    thinking_tokens: int


class MessageUsage(Reply):
    """A request's token counts. `input_tokens` leaves out those that the prefix cache held."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class ReplyMessage(Reply, tag="message"):
    """An unstreamed reply, or with no content yet the start of a stream."""

    id: str
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Reply):
    """The length of a request's prompt."""

    input_tokens: int


class TextDelta(Reply, tag="text_delta"):
    """More of a text block."""

    text: str


class ThinkingDelta(Reply, tag="thinking_delta"):
    """More of a thinking block."""

    thinking: str


class SignatureDelta(Reply, tag="signature_delta"):
    """A thinking block's whole signature."""

    signature: str


class InputJsonDelta(Reply, tag="input_json_delta"):
    """More of a call's input, as JSON text."""

    partial_json: str


Delta = TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class Ending(Reply):
    """Why the message ended."""

    stop_reason: StopReason
    stop_sequence: str | None


class MessageStart(NamedEvent):
    """The first event."""

    type: Literal["message_start"]
    message: ReplyMessage


class BlockStart(NamedEvent):
    """Opens a block, which is still empty."""

    type: Literal["content_block_start"]
    index: int
    content_block: ContentBlock


class BlockDelta(NamedEvent):
    """Adds to the open block."""

    type: Literal["content_block_delta"]
    index: int
    delta: Delta


class BlockStop(NamedEvent):
    """Closes a block."""

    type: Literal["content_block_stop"]
    index: int


class MessageDelta(NamedEvent):
    """The stop reason and the final usage."""

    type: Literal["message_delta"]
    delta: Ending
    usage: MessageUsage


class MessageStop(NamedEvent):
    """The last event."""

    type: Literal["message_stop"]
    timings: Timings


class Ping(NamedEvent):
    """Sent while no token comes."""

    type: Literal["ping"]


class ErrorCode(Reply):
    """The code of an error that the SDK recovers from."""

    error_code: Literal["thread_unsupported_request"]


class ErrorObject(Reply):
    """Anthropic's error object."""

    type: str
    message: str
    details: ErrorCode | UnsetType = UNSET


class AnthropicErrorReply(NamedEvent):
    """An error in Anthropic's format. `error_type` is the type that the log has. It may end a stream."""

    type: Literal["error"]
    error: ErrorObject
    error_type: str
    timings: Timings | UnsetType = UNSET


EVENT_TYPES = (MessageStart, BlockStart, BlockDelta, BlockStop, MessageDelta, MessageStop, Ping)
