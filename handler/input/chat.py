"""The messages and tools of a chat body, checked and put as templates expect them."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input import limits
from mainstay.handler.tools import history


class ContentPart(Struct):
    type: str
    text: str | None = None


class Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: Called
    id: str | int | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | int | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: Any = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's name for `parameters`
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters or self.arguments or {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"

    def for_template(self) -> history.Message:
        given = self.function
        described = {"name": given.name, "description": given.description or "", "parameters": given.schema}
        return {"type": "function", "function": described}


class Named(Struct):
    name: str


class NamedChoice(Struct):
    function: Named | None = None
    name: str | None = None


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required", "named"]
    functions: list[Function]  # those that may be called

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        return {each.name: each.schema for each in self.functions}


def offer(tools: list[Tool], choice: str | NamedChoice | None) -> ToolChoice:
    by_name: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        field, name = f"tools[{index}].function", tool.function.name
        if not name or name in by_name or not set(name).isdisjoint("[{<> \t\r\n"):
            rule = "must be unique, not empty, and without spaces or brackets"
            raise Invalid(f"`{field}.name` {rule}", f"{field}.name")
        if tool.function.schema.get("type", "object") != "object":
            raise Invalid(f"`{field}.parameters` must be a schema of the type `object`", f"{field}.parameters")
        by_name[name] = tool.function
    if choice == "none" or (not tools and choice in (None, "auto")):
        return ToolChoice("none", [])
    if not tools:
        raise Invalid("`tool_choice` asks for a call, but there are no `tools`", "tool_choice")
    if choice in (None, "auto", "required"):
        return ToolChoice("required" if choice == "required" else "auto", list(by_name.values()))
    wanted = (choice.function or choice).name if isinstance(choice, NamedChoice) else choice
    if wanted not in by_name:
        raise Invalid("`tool_choice` must be `auto`, `none`, `required` or name one of the `tools`", "tool_choice")
    return ToolChoice("named", [by_name[wanted]])


def for_template(messages: list[Message]) -> Iterator[history.Message]:
    limits.at_most(limits.MAX_MESSAGES, messages, "messages", "messages")
    names: dict[str, str] = {}  # of the tools that were called, by the call's id
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        if message.function_call:
            raise Unsupported(f"{field}.function_call", "use `tool_calls`")
        # Templates do not know `developer`: some drop it silently.
        role = "system" if message.role == "developer" else message.role
        plain: history.Message = {"role": role, "content": _content(field, message)}
        if message.tool_calls:  # some templates ask only whether the key is there
            if role != "assistant":
                raise Invalid(f"`{field}.tool_calls` needs the role `assistant`", f"{field}.tool_calls")
            limits.at_most(limits.MAX_CALLS_A_MESSAGE, message.tool_calls, f"{field}.tool_calls", "calls")
            plain["tool_calls"] = [
                _call(f"{field}.tool_calls[{at}]", each) for at, each in enumerate(message.tool_calls)
            ]
            names |= {each["id"]: each["function"]["name"] for each in plain["tool_calls"]}
        name = message.name
        if role == "tool":
            plain["tool_call_id"] = _id(message.tool_call_id)
            name = name or names.get(plain["tool_call_id"])
        if name:
            plain["name"] = name
        if thought := message.reasoning or message.reasoning_content:
            plain["reasoning"] = plain["reasoning_content"] = thought
        yield plain


def _content(field: str, message: Message) -> str:
    content = message.content
    if content is None and message.role != "assistant":
        raise Invalid(f"`{field}.content` is required", f"{field}.content")
    if not isinstance(content, list):
        return content or ""
    if any(part.type != "text" or part.text is None for part in content):
        raise Unsupported(f"{field}.content", "each part must have the type `text`, and a `text`")
    return "\n".join(part.text or "" for part in content)


def _call(field: str, call: ToolCall) -> history.Message:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.convert(limits.decode_json(arguments), dict[str, Any] | None) or {}
        except msgspec.DecodeError as error:
            field += ".function.arguments"
            raise Invalid(f"`{field}` must be a JSON object, or one in a string: {error}", field) from error
    return {"id": _id(call.id), "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _id(given: str | int | None) -> str:
    return "" if given is None else str(given)
