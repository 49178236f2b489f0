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
from mainstay.handler.tools.reasoning import REASONING_FORMATS, THINK, ReasoningFormat, Thinking
from mainstay.handler.tools.tool_format import ToolFormat

# Renders messages and tools up to the next turn, or returns "" if the template fails on them.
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
_SYSTEM = {"role": "system", "content": ""}
_USER = {"role": "user", "content": _QUESTION}
_ANSWERED: list[TemplateMessage] = [_USER, {"role": "assistant", "content": "Yes"}]
_CALLED: list[TemplateMessage] = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": _ID, "name": _NAME},
]
_CALLED_IN_TEXT = history.with_arguments_as_text(_CALLED)
_MAX_SHARED_CHARACTERS = 100  # between the start of a turn and where one with a call parts from one with an answer


class ToolSupport(NamedTuple):
    """Which parts of a conversation with tools a template renders. The server writes the others into the messages."""

    lists_tools: bool = False
    writes_calls: bool = False
    shows_results: bool = False
    arguments_as_text: bool = False  # it takes a call's arguments as encoded JSON
    needs_system: bool = False  # it lists the tools only in a system message


def detect_tools(template: str, render: Renderer, chosen: ToolFormat | None) -> tuple[ToolFormat, ToolSupport]:
    """Return the format of a template's calls, unless one is `chosen`, and what the template renders by itself."""
    listing = render([_USER], _TOOLS)
    needs_system = _NAME not in listing and _NAME in render([_SYSTEM, _USER], _TOOLS)
    lists_tools = needs_system or _NAME in listing
    base = ToolSupport(lists_tools, shows_results=True, needs_system=needs_system)
    tools = _TOOLS if listing else None  # some fail on any tools, and still write calls

    # Each way of giving the template a call, with what it then writes.
    renderings = {
        base._replace(writes_calls=True): render(_CALLED, tools),
        base._replace(writes_calls=True, arguments_as_text=True): render(_CALLED_IN_TEXT, tools),
        # DeepSeek's first templates write a call only where there is no content, and garble a second round of calls.
        base: render([_USER, _CALLED_IN_TEXT[1] | {"content": None}], tools),
    }
    written = {support: text for support, text in renderings.items() if _VALUE in text}
    sources = "\n".join([template, *renderings.values()])
    candidates = [chosen] if chosen else [format for format in FORMATS.values() if re.search(format.sign, sources)]

    def render_round(format: ToolFormat, support: ToolSupport) -> str:
        return render(adapt_history(_CALLED, format, support), tools)

    def completed(format: ToolFormat, support: ToolSupport) -> tuple[ToolFormat, ToolSupport]:
        if format.templates_garble_calls:
            support = base
        return format, support._replace(shows_results=_RESULT in render_round(format, support))

    answered = render(_ANSWERED, tools)
    for format, support in product(candidates, written):
        called = render_round(format, support) if support.writes_calls else written[support]
        if _reads_back(format, called, without_calls=[listing, answered]):
            return completed(format, support)
    for format in candidates:
        # A template that writes a call that no parser reads has a format of its own, whatever its marks suggest.
        if format.templates_garble_calls:
            is_trusted = bool(re.search(format.sign, listing))
        else:
            is_trusted = bool(format.framing or (format.sign and not written))
        if (chosen or is_trusted) and (lists_tools or written):
            return completed(format, next(iter(written), base))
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


def _reads_back(format: ToolFormat, called: str, without_calls: list[str]) -> bool:
    """Tell whether a format's parser finds the probe's call in a rendered conversation."""
    after_question = called.rpartition(_QUESTION)[2]
    # Calls that have no opening must begin no later than an answer would.
    others = (text.rpartition(_QUESTION)[2] for text in without_calls)
    latest = max(len(commonprefix([after_question, other])) for other in others)  # noqa: RUF071 (texts, not paths)
    starts = [0] if format.opening else range(latest, -1, -1)[:_MAX_SHARED_CHARACTERS]
    return any(_arguments_in(format, after_question[start:]) == [_ARGUMENTS] for start in starts)


def _arguments_in(format: ToolFormat, turn: str) -> list[Any]:
    thinking: Thinking = "maybe" if format.framing else "no"
    parser = OutputParser(ParserConfig(thinking, format, {_NAME: _SCHEMA}, framing=format.framing))
    calls = join_parts(parser.add(turn) + parser.close(natural=True)).calls
    try:
        return [json.loads(arguments) for _, arguments in calls]
    except ValueError:
        return []
