"""The tools and the `tool_choice` of a Responses request, and the chat functions that they become.

A custom tool becomes a function of one string, as in chat. A tool in a namespace gets the namespace into its name.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from mainstay.handler.api.body import convert
from mainstay.handler.api.openai import chat_forms
from mainstay.handler.api.over_chat import unsupported_type
from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input.tool_choice import AllowedTools, Function, NamedToolChoice, Tool, ToolName

_CALLERS_OWN = ("function", "custom")
_NOT_HOSTED = "only `function` and `custom` tools can be served, since no tool is run here"


def function_name(namespace: str | None, name: str) -> str:
    """Return the name under which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


class CustomFormat(Struct, omit_defaults=True):
    """Whether a custom tool's input is free text, or must match a grammar."""

    type: Literal["text", "grammar"]
    syntax: Literal["regex", "lark"] | None = None
    definition: str | None = None


class OfferedTool(Struct, omit_defaults=True):
    """A tool of any type, or a namespace of them."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[OfferedTool] | None" = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class Callee(NamedTuple):
    """A tool that the model may call: as the caller knows it, and as the model does."""

    name: str
    namespace: str | None
    is_custom: bool
    for_chat: Tool


def callees(tools: list[OfferedTool]) -> Iterator[Callee]:
    for index, tool in enumerate(tools):
        field = f"tools[{index}]"
        if tool.type != "namespace":
            yield _callee(field, tool, namespace=None)
            continue
        for inner_index, inner in enumerate(tool.tools or ()):
            yield _callee(f"{field}.tools[{inner_index}]", inner, namespace=tool)


def _callee(field: str, tool: OfferedTool, namespace: OfferedTool | None) -> Callee:
    if tool.type not in _CALLERS_OWN:
        raise unsupported_type(field, tool.type, _NOT_HOSTED)
    if tool.defer_loading:
        raise Unsupported(f"{field}.defer_loading", "there is no tool search, so leave it out")
    if tool.allowed_callers and "direct" not in tool.allowed_callers:
        raise Unsupported(f"{field}.allowed_callers", "only the model calls tools, so list `direct`")
    if not tool.name:
        raise Invalid(f"`{field}.name` is required", f"{field}.name")
    namespace_name = namespace.name if namespace else None
    name = function_name(namespace_name, tool.name)
    description = "\n".join(filter(None, [namespace.description if namespace else None, tool.description]))
    if tool.type == "custom":
        custom = chat_forms.Custom(name, description, _input_format(f"{field}.format", tool.format))
        for_chat = convert(chat_forms.as_function(custom, field), Tool)
    else:
        for_chat = Tool(Function(name, description, parameters=tool.parameters, strict=tool.strict))
    return Callee(tool.name, namespace_name, tool.type == "custom", for_chat)


def _input_format(field: str, format: CustomFormat | None) -> chat_forms.InputFormat | None:
    if format is None or format.type == "text":
        return None
    if format.syntax is None or format.definition is None:
        raise Invalid(f"`{field}` of the type `grammar` needs `syntax` and `definition`", field)
    return chat_forms.InputFormat(chat_forms.Grammar(format.syntax, format.definition))


class ChosenTools(Struct, omit_defaults=True):
    """A `tool_choice` that names one tool, or that lists the allowed ones."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ChosenTools] | None" = None

    def for_chat(self) -> NamedToolChoice:
        if self.type != "allowed_tools":
            return NamedToolChoice(name=self._function_name("tool_choice"))
        if self.mode is None or self.tools is None:
            raise Invalid("`tool_choice` of the type `allowed_tools` needs `mode` and `tools`", "tool_choice")
        names = [tool._function_name(f"tool_choice.tools[{index}]") for index, tool in enumerate(self.tools)]
        return NamedToolChoice(allowed_tools=AllowedTools(self.mode, [ToolName(name=name) for name in names]))

    def _function_name(self, field: str) -> str:
        if self.type not in _CALLERS_OWN:
            raise unsupported_type(field, self.type, _NOT_HOSTED)
        return function_name(self.namespace, self.name or "")
