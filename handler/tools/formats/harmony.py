"""Harmony, the format of gpt-oss. A turn is a run of messages, and each one's header says what it is.

A message is `<|start|>assistant<|channel|>CHANNEL<|message|>TEXT<|end|>`. The channel `analysis` is reasoning, and the
others are content. A header with `to=functions.NAME`, before or after its channel, makes the text a call's arguments.
The prompt has the first header up to the role, and an end token takes the place of the last `<|end|>`.
"""

import re
from collections.abc import Iterable

from mainstay.handler.input.structured_output import literal
from mainstay.handler.tools import history
from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.grammar import AllowedOutput, GrammarBuilder, Schemas
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.output import ParsedOutput, PartKind
from mainstay.handler.tools.parser import ParserConfig, read_rest_as_content
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import Framing, Placeholder, ToolFormat

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_ASSISTANT = f"{_START}assistant"

_MARKERS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
_HEADER_BEGINNINGS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, "to=")

_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_MAX_HEADER_CHARACTERS = 200  # besides a tool's name


def _read_turn(cursor: Cursor, output: ParsedOutput, config: ParserConfig) -> Scan[None]:
    """Read messages to the end of the output. With `thinking` at "no", the prompt has begun the final one."""
    kinds_read: set[PartKind] = set()
    header = "" if config.thinking == "no" else (yield from _read_header(cursor, output))
    while header is not None:
        recipient = _RECIPIENT.search(header)
        if not (recipient and (yield from _read_call(cursor, output, recipient[1]))):
            kind: PartKind = "reasoning" if _is_reasoning(header) else "content"
            if kind == "content" and config.constrained:
                yield from read_rest_as_content(cursor, output)
                return
            lead = "\n" if kind in kinds_read else ""
            if recipient:  # a call to a tool that is not on offer, or one whose text is no JSON object
                output.add(kind, f"{lead}{recipient[0]} ")
                lead = ""
            if (yield from _read_text(cursor, output, kind, lead)):
                kinds_read.add(kind)
        header = yield from _read_header(cursor, output)


def _read_header(cursor: Cursor, output: ParsedOutput) -> Scan[str | None]:
    """Claim and return a header, or None at the end. Text that turns out to be no header is left unclaimed."""
    if not (yield from cursor.peek()):
        return None
    yield from cursor.skip_spaces()
    if not (yield from cursor.sees(*_HEADER_BEGINNINGS)):
        return ""
    for _ in range(_header_limit(output.schemas)):
        if (yield from cursor.accept(_MESSAGE)):
            return cursor.claim()
        if not (yield from cursor.peek()):  # what a limit cut off is only syntax
            return "" if output.natural_end else None
        cursor.take(1)
    return ""


def _header_limit(tool_names: Iterable[str]) -> int:
    return _MAX_HEADER_CHARACTERS + max(map(len, tool_names), default=0)


class _HeaderTracker:
    """Follows a turn a token at a time, ahead of the parser, to tell headers, markers and reasoning from answers."""

    def __init__(self, config: ParserConfig) -> None:
        self._limit = _header_limit(config.schemas)
        self._header = None if config.thinking == "no" else ""  # as far as it has come; None in a message's text
        self._in_reasoning = False

    def __call__(self, token_text: str) -> bool:
        """Return whether the next token is syntax or reasoning."""
        if self._header is None and token_text != _START:
            return self._in_reasoning or token_text in _MARKERS
        header = ((self._header or "") + token_text).lstrip(SPACES)
        may_be_header = any(each.startswith(header) or header.startswith(each) for each in _HEADER_BEGINNINGS)
        is_header = may_be_header and len(header) <= self._limit
        self._header = header if is_header and _MESSAGE not in header else None
        self._in_reasoning = is_header and _is_reasoning(header)
        return is_header


def _is_reasoning(header: str) -> bool:
    channel = _CHANNEL_NAME.search(header)
    return channel is not None and channel[1] == "analysis" and not _RECIPIENT.search(header)


