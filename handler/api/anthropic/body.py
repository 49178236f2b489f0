"""The body of a Messages request, and the chat body that it becomes."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mainstay.handler.api import over_chat
from mainstay.handler.api.anthropic.content import InputBlock, InputMessage, chat_messages, referenced_tools
from mainstay.handler.api.body import Json
from mainstay.handler.api.openai.chat import ChatBody
from mainstay.handler.api.over_chat import ChatExtensions, unsupported_type, without_reasoning_before
from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input.messages import Message
from mainstay.handler.input.structured_output import NamedSchema, ResponseFormat
from mainstay.handler.input.tool_choice import Function, NamedToolChoice, Tool
from mainstay.handler.input.validation import require

_REFUSED = {
    "compaction": "shorten the conversation in the client",
    "container": "no code is run here",
    "mcp_servers": "connect to them in the client, and send their tools in `tools`",
    "thread": "nothing is stored, so send the whole conversation in `messages`",
}


class ClientTool(Struct):
    """A tool on offer. Only one that the caller describes and runs can be served."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None

    def for_chat(self, field: str) -> Tool:
        if self.type not in (None, "custom"):
            raise unsupported_type(field, self.type, "only a tool with your own `input_schema` can be served")
        if self.allowed_callers and "direct" not in self.allowed_callers:
            raise Unsupported(f"{field}.allowed_callers", "only the model calls tools, so list `direct`")
        if self.input_schema is None:
            raise Invalid(f"`{field}.input_schema` is required", f"{field}.input_schema")
        examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(Function(name=self.name, description=description, parameters=self.input_schema, strict=self.strict))


class ToolPolicy(Struct):
    """A `tool_choice`: whether the model may call a tool, must call any, must call the one named, or may call none."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | NamedToolChoice:
        if self.type == "tool":
            return NamedToolChoice(name=self.name)
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Struct):
    """Whether the model reasons, for how many tokens at most, and whether the reply shows it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(gt=0)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Struct):
    """The schema that the answer is held to."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    """The answer's format, and the effort of the reasoning."""

    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: Any = None


class KeptTurns(Struct):
    """How many of the latest turns keep their thinking."""

    type: str
    value: int = 1


class ContextEdit(Struct):
    """A way in which the server is to shorten the conversation."""

    type: str
    keep: KeptTurns | Literal["all"] | None = None

    def apply(self, field: str, messages: list[Message]) -> list[Message]:
        if not self.type.startswith("clear_thinking"):
            raise unsupported_type(field, self.type, "only thinking is cleared, so shorten the rest in the client")
        keep = self.keep or KeptTurns("thinking_turns")
        if keep == "all" or keep.type == "all":
            return messages
        require(keep.value > 0, f"{field}.keep.value", "must be strictly positive", keep.value)
        turn_starts: list[int] = []  # of those with thinking; a turn goes on through its tools' results
        start = 0
        for index, message in enumerate(messages):
            if message.role == "user":
                start = index
            elif message.reasoning and start not in turn_starts[-1:]:
                turn_starts.append(start)
        return without_reasoning_before(min(turn_starts[-keep.value :], default=0), messages)


class ContextManagement(Struct):
    """The edits to make to the conversation."""

    edits: list[ContextEdit] = []


class Resumption(Struct):
    """Whether a long turn may be paused. None ever is, so there is no `token` to go on from."""

    token: str | None = None


class MessagesBody(ChatExtensions, kw_only=True):
    """A request for the next turn of a conversation, or for the count of its tokens."""

    messages: list[InputMessage]
    system: str | list[InputBlock] | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] = msgspec.field(default_factory=list)
    tools: list[ClientTool] = msgspec.field(default_factory=list)
    tool_choice: ToolPolicy | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # where earlier SDKs put `output_config.format`
    context_management: ContextManagement | None = None
    resumption: Resumption | None = None

    def chat_body(self) -> ChatBody:
        config = self.output_config or OutputConfig()
        if config.task_budget:
            raise Unsupported("output_config.task_budget", "limit each turn with `max_tokens`")
        if self.resumption and self.resumption.token:
            raise Unsupported("resumption.token", "nothing is stored, so send the whole request again")
        tool_choice = self.tool_choice or ToolPolicy()
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return self.as_chat(
            messages=self._messages(),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences + stop,
            tools=self._tools(tool_choice.name),
            tool_choice=tool_choice.for_chat(),
            parallel_tool_calls=not tool_choice.disable_parallel_tool_use,
            response_format=self._response_format(config.format or self.output_format),
            reasoning_effort=config.effort,
            enable_thinking=self._enable_thinking(config.effort),
        )

    def _messages(self) -> list[Message]:
        messages = chat_messages(self.system, self.messages)
        for index, edit in enumerate(self.context_management.edits if self.context_management else ()):
            messages = edit.apply(f"context_management.edits[{index}]", messages)
        return messages

    def _tools(self, chosen: str | None) -> list[Tool]:
        loaded = referenced_tools(self.messages) | {chosen}
        tools = [(tool, tool.for_chat(f"tools[{index}]")) for index, tool in enumerate(self.tools)]
        return [for_chat for tool, for_chat in tools if not tool.defer_loading or tool.name in loaded]

    def _response_format(self, format: OutputFormat | None) -> ResponseFormat | None:
        if format is None:
            return None
        if self.response_format:
            raise Invalid("only one constraint may be given. Given: `output_config.format` and a response format")
        return ResponseFormat(type="json_schema", json_schema=NamedSchema(schema=format.schema))

    def _enable_thinking(self, effort: str | None) -> bool | None:
        """Return the template's switch. It is off unless asked for, since callers take the first block for text."""
        if self.thinking:
            return self.thinking.type != "disabled"
        is_set_otherwise = effort or {"enable_thinking", "thinking"} & (self.chat_template_kwargs or {}).keys()
        return None if is_set_otherwise else False


def parse_body(body: Json) -> MessagesBody:
    return over_chat.parse_body(body, MessagesBody, _REFUSED)
