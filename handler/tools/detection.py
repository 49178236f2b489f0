"""Learns what a chat template can do with tools, by having it render some and reading the result back."""

import json
import re
from collections.abc import Callable
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

from mainstay.handler.tools import history
from mainstay.handler.tools.formats import FALLBACK_FORMAT, FORMATS
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.output import join_parts
from mainstay.handler.tools.parser import OutputParser, ParserConfig
from mainstay.handler.tools.reasoning import REASONING_FORMATS, THINK, ReasoningFormat
from mainstay.handler.tools.tool_format import ToolFormat

# Renders messages and tools, or returns "" if the template fails on them.
Renderer = Callable[[list[TemplateMessage], list[dict[str, Any]] | None], str]

# To learn whether a template renders a part of its input, one of these is put there and looked for in the prompt.
_NAME = "probe_tool"
_VALUE = "probe value"
_QUESTION = "probe question"
_RESULT = "probe result"

_ID = "a1B2c3D4e"
_ARGUMENTS = {"count": 2, "text": _VALUE}
_SCHEMA = {
    "type": "object",
    "properties": {"count": {"type": "integer", "description": ""}, "text": {"type": "string", "description": ""}},
    "required": ["count", "text"],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "", "parameters": _SCHEMA}}]
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_USER = {"role": "user", "content": _QUESTION}
_ANSWERED: list[TemplateMessage] = [_USER, {"role": "assistant", "content": "Yes"}]
_CALLED: list[TemplateMessage] = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": _ID, "name": _NAME},
]


class ToolSupport(NamedTuple):
    """Which parts of a conversation with tools a template renders. The server writes the others into the messages."""

    lists_tools: bool = False
    writes_calls: bool = False
    shows_results: bool = False
    arguments_as_text: bool = False  # it takes a call's arguments as encoded JSON


def detect_tools(template: str, render: Renderer, chosen: ToolFormat | None) -> tuple[ToolFormat, ToolSupport]:
    """Return the format of a template's calls, unless one is `chosen`, and what the template renders by itself."""
    lists_tools = _NAME in render([_USER], _TOOLS)
    renderings = {False: render(_CALLED, _TOOLS), True: render(history.with_arguments_as_text(_CALLED), _TOOLS)}
    writing = [
        ToolSupport(lists_tools, writes_calls=True, shows_results=True, arguments_as_text=as_text)
        for as_text, text in renderings.items()
        if _VALUE in text
    ]
    sources = "\n".join([template, *renderings.values()])
    candidates = [chosen] if chosen else [format for format in FORMATS.values() if re.search(format.sign, sources)]

    def render_round(format: ToolFormat, support: ToolSupport) -> str:
        return render(adapt_history(_CALLED, format, support), _TOOLS)

    answered = render(_ANSWERED, _TOOLS)
    for format, support in product(candidates, writing):
        called = render_round(format, support)
        if _reads_back(format, called, answered):
            return format, support._replace(shows_results=_RESULT in called)
    for format in candidates:
        # A template that writes a call that no parser reads has a format of its own, whatever its marks suggest.
        is_trusted = chosen or format.framing or not writing
        if is_trusted and (lists_tools or writing):
            support = writing[0] if writing else ToolSupport(lists_tools=True, shows_results=True)
            return format, support._replace(shows_results=_RESULT in render_round(format, support))
    framed = (format for format in candidates if format.framing)  # its turns cannot be read in any other format
    return chosen or next(framed, FALLBACK_FORMAT), ToolSupport()


def detect_reasoning(template: str) -> ReasoningFormat:
    """Return the format of a template's reasoning. Many a model writes `<think>` though its template does not."""
    return next((format for format in REASONING_FORMATS.values() if format.sign in template), THINK)


def adapt_history(messages: list[TemplateMessage], format: ToolFormat, support: ToolSupport) -> list[TemplateMessage]:
    """Return the messages with their calls and results in a form that the template renders."""
    if not support.shows_results:
        messages = history.with_results_from_the_user(messages)
    if not support.writes_calls:
        return history.with_calls_written(messages, format.write)
    for rewrite in format.rewrites:
        messages = rewrite(messages)
    return history.with_arguments_as_text(messages) if support.arguments_as_text else messages


def _reads_back(format: ToolFormat, called: str, answered: str) -> bool:
    """Tell whether a format's parser finds the probe's call in a rendered conversation."""
    shared = commonprefix([called, answered])  # noqa: RUF071 (these are texts, not paths)
    # Calls that have no opening must begin where an answer would.
    turn = called.rpartition(_QUESTION)[2] if format.opening else called.removeprefix(shared)
    parser = OutputParser(ParserConfig(format=format, schemas={_NAME: _SCHEMA}))
    calls = join_parts(parser.add(turn) + parser.close(natural=True)).calls
    try:
        return [json.loads(arguments) for _, arguments in calls] == [_ARGUMENTS]
    except ValueError:
        return False
