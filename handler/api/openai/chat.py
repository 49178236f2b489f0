"""OpenAI's chat dialect, `/v1/chat/completions`. The prompt and the grammar are built by `input/chat.py`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, cast

from msgspec import UNSET, Raw, UnsetType, json

from mainstay.handler.api.base import Reply
from mainstay.handler.api.openai import base
from mainstay.handler.api.openai.base import Envelope, OpenAI, OpenAIBody, OpenAIFinishReason, Usage
from mainstay.handler.api.routes import GenerationRoute
from mainstay.handler.errors import Invalid
from mainstay.handler.generation.choice import Choice
from mainstay.handler.input.chat import Conversation, chat_request
from mainstay.handler.input.messages import Message
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tool_choice import NamedToolChoice, Tool
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.tools.history import short_id
from mainstay.handler.tools.output import Part, join_parts


class ChatBody(OpenAIBody):
    """A request for the next turn of a conversation."""

    messages: list[Message]
    max_completion_tokens: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool | None = None
    tools: list[Tool] | None = None
    tool_choice: str | NamedToolChoice | None = None
    tool_prompt: str | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def conversation(self) -> Conversation:
        return Conversation(
            messages=self.messages,
            tools=self.tools or [],
            tool_choice=self.tool_choice,
            tool_prompt=self.tool_prompt,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
            enable_thinking=self.enable_thinking,
            template_kwargs=self.chat_template_kwargs or {},
        )


class Logprob(Reply):
    """A token with its log-probability. `bytes` may be part of a character."""

    token: str
    logprob: float | None
    bytes: list[int]


class ChosenLogprob(Logprob):
    """A generated token, with the likeliest at its position."""

    top_logprobs: list[Logprob]


class ChatLogprobs(Reply):
    """An item for each generated token."""

    content: list[ChosenLogprob]


class CalledFunction(Reply, kw_only=True):
    """The function of a tool call. In a stream, `arguments` comes in parts, and only the first has `name`."""

    name: str | UnsetType = UNSET
    arguments: str


class ToolCall(Reply, kw_only=True):
    """A tool call. In a stream, `index` says which call a delta is of, and only the first has `id` and `type`."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: CalledFunction


class AssistantMessage(Reply):
    """The model's turn, or a delta of it. Reasoning has two names, since clients differ."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Reply):
    """A choice of an unstreamed reply."""

    index: int
    logprobs: ChatLogprobs | None
    message: AssistantMessage
    finish_reason: OpenAIFinishReason | None
    stop_reason: str | int | None


class ChatCompletion(Envelope):
    """An unstreamed reply."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class ChunkChoice(Reply):
    """What one chunk adds to a choice."""

    index: int
    logprobs: ChatLogprobs | None
    delta: AssistantMessage
    finish_reason: OpenAIFinishReason | None
    stop_reason: str | int | None