def _read_call(cursor: Cursor, output: ParsedOutput, recipient: str) -> Scan[bool]:
    """Read a message as a call, and return whether it was one."""
    name = recipient.removeprefix("functions.")
    if name not in output.schemas:
        return False
    yield from cursor.skip_spaces()
    if (yield from cursor.sees("{")):
        yield from json_calls.read_arguments(cursor, output, name)
    elif (yield from cursor.peek()):
        return False
    else:
        output.begin_call(name)
        if output.natural_end:  # a call without arguments, and not one that was cut off before them
            output.add_arguments("{}")
            output.end_call()
    yield from json_calls.close(cursor, _END)
    cursor.claim()
    return True


def _read_text(cursor: Cursor, output: ParsedOutput, kind: PartKind, lead: str) -> Scan[bool]:
    """Read a message's text, and return whether it had any. If so, `lead` goes before it."""
    has_text = False
    while True:
        if text := cursor.claim():
            output.add(kind, text if has_text else lead + text)
            has_text = True
        if not (yield from cursor.peek()):
            return has_text
        # A text may quote `<|end|>`, which counts only before another message.
        if not (yield from cursor.accept(_END)):
            cursor.take_run("<")
        elif (yield from cursor.sees(_START)) or not (yield from cursor.peek()):
            cursor.claim()
            return has_text


def _start_rule(builder: GrammarBuilder, allowed: AllowedOutput, config: ParserConfig) -> str:
    """Return the rule for a turn. Reasoning is free, and a constraint holds only the text of the final message."""

    def header(channel: str) -> str:
        return builder.literals(_CHANNEL, channel, _MESSAGE)

    def message(channel: str) -> str:
        return f"{header(channel)} {builder.up_to(_END)} {builder.literals(_ASSISTANT)}"

    calls = builder.calls(config.format, allowed.schemas, config.one_call) if config.format else ""
    if allowed.constraint:
        answer = builder.content(allowed.constraint)
    else:  # if it spelled out another message, the parser could find a call there
        answer = builder.lexeme(f"TEXT & ~(TEXT {literal(_END + _START)} TEXT)")
    if config.thinking == "no":
        return f"{builder.literals(_END, _ASSISTANT)} {calls}" if allowed.must_call else answer
    if allowed.must_call:
        return f"({message('analysis')})? {calls}"
    last = " | ".join(filter(None, [f"{header('final')} {answer}", calls]))
    if allowed.constraint:
        return f"({message('analysis')})? ({last})"
    return f"({message('analysis')} | {message('commentary')})* ({last})"


def lenient_call(builder: GrammarBuilder, schemas: Schemas) -> str:
    """Return the rule for a call that begins where a header may, with only a known tool's arguments held."""
    words = "/[A-Za-z ]{1,20}/?"
    markers = " | ".join(map(builder.literals, (_CHANNEL, _CONSTRAIN)))
    rest_of_header = builder.rule(f"(/ [A-Za-z ]{{0,20}}/)? (({markers}) {words})* {builder.literals(_MESSAGE)}")
    named = []
    for name, schema in schemas.items():
        optional = "" if schema.get("required") else "?"
        named.append(f"{literal(name)} {rest_of_header} {builder.arguments(schema)}{optional}")
    other_name = builder.lexeme(f"/[^\\s<]+/ & ~({' | '.join(map(literal, schemas))})")
    recipient = builder.rule("/[a-z ]{0,20}to=functions[.]/", "[lazy]")
    return builder.rule(f"{recipient} ({' | '.join(named)} | {other_name})")


def _with_one_text_before_a_call(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Join a calling message's reasoning and content. The template writes either as analysis, and refuses both."""
    return list(map(history.content_as_reasoning, messages))


HARMONY = ToolFormat(
    name="harmony",
    sign=r"<\|channel\|>(analysis|final)",
    read=lambda cursor, output: _read_turn(cursor, output, ParserConfig(thinking="maybe")),
    markers=(),
    opening="",
    call=(
        _CHANNEL,
        "commentary to=functions.",
        Placeholder.NAME,
        f" {_CONSTRAIN}json{_MESSAGE}",
        Placeholder.ARGUMENTS,
    ),
    between=(_END, _ASSISTANT),
    rewrites=(history.with_one_system_message, _with_one_text_before_a_call, history.with_one_call_per_turn),
    framing=Framing(
        markers=_MARKERS,
        reasoning_end=_END + _ASSISTANT,
        read=_read_turn,
        start_rule=_start_rule,
        syntax_tracker=_HeaderTracker,
    ),
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)
