"""Rewrites the rarer forms of a chat body to the usual ones, which are all that templates know.

The deprecated `functions` become tools. A custom tool, which takes free text, becomes a function of one string. A
refusal becomes the assistant's text. What is of the wrong type is left as it is, for the body's own type to refuse.
"""

import json
import re
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from mainstay.handler.api.body import Json, convert
from mainstay.handler.errors import Invalid, Unsupported

# Anthropic's bodies have `messages` too, so `/invocations` takes them for chat. It would lose what these keys ask for.
_ANTHROPIC_KEYS = (
    "system",
    "thinking",
    "output_config",
    "output_format",
    "context_management",
    "mcp_servers",
    "anthropic_version",
)
_ANTHROPIC_ROUTE = "send Anthropic's bodies to `/v1/messages`, or put `route=/v1/messages` in the custom attributes"

# The arguments of a custom tool's function, up to the last whole character of its input.
_INPUT = re.compile(
    r'\s*\{\s*"input"\s*:\s*"((?:[^"\\]++|\\["\\/bfnrt]|\\ud[89ab]\w\w\\ud[c-f]\w\w|\\u(?!d[89a-f])[0-9a-f]{4})*+)',
    re.IGNORECASE,
)


class Grammar(Struct):
    """What a custom tool's input must match."""

    syntax: Literal["regex", "lark"]
    definition: str


class InputFormat(Struct):
    """Whether a custom tool's input is free."""

    grammar: Grammar | None = None


class Custom(Struct):
    """A tool that takes one text."""

    name: str
    description: str | None = None
    format: InputFormat | None = None


class _OfferedTool(Struct):
    custom: Custom | None = None


class _Offers(Struct):
    """The parts of a body that offer tools in a rarer form."""

    tools: list[_OfferedTool] | None = None
    functions: list[Json] | None = None
    function_call: Literal["none", "auto"] | Json | None = None


class CallForms(NamedTuple):
    """The forms in which the reply must give calls back."""

    deprecated: bool = False  # as `function_call`
    custom_tools: frozenset[str] = frozenset()


def in_usual_forms(body: Json) -> tuple[Json, CallForms]:
    """Return a body that has only function tools and the usual messages, and the forms of the reply's calls."""
    for key in _ANTHROPIC_KEYS:
        if body.get(key):
            raise Invalid(f"`{key}` is no part of OpenAI's chat: {_ANTHROPIC_ROUTE}", key)
    offers = convert(body, _Offers)
    body = {key: value for key, value in body.items() if key not in ("functions", "function_call")}
    if isinstance(body.get("messages"), list):
        body["messages"] = _messages(body["messages"])
    if offers.functions:
        if offers.tools:
            raise Invalid("`functions` is the deprecated form of `tools`, so only one may be given", "functions")
        body["tools"] = [{"function": function} for function in offers.functions]
        body["parallel_tool_calls"] = False  # the reply has room for one
    if offers.function_call:
        if body.get("tool_choice") not in (None, offers.function_call):
            raise Invalid("`function_call` and `tool_choice` mean the same, so they cannot differ", "function_call")
        body["tool_choice"] = offers.function_call
    customs = {index: tool.custom for index, tool in enumerate(offers.tools or []) if tool.custom}
    if customs:
        body["tools"] = [
            as_function(customs[index], f"tools[{index}].custom") if index in customs else tool
            for index, tool in enumerate(body["tools"])
        ]
        body["tool_choice"] = _naming_functions(body.get("tool_choice"))
    return body, CallForms(bool(offers.functions), frozenset(custom.name for custom in customs.values()))


def custom_input(arguments: str) -> str:
    """Return a custom tool's input from the arguments of its function, which may have been cut off."""
    written = _INPUT.match(arguments)
    text: str = json.loads(f'"{written[1]}"', strict=False) if written else ""
    return text


def as_function(custom: Custom, field: str) -> Json:
    """Return a custom tool as a tool whose function takes one string."""
    text: Json = {"type": "string"}
    if grammar := custom.format and custom.format.grammar:
        if grammar.syntax == "lark":
            raise Unsupported(f"{field}.format.grammar.syntax", "models write the input inside JSON, so send a `regex`")
        text["pattern"] = f"^(?:{grammar.definition})$"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return {"function": {"name": custom.name, "description": custom.description, "parameters": schema, "strict": True}}


def _naming_functions(choice: Any) -> Any:
    """Return a `tool_choice`, or one of its allowed tools, with each custom tool named as a function."""
    match choice:
        case {"custom": dict(named)}:
            return {"function": named}
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return choice | {"allowed_tools": allowed | {"tools": list(map(_naming_functions, tools))}}
    return choice


def _messages(messages: list[Any]) -> list[Any]:
    rewritten = []
    call_id = None  # of the latest `function_call`, which had none
    for index, message in enumerate(messages):
        match message:
            case {"role": "function"}:
                message = message | {"role": "tool", "tool_call_id": call_id, "content": message.get("content") or ""}
            case {"role": "assistant"}:
                message = _assistant_message(message, f"messages[{index}]")
                if function := message.pop("function_call", None):
                    call_id = f"call_{index}"
                    message["tool_calls"] = message.get("tool_calls") or [{"id": call_id, "function": function}]
        rewritten.append(message)
    return rewritten


def _assistant_message(message: Json, field: str) -> Json:
    if message.get("audio"):
        raise Unsupported(f"{field}.audio", "no audio is made or kept, so send its transcript as `content`")
    message = message | {"content": message.get("content") or message.get("refusal")}
    if isinstance(message["content"], list):
        message["content"] = list(map(_as_text_part, message["content"]))
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = list(map(_as_function_call, message["tool_calls"]))
    return message


def _as_text_part(part: Any) -> Any:
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
    return part


def _as_function_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": text}}:
            return {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
    return call
