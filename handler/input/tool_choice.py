"""The tools that a request offers, and which of them the model may or must call.

The types follow OpenAI's chat API, as templates do. A dialect with other shapes maps its own to them.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from mainstay.handler.errors import Invalid


class Function(Struct):
    """A function that the model may call. With `strict`, its arguments are held to the schema or it is refused."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's name for `parameters`
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters or self.arguments or {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(Struct):
    """A tool on offer, which is always a function."""

    function: Function
    type: Literal["function"] = "function"

    def for_template(self) -> dict[str, Any]:
        function = self.function
        described = {"name": function.name, "description": function.description or "", "parameters": function.schema}
        return {"type": "function", "function": described}


class FunctionName(Struct):
    """The function that a `tool_choice` names."""

    name: str


class ToolName(Struct):
    """Names a function, in the chat API's way or directly."""

    function: FunctionName | None = None
    name: str | None = None


class AllowedTools(Struct):
    """The functions that may be called in this turn. The prompt still shows all, so that its prefix stays cached."""

    mode: Literal["auto", "required"]
    tools: list[ToolName]


class NamedToolChoice(ToolName):
    """A `tool_choice` that forces a call of one function, or with `allowed_tools` narrows the choice to some."""

    allowed_tools: AllowedTools | None = None


class ToolChoice(NamedTuple):
    """Which functions the model may call, and whether it must call one."""

    mode: Literal["none", "auto", "required", "named"]
    functions: Sequence[Function] = ()
    is_narrowed: bool = False  # the prompt shows other functions too

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        return {function.name: function.schema for function in self.functions}

    @property
    def strict_names(self) -> set[str]:
        """The functions whose calls must be held to their schemas. The others' are held where that can be done."""
        return {function.name for function in self.functions if function.strict or self.forced}


NO_TOOLS = ToolChoice("none")


def resolve_tool_choice(tools: list[Tool], requested: str | NamedToolChoice | None) -> ToolChoice:
    """Check the tools and `tool_choice`, and return what they allow."""
    functions = _functions_by_name(tools)
    if requested == "none" or (not tools and requested in (None, "auto")):
        return NO_TOOLS
    if not tools:
        raise Invalid("`tool_choice` asks for a call, but there are no `tools`", "tool_choice")
    if requested in (None, "auto", "required"):
        return ToolChoice("required" if requested == "required" else "auto", list(functions.values()))
    if isinstance(requested, NamedToolChoice) and requested.allowed_tools:
        return _narrowed(functions, requested.allowed_tools)
    name = (requested.function or requested).name if isinstance(requested, NamedToolChoice) else requested
    if name not in functions:
        raise Invalid("`tool_choice` must be `auto`, `none`, `required` or name one of the `tools`", "tool_choice")
    return ToolChoice("named", [functions[name]])


def _narrowed(functions: dict[str, Function], allowed: AllowedTools) -> ToolChoice:
    names = {(tool.function or tool).name for tool in allowed.tools}
    if not names <= functions.keys():
        raise Invalid("each of the allowed tools in `tool_choice` must name one of the `tools`", "tool_choice")
    if not names and allowed.mode == "required":
        raise Invalid("`tool_choice` asks for a call, but allows no tool", "tool_choice")
    chosen = [function for name, function in functions.items() if name in names]
    return ToolChoice(allowed.mode, chosen, is_narrowed=len(chosen) < len(functions)) if chosen else NO_TOOLS


def _functions_by_name(tools: list[Tool]) -> dict[str, Function]:
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        field = f"tools[{index}].function"
        name = tool.function.name
        if not name or name in functions or not set(name).isdisjoint("[{<> \t\r\n"):
            rule = "must be unique, not empty, and without spaces or brackets"
            raise Invalid(f"`{field}.name` {rule}", f"{field}.name")
        types = tool.function.schema.get("type") or "object"
        if "object" not in (types if isinstance(types, list) else [types]):
            rule = f"must be a schema of the type `object`, and that of the tool `{name}` is not"
            raise Invalid(f"`{field}.parameters` {rule}", f"{field}.parameters")
        functions[name] = tool.function
    return functions