class ChatChunk(Envelope):
    """A chunk of a stream."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]


class Chat(OpenAI):
    """Answers a conversation with content, reasoning and tool calls."""

    prompt_key = "messages"
    body_type = ChatBody
    reply_type = ChatCompletion
    event_types = (ChatChunk,)
    span_name = "chat_completions"
    id_prefix = "chatcmpl"

    def requests(self) -> list[GenerateRequest]:
        body = base.parse_body(self.body, ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise Invalid("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        self._include_reasoning = body.include_reasoning is not False
        state = self.context.state
        request = chat_request(
            body.conversation(),
            state.tokenizer,
            state.chat_template,
            self.context.should_abort,
            constraint=body.constraint(),
            ignore_eos=body.ignores_eos,
        )
        limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        request = replace(
            request,
            limit_field=limit_field,
            top_field="top_logprobs",
            add_special_tokens=bool(body.add_special_tokens),
            max_new_tokens=getattr(body, limit_field),
            default_new_tokens=state.settings.default_max_new_tokens,
        )
        top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        return [self.with_parameters(request, body, top_logprobs)]

    def reply(self) -> ChatCompletion:
        choices = [
            ChatChoice(
                index=choice.index,
                logprobs=self._logprobs(choice, choice.outputs),
                message=self._message(choice),
                finish_reason=_finish_reason(choice),
                stop_reason=base.stop_reason(choice),
            )
            for choice in self.context.choices
        ]
        return ChatCompletion(object="chat.completion", choices=choices, usage=self.usage(), **self.envelope_fields)

    def opening_choices(self) -> list[ChunkChoice]:
        # The SDK joins every repeated string, so the role is sent once, in a chunk of its own. It also takes an index
        # for a position in a list, so all choices are opened at once and in order.
        role = AssistantMessage(role="assistant", content="")
        return [_chunk_choice(choice, role) for choice in self.context.choices]

    def chunk_choices(self, choice: Choice, output: TokenOutput) -> list[ChunkChoice]:
        added = [_chunk_choice(choice, _delta(choice, part)) for part in self._visible(output.parts)]
        if not added:  # every token has a chunk
            may_call_tools = choice.request.params.tool_choice.functions
            added = [_chunk_choice(choice, AssistantMessage() if may_call_tools else AssistantMessage(content=""))]
        last = added[-1]
        last.logprobs = self._logprobs(choice, [output])
        if output.finish_reason:
            last.finish_reason = _finish_reason(choice)
            last.stop_reason = base.stop_reason(choice)
        return added

    def chunk(self, choices: list[ChunkChoice]) -> ChatChunk:
        return ChatChunk(object="chat.completion.chunk", choices=choices, **self.envelope_fields)

    def _visible(self, parts: Iterable[Part]) -> list[Part]:
        return [part for part in parts if part.kind != "reasoning" or self._include_reasoning]

    def _message(self, choice: Choice) -> AssistantMessage:
        joined = join_parts(self._visible(choice.processor.parts))
        message = AssistantMessage(role="assistant", content=joined.content)
        if joined.reasoning:
            message.reasoning = message.reasoning_content = joined.reasoning
        if joined.calls:
            message.tool_calls = [
                _tool_call(choice, index, name, arguments) for index, (name, arguments) in enumerate(joined.calls)
            ]
        if not joined.content and (joined.reasoning or joined.calls):
            message.content = None
        return message

    def _logprobs(self, choice: Choice, outputs: list[TokenOutput]) -> ChatLogprobs | None:
        if not choice.request.params.sampling.logprobs:
            return None
        return ChatLogprobs([self._chosen_logprob(output) for output in outputs])

    def _chosen_logprob(self, output: TokenOutput) -> ChosenLogprob:
        tokenizer = self.context.state.tokenizer
        top = [
            Logprob(tokenizer.token_text(id), logprob, list(tokenizer.token_bytes(id))) for id, logprob in output.top
        ]
        id = output.id
        chosen = ChosenLogprob(tokenizer.token_text(id), output.logprob, list(tokenizer.token_bytes(id)), top)
        # Encoded at once, since as objects a long reply's logprobs take several times the memory.
        return cast(ChosenLogprob, Raw(json.encode(chosen)))


def _finish_reason(choice: Choice) -> OpenAIFinishReason | None:
    tool_choice = choice.request.params.tool_choice
    parsed = choice.processor.parser.output
    call_cut_off = parsed.calls_completed < parsed.calls_begun
    call_missing = tool_choice.forced and not parsed.calls_completed
    if call_cut_off or call_missing:
        return "length"
    reason = base.finish_reason(choice)
    if reason == "stop" and parsed.calls_begun and tool_choice.mode != "named":
        return "tool_calls"
    return reason


def _chunk_choice(choice: Choice, delta: AssistantMessage) -> ChunkChoice:
    return ChunkChoice(index=choice.index, logprobs=None, delta=delta, finish_reason=None, stop_reason=None)


def _delta(choice: Choice, part: Part) -> AssistantMessage:
    if part.kind == "content":
        return AssistantMessage(content=part.text)
    if part.kind == "reasoning":
        return AssistantMessage(reasoning=part.text, reasoning_content=part.text)
    if part.kind == "name":
        call = _tool_call(choice, part.call_index, name=part.text, arguments="")
    else:
        call = ToolCall(function=CalledFunction(arguments=part.text))
    call.index = part.call_index
    return AssistantMessage(tool_calls=[call])


def _tool_call(choice: Choice, call_index: int, name: str, arguments: str) -> ToolCall:
    id = short_id(f"{choice.tracked.submit.key} {call_index}")  # the only kind that Mistral's templates take back
    return ToolCall(id=id, type="function", function=CalledFunction(name=name, arguments=arguments))


ROUTES = [GenerationRoute("/v1/chat/completions", "OpenAI's chat", Chat)]
