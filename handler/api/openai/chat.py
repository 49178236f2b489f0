"""OpenAI's chat dialect, `/v1/chat/completions`. The prompt and the grammar are built by `input/chat.py`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, cast

from msgspec import UNSET, Raw, UnsetType, json

from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import Json
from mainstay.handler.api.openai import base
from mainstay.handler.api.openai.base import Envelope, OpenAI, OpenAIBody, OpenAIFinishReason, Usage
from mainstay.handler.api.openai.chat_forms import CallForms, custom_input, in_usual_forms
from mainstay.handler.api.routes import GenerationRoute
from mainstay.handler.errors import Invalid
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.chat import Conversation, chat_request
from mainstay.handler.input.messages import Message
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.input.tool_choice import NamedToolChoice, Tool
from mainstay.handler.output.content_tokens import ContentToken, ContentTokens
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
        constraint = self.constraint()
        return Conversation(
            messages=self.messages,
            tools=self.tools or [],
            tool_choice=self.tool_choice,
            tool_prompt=self.tool_prompt,
            answer_schema=constraint.schema if constraint else None,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
            enable_thinking=self.enable_thinking,
            template_kwargs=self.chat_template_kwargs or {},
        )


def parse_chat(body: Json) -> tuple[ChatBody, CallForms]:
    """Return a chat body in the usual forms, and the forms in which it wants calls back."""
    body, call_forms = in_usual_forms(body)
    return base.parse_body(body, ChatBody), call_forms


class Logprob(Reply):
    """A token with its log-probability. `bytes` may be part of a character."""

    token: str
    logprob: float | None
    bytes: list[int]


class ChosenLogprob(Logprob):
    """A generated token, with the likeliest at its position."""

    top_logprobs: list[Logprob]


class ChatLogprobs(Reply):
    """An item for each token of the content."""

    content: list[ChosenLogprob]


class CalledFunction(Reply, kw_only=True):
    """The function of a tool call. In a stream, `arguments` comes in parts, and only the first has `name`."""

    name: str | UnsetType = UNSET
    arguments: str


class CalledCustomTool(Reply, kw_only=True):
    """The custom tool of a tool call. In a stream, `name` comes first, and then the whole `input`."""

    name: str | UnsetType = UNSET
    input: str


class ToolCall(Reply, kw_only=True):
    """A tool call. In a stream, `index` says which call a delta is of, and only the first has `id` and `type`."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET
    function: CalledFunction | UnsetType = UNSET
    custom: CalledCustomTool | UnsetType = UNSET


