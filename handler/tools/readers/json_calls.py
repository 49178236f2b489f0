"""Parses tool calls whose arguments are JSON. They are passed on as written, but for slips that have one meaning."""

import json
import string
from collections.abc import Callable

import msgspec

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput

# Outside its strings, no JSON has these. They begin the markers and fences that stand around calls.
_NOT_JSON = ("<", "`", "[TOOL_CALLS]")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = ("id", "type")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_tagged(opening: str, closing: str, cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    """Read an object, or an array of them, between two tags."""
    yield from cursor.accept(opening)
    if (yield from read_calls(cursor, output)):
        yield from close(cursor, closing)


def read_calls(
    cursor: Cursor, output: ParsedOutput, read_call: Callable[[Cursor, ParsedOutput], Scan[bool]] | None = None
) -> Scan[bool]:
    """Read a call or an array of them, by default as objects. Return whether it was calls, even if some is broken."""
    read_call = read_call or read_object
    calls_before = output.calls_begun
    yield from cursor.skip_spaces()
    if not (yield from cursor.accept("[")):
        yield from read_call(cursor, output)
        return output.calls_begun > calls_before
    yield from cursor.skip_spaces()
    if (yield from cursor.accept("]")):
        cursor.claim()
        return True
    while (yield from read_call(cursor, output)):
        if not (yield from close(cursor, ",")):
            yield from close(cursor, "]")
            break
        yield from cursor.skip_spaces()
    return output.calls_begun > calls_before


def close(cursor: Cursor, mark: str) -> Scan[bool]:
    """Claim a closing mark, or what there is of it at the end, unless it follows something that made no sense."""
    if cursor.unclaimed:
        return False
    yield from cursor.skip_spaces()
    closed = bool((yield from cursor.accept(mark)))
    if closed or (yield from cursor.ends_within(mark)):
        if not closed:
            cursor.take(len(mark))
        cursor.claim()
    return closed


def read_object(cursor: Cursor, output: ParsedOutput, needs_arguments: bool = False) -> Scan[bool]:
    """Read one `{"name": ..., "arguments": ...}`, with its keys in any order. Return whether it was a call."""
    if not (yield from cursor.accept("{")):
        return False
    name = ""
    buffered = None  # arguments that came before the name, or that are not written as an object
    streamed = False
    while True:
        key = yield from _read_key(cursor)
        if key in _ARGUMENT_KEYS and not streamed and buffered is None:
            if name and (yield from cursor.sees("{")):
                if not (yield from read_arguments(cursor, output, name)):
                    return False
                streamed = True
            elif (buffered := _as_arguments((yield from _read_value(cursor)))) is None:
                return False
        elif key == "name" and not name:
            value = _decoded((yield from _read_value(cursor)))
            if not (isinstance(value, str) and value in output.schemas):
                return False
            name = value
        elif key not in _IGNORED_KEYS or (yield from _read_value(cursor)) is None:
            return False
        elif streamed:
            cursor.claim()
        yield from cursor.skip_spaces()
        if not (yield from cursor.accept(",")):
            break
    closed = bool((yield from cursor.accept("}")))
    if not streamed:
        if not (closed and name) or (needs_arguments and buffered is None):
            return False
        output.begin_call(name)
        output.add_arguments(buffered or "{}")
        output.end_call()
    cursor.claim()
    return True


def _read_key(cursor: Cursor) -> Scan[object]:
    yield from cursor.skip_spaces()
    if not (yield from cursor.sees('"')):
        return None
    key = _decoded((yield from _read_value(cursor)))
    yield from cursor.skip_spaces()
    if not (yield from cursor.accept(":")):
        return None
    yield from cursor.skip_spaces()
    return key


def read_arguments(cursor: Cursor, output: ParsedOutput, name: str) -> Scan[bool]:
    """Begin a call if a JSON object comes next, and stream that as its arguments. Return whether it ended."""
    if not (yield from cursor.sees("{")):
        return False
    output.begin_call(name)
    complete = yield from _scan_value(cursor, output.add_arguments)
    cursor.claim()
    if complete:
        output.end_call()
    return complete


def _read_value(cursor: Cursor) -> Scan[str | None]:
    texts: list[str] = []
    return "".join(texts) if (yield from _scan_value(cursor, texts.append)) else None


def _scan_value(cursor: Cursor, emit: Callable[[str], None]) -> Scan[bool]:
    """Emit one JSON value, following only strings and brackets. Return False if the end or a marker cuts it off.

    Python's quotes and words become JSON's, and a comma before a closing bracket is dropped.
    """
    if not (yield from cursor.sees('"', "{", "[")):
        emit((yield from cursor.take_until(",}]<")))
        return True
    depth = 0
    while ahead := (yield from cursor.peek()):
        if ahead in "\"'":
            if not (yield from _scan_string(cursor, emit)):
                return False
        elif (yield from cursor.sees(*_NOT_JSON)):
            return False
        elif ahead == ",":
            separator = [cursor.take(1)]
            while space := (yield from cursor.accept(*SPACES)):
                separator.append(space)
            emit("".join(separator[1:] if (yield from cursor.sees("}", "]")) else separator))
        elif word := (yield from cursor.accept(*_PYTHON_WORDS)):
            emit(_PYTHON_WORDS[word])
        else:
            if ahead in "{[":
                depth += 1
            elif ahead in "}]":
                depth -= 1
            emit(cursor.take(1))
        if not depth:
            return True
    return False


def _scan_string(cursor: Cursor, emit: Callable[[str], None]) -> Scan[bool]:
    """Emit the string that comes next, with its raw line breaks and the like escaped. Return whether it ended."""
    quote = cursor.take(1)
    emit('"')
    while (yield from cursor.peek()):
        if (yield from cursor.accept(quote)):
            emit('"')
            return True
        if (yield from cursor.accept("\\")):
            emit((yield from _read_escape(cursor)))
        else:
            emit(json.dumps(cursor.take_run(quote + "\\"), ensure_ascii=False)[1:-1])
    return False


def _read_escape(cursor: Cursor) -> Scan[str]:
    """Read what follows a backslash. One that begins no escape, as in a regex or a Windows path, is plain text."""
    if character := (yield from cursor.accept(*'"\\/bfnrt')):
        return "\\" + character
    if (yield from cursor.accept("'")):
        return "'"
    code = yield from cursor.accept("u")
    while 0 < len(code) < len("u0000") and (digit := (yield from cursor.accept(*string.hexdigits))):
        code += digit
    may_be_escape = len(code) == len("u0000") or not (yield from cursor.peek())
    return ("\\" if may_be_escape else "\\\\") + code


def _decoded(text: str | None) -> object:
    try:
        return msgspec.json.decode(text or "")
    except (msgspec.DecodeError, RecursionError):
        return None


def _as_arguments(text: str | None) -> str | None:
    """Return arguments as a JSON object, or None. Some models write null for none, or the JSON inside a string."""
    if text and text.strip() == "null":
        return "{}"
    if isinstance(inner := _decoded(text), str):
        text = inner
    return text if isinstance(_decoded(text), dict) else None
