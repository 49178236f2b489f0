"""The shapes of the replies, for the OpenAPI description. The tests hold real replies to them."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from mainstay.handler.input.tokenizer import TokenSpan
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.processor import Finish
from mainstay.handler.protocol.run_dir import Incident, State


class _Reply(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Error(_Reply):
    """`error` is a message for TGI's bodies, and OpenAI's error object for OpenAI's. It may end a stream."""

    error: str | dict[str, Any]
    error_type: str
    timings: Timings | UnsetType = UNSET


class PrefillToken(_Reply):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class Summary(_Reply):
    finish_reason: Finish
    generated_tokens: int
    seed: int | None


class BestOfSequence(Summary):
    generated_text: str
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | UnsetType = UNSET


class Details(Summary):
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | UnsetType = UNSET
    best_of_sequences: list[BestOfSequence] | UnsetType = UNSET


class Generated(_Reply):
    generated_text: str
    details: Details | UnsetType = UNSET


class StreamDetails(Summary):
    input_length: int


class TokenEvent(_Reply):
    index: int
    token: Token
    generated_text: str | None
    details: StreamDetails | None
    top_tokens: list[Token] | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET


class Usage(_Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class _Choice(_Reply):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None


class _Envelope(_Reply):
    id: str
    created: int
    model: str
    system_fingerprint: str


class CompletionLogprobs(_Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Envelope):
    """A whole reply, or a chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: Usage | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET


class Logprob(_Reply):
    token: str
    logprob: float | None
    bytes: list[int]


class ChosenLogprob(Logprob):
    top_logprobs: list[Logprob]


class ChatLogprobs(_Reply):
    content: list[ChosenLogprob]


class CalledFunction(_Reply):
    arguments: str
    name: str | UnsetType = UNSET


class ToolCall(_Reply):
    """In a stream, `index` says which call a piece is of, and only its first has the names."""

    function: CalledFunction
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    index: int | UnsetType = UNSET


class AssistantMessage(_Reply):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class ChunkChoice(_Choice):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunk(_Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: Usage | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET


class ChatTokens(_Reply):
    tokenize_response: list[TokenSpan]
    templated_text: str


class Model(_Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class Models(_Reply):
    object: Literal["list"]
    data: list[Model]


class Info(Struct):
    """Among others."""

    model_id: str
    model_dtype: str
    model_device_type: str
    max_concurrent_requests: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_total_tokens: int
    version: str


class ServerStatus(Struct):
    """Among others."""

    state: State
    healthy: bool
    engine_pids: list[int]
    standby_ready: bool
    restarts: int
    running: int
    queued: int
    kv_tokens_total: int
    kv_tokens_used: int
    incidents: list[Incident]