class AssistantMessage(Reply):
    """The model's turn, or a delta of it. Reasoning has two names, since clients differ."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET
    function_call: CalledFunction | UnsetType = UNSET  # in their place, for a request that has `functions`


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
        body, self._call_forms = parse_chat(self.body)
        if body.top_logprobs and not body.logprobs:
            raise Invalid("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        self._include_reasoning = body.include_reasoning is not False
        state = self.context.state
        self._content_tokens: dict[Choice, ContentTokens] = defaultdict(lambda: ContentTokens(state.tokenizer))
        self._open_custom_calls: dict[Choice, int] = {}  # the index of a streamed call whose input is yet to be sent
        return [self.with_choices(turn_request(self.context, body), body)]

    def reply(self) -> ChatCompletion:
        choices = [
            ChatChoice(
                index=choice.index,
                logprobs=self._logprobs(choice, choice.outputs),
                message=self._message(choice),
                finish_reason=self._finish_reason(choice),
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
        deltas = [delta for part in self._visible(output.parts) for delta in self._deltas(choice, part)]
        if output.finish_reason:
            deltas += self._close_custom_call(choice)
        added = [_chunk_choice(choice, delta) for delta in deltas]
        if not added:  # every token has a chunk
            may_call_tools = choice.request.params.tool_choice.functions
            added = [_chunk_choice(choice, AssistantMessage() if may_call_tools else AssistantMessage(content=""))]
        last = added[-1]
        last.logprobs = self._logprobs(choice, [output])
        if output.finish_reason:
            last.finish_reason = self._finish_reason(choice)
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
        calls = [self._tool_call(choice, index, *call) for index, call in enumerate(joined.calls)]
        if calls and self._call_forms.deprecated:
            message.function_call = calls[0].function
        elif calls:
            message.tool_calls = calls
        if not joined.content and (joined.reasoning or joined.calls):
            message.content = None
        return message

    def _deltas(self, choice: Choice, part: Part) -> list[AssistantMessage]:
        if part.kind == "content":
            return [AssistantMessage(content=part.text)]
        if part.kind == "reasoning":
            return [AssistantMessage(reasoning=part.text, reasoning_content=part.text)]
        if part.kind == "arguments":
            call = ToolCall(function=CalledFunction(arguments=part.text))
            return [] if choice in self._open_custom_calls else [self._call_delta(call, part.call_index)]
        closing = self._close_custom_call(choice)
        if part.text in self._call_forms.custom_tools:
            self._open_custom_calls[choice] = part.call_index
        call = self._tool_call(choice, part.call_index, name=part.text, arguments="")
        return [*closing, self._call_delta(call, part.call_index)]

    def _close_custom_call(self, choice: Choice) -> list[AssistantMessage]:
        """Return the delta with a custom tool's input, if the choice's latest call was of one."""
        call_index = self._open_custom_calls.pop(choice, None)
        if call_index is None:
            return []
        _, arguments = join_parts(choice.processor.parts).calls[call_index]
        return [self._call_delta(ToolCall(custom=CalledCustomTool(input=custom_input(arguments))), call_index)]

    def _call_delta(self, call: ToolCall, call_index: int) -> AssistantMessage:
        if self._call_forms.deprecated:
            return AssistantMessage(function_call=call.function)
        call.index = call_index
        return AssistantMessage(tool_calls=[call])

    def _tool_call(self, choice: Choice, call_index: int, name: str, arguments: str) -> ToolCall:
        id = call_id(choice, call_index)
        if name in self._call_forms.custom_tools:
            return ToolCall(id=id, type="custom", custom=CalledCustomTool(name=name, input=custom_input(arguments)))
        return ToolCall(id=id, type="function", function=CalledFunction(name=name, arguments=arguments))

    def _finish_reason(self, choice: Choice) -> OpenAIFinishReason | None:
        reason = turn_finish_reason(choice)
        return "function_call" if reason == "tool_calls" and self._call_forms.deprecated else reason

    def _logprobs(self, choice: Choice, outputs: list[TokenOutput]) -> ChatLogprobs | None:
        if not choice.request.params.sampling.logprobs:
            return None
        content_tokens = self._content_tokens[choice]
        tokens = [token for output in outputs for token in content_tokens.add(output)]
        return ChatLogprobs([chosen_logprob(self.context.state.tokenizer, token) for token in tokens])


def turn_request(context: RequestContext, body: ChatBody) -> GenerateRequest:
    """Return a chat body's request. Responses and Messages rewrite their bodies as chat bodies, and call this too."""
    state = context.state
    request = chat_request(
        body.conversation(),
        state.tokenizer,
        state.chat_template,
        context.should_abort,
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
    return base.apply_parameters(context, request, body, top_logprobs)


def call_id(choice: Choice, call_index: int) -> str:
    return short_id(f"{choice.tracked.submit.key} {call_index}")  # the only kind that Mistral's templates take back


def chosen_logprob(tokenizer: Tokenizer, token: ContentToken) -> ChosenLogprob:
    output = token.output
    top = [Logprob(tokenizer.token_text(id), logprob, list(tokenizer.token_bytes(id))) for id, logprob in output.top]
    chosen = ChosenLogprob(token.data.decode(errors="replace"), output.logprob, list(token.data), top)
    # Encoded at once, since as objects a long reply's logprobs take several times the memory.
    return cast(ChosenLogprob, Raw(json.encode(chosen)))


def turn_finish_reason(choice: Choice) -> OpenAIFinishReason | None:
    """Return why a turn ended. A call that is cut off, or a forced one that is missing, counts as `length`."""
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


ROUTES = [GenerationRoute("/v1/chat/completions", "OpenAI's chat", Chat)]
