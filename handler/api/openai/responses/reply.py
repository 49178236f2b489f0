"""What the Responses API sends: a response with its items, and the events of a stream."""

from typing import Any, Literal

from msgspec import UNSET, UnsetType, field

from mainstay.handler.api.base import Reply
from mainstay.handler.api.openai.base import ErrorDetails
from mainstay.handler.api.openai.chat import ChosenLogprob
from mainstay.handler.api.openai.responses.body import ReasoningOptions, TextOptions
from mainstay.handler.api.openai.responses.tools import ChosenTools, OfferedTool
from mainstay.handler.api.over_chat import NamedEvent
from mainstay.handler.observability.timing import Timings

ItemStatus = Literal["in_progress", "completed", "incomplete"]
ResponseStatus = Literal["in_progress", "completed", "incomplete", "failed"]


class OutputText(Reply, tag="output_text"):
    """A stretch of the answer."""

    text: str
    logprobs: list[ChosenLogprob]
    annotations: list[Any] = field(default_factory=list)


class ReasoningText(Reply, tag="reasoning_text"):
    """The reasoning."""

    text: str


class SummaryText(Reply, tag="summary_text"):
    """The reasoning, for a caller who asked for a summary."""

    text: str


class MessageItem(Reply, tag="message"):
    """An item of the answer."""

    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Reply, tag="reasoning"):
    """An item of reasoning, which is either in `content` or in `summary`."""

    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: list[SummaryText]
    encrypted_content: str | UnsetType = UNSET


class CallItem(Reply, kw_only=True):
    """A tool call."""

    id: str
    status: ItemStatus
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET


class FunctionCallItem(CallItem, tag="function_call"):
    """A call of a function."""

    arguments: str


class CustomCallItem(CallItem, tag="custom_tool_call"):
    """A call of a custom tool."""

    input: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


class InputTokensDetails(Reply):
    """How much of the prompt the prefix cache held."""

    cached_tokens: int
    cache_write_tokens: int = 0  # every prompt is cached, at no cost of its own


class OutputTokensDetails(Reply):
    """How many of the output's tokens were reasoning."""

    reasoning_tokens: int


class ResponseUsage(Reply):
    """A request's token counts."""

    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Reply):
    """Why a response is incomplete."""

    reason: Literal["max_output_tokens"]


class Failure(Reply):
    """Why a response failed."""

    code: Literal["server_error", "invalid_prompt"]
    message: str


class ResponseObject(Reply, kw_only=True):
    """An unstreamed reply, or a stream's at its start or its end. From `instructions` on, it repeats the request."""

    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: ResponseStatus
    model: str
    output: list[OutputItem] = field(default_factory=list)
    usage: ResponseUsage | None = None
    error: Failure | None = None
    incomplete_details: IncompleteDetails | None = None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: ReasoningOptions
    temperature: float
    text: TextOptions
    tool_choice: str | ChosenTools
    tools: list[OfferedTool]
    top_logprobs: int
    top_p: float
    truncation: str


class InputTokenCount(Reply):
    """The length of a request's prompt."""

    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"


class SequencedEvent(NamedEvent, kw_only=True):
    """An event of a stream. The dialect numbers each as it is sent."""

    sequence_number: int = 0


class ResponseEvent(SequencedEvent):
    """The response at the stream's start or end. Only the last event has `timings`."""

    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: ResponseObject
    timings: Timings | UnsetType = UNSET


class ItemEvent(SequencedEvent):
    """An item, empty at its start or whole at its end."""

    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class InItemEvent(SequencedEvent, kw_only=True):
    """An event within an item. A call has no parts, and the one part of any other item has one of the two indexes."""

    item_id: str
    output_index: int
    content_index: int | UnsetType = UNSET
    summary_index: int | UnsetType = UNSET


class PartEvent(InItemEvent):
    """An item's part, empty at its start or whole at its end."""

    part: OutputText | ReasoningText | SummaryText


class DeltaEvent(InItemEvent):
    """More of a part's text, or of a call's arguments."""

    delta: str
    logprobs: list[ChosenLogprob] | UnsetType = UNSET


class TextDoneEvent(InItemEvent):
    """A part's whole text."""

    text: str
    logprobs: list[ChosenLogprob] | UnsetType = UNSET


class ArgumentsDoneEvent(InItemEvent):
    """A call's whole arguments. Clients of earlier versions of the API require `name`."""

    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class InputDoneEvent(InItemEvent):
    """A custom tool's whole input."""

    type: Literal["response.custom_tool_call_input.done"]
    input: str


class ErrorEvent(SequencedEvent):
    """The last event of a stream that failed. It has the error twice, since the SDK raises only on `error`."""

    type: Literal["error"]
    code: str
    message: str
    param: str | None
    error: ErrorDetails
    error_type: str
    timings: Timings


EVENT_TYPES = (
    ResponseEvent,
    ItemEvent,
    PartEvent,
    DeltaEvent,
    TextDoneEvent,
    ArgumentsDoneEvent,
    InputDoneEvent,
    ErrorEvent,
)
