"""The body of a Responses request, and the chat body that it becomes."""

from typing import Any, Literal

from msgspec import Struct, field

from mainstay.handler.api import over_chat
from mainstay.handler.api.body import Json
from mainstay.handler.api.openai.chat import ChatBody
from mainstay.handler.api.openai.responses.items import InputItem, chat_message
from mainstay.handler.api.openai.responses.tools import ChosenTools, OfferedTool, callees
from mainstay.handler.api.over_chat import ChatExtensions, join_runs, text_part, without_reasoning_before
from mainstay.handler.errors import Invalid
from mainstay.handler.input.messages import Message
from mainstay.handler.input.structured_output import NamedSchema, ResponseFormat

_STATELESS = "nothing is stored, so send the whole conversation in `input`"
_REFUSED = {
    "background": "nothing is stored, so wait for the response or stream it",
    "context_management": 'shorten the conversation in the client, or send `"truncation": "auto"`',
    "conversation": _STATELESS,
    "moderation": "no moderation model is served",
    "personality": "describe it in `instructions`",
    "previous_response_id": _STATELESS,
    "prompt": "no prompt template is stored, so send its text in `instructions`",
}
# No open model has a switch for it, so it is asked for in words.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Answer in full detail."}


class TextFormat(Struct, omit_defaults=True):
    """What the answer is held to: nothing, any JSON object, or a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    """The answer's format and length."""

    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Struct, omit_defaults=True):
    """How hard the model reasons, where the reply shows that, and which earlier reasoning the model sees."""

    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # the earlier name of `summary`
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class PromptCacheOptions(Struct):
    """With `prewarm`, the prompt is cached and nothing is generated."""

    prewarm: bool | None = None


class ResponsesBody(ChatExtensions, kw_only=True):
    """A request for the next turn of a conversation, or for the count of its tokens."""

    input: str | list[InputItem] = field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[OfferedTool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] = field(default_factory=list)
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: PromptCacheOptions | None = None

    @property
    def wants_summary(self) -> bool:
        return bool(self.reasoning and (self.reasoning.summary or self.reasoning.generate_summary))

    def chat_body(self) -> ChatBody:
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages = self._messages(items)
        ends_unfinished = bool(items) and items[-1].is_unfinished_answer
        continues = ends_unfinished and bool(messages[-1].content) and not messages[-1].tool_calls
        return self.as_chat(
            messages=messages,
            continue_final_message=continues,
            max_tokens=self.max_output_tokens,
            tools=[callee.for_chat for callee in callees(self.tools)],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self._response_format(),
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            logprobs="message.output_text.logprobs" in self.include or bool(self.top_logprobs),
            top_logprobs=self.top_logprobs,
        )

    def _messages(self, items: list[InputItem]) -> list[Message]:
        verbosity = _VERBOSITY.get(self.text.verbosity or "") if self.text else None
        pieces = [Message("system", [text_part(text)]) for text in (self.instructions, verbosity) if text]
        pieces += [chat_message(f"input[{index}]", item) for index, item in enumerate(items)]
        messages = join_runs(pieces, roles=("system", "assistant"))
        if self.reasoning and self.reasoning.context == "current_turn":
            turn_start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
            return without_reasoning_before(turn_start, messages)
        return messages

    def _response_format(self) -> ResponseFormat | None:
        format = self.text.format if self.text else None
        if format is None or format.type == "text":
            return None
        if self.response_format:
            raise Invalid("only one constraint may be given. Given: `text.format` and a response format")
        if format.type == "json_object":
            return ResponseFormat(type="json_object")
        if format.schema is None or not format.name:
            raise Invalid("`text.format` of the type `json_schema` needs `name` and `schema`", "text.format")
        named = NamedSchema(format.schema, format.name, format.description, format.strict)
        return ResponseFormat(type="json_schema", json_schema=named)


def parse_body(body: Json) -> ResponsesBody:
    return over_chat.parse_body(body, ResponsesBody, _REFUSED)
