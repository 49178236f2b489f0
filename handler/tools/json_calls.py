"""Parses tool calls whose arguments are JSON. They are passed on as they are written, so there is nothing to get wrong.

A call is announced only once it names a tool on offer and its arguments have opened. Whatever a function has taken and
not claimed when it returns goes back to the caller as content.
"""

from collections.abc import Callable

import msgspec

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
TOOL_CALLS = "[TOOL_CALLS]"
ARGS = "[ARGS]"
CALL_ID = "[CALL_ID]"
PYTHON_TAG = "<|python_tag|>"

_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = ("id", "type")


def read_tagged(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    """Read what stands between `<tool_call>` tags: an object from Hermes, an array from SmolLM2."""
    yield from cursor.accept(OPEN)
    if (yield from read_calls(cursor, output)):
        yield from close(cursor, CLOSE)


def read_mistral(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    """Read what follows `[TOOL_CALLS]`: JSON, or a name and then `[ARGS]`."""
    yield from cursor.accept(TOOL_CALLS)
    yield from cursor.skip_spaces()
    if (yield from cursor.sees("[", "{")):
        yield from read_calls(cursor, output)
        return
    name = yield from cursor.take_until("[{" + SPACES)
    if (yield from cursor.accept(CALL_ID)):
        yield from cursor.take_until("[{" + SPACES)
    yield from cursor.accept(ARGS)
    yield from cursor.skip_spaces()
    if name in output.schemas and (yield from cursor.sees("{")):
        yield from _stream_arguments(cursor, output, name)


def read_llama(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    """Read Llama 3's calls. They need no marker, so an object with a name and no arguments is just content."""
    yield from cursor.skip_spaces()
    yield from cursor.accept(PYTHON_TAG)
    yield from cursor.skip_spaces()
    while (yield from _read_object(cursor, output, needs_arguments=True)):
        yield from close(cursor, ";")
        yield from cursor.skip_spaces()


def read_calls(cursor: Cursor, output: ParsedOutput) -> Scan[bool]:
    """Read an object or an array of them. Return whether it was calls, even if not all of it was well formed."""
    calls_before = output.calls_begun
    yield from cursor.skip_spaces()
    if not (yield from cursor.accept("[")):
        yield from _read_object(cursor, output)
        return output.calls_begun > calls_before
    yield from cursor.skip_spaces()
    if (yield from cursor.accept("]")):
        cursor.claim()
        return True
    while (yield from _read_object(cursor, output)):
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


def _read_object(cursor: Cursor, output: ParsedOutput, needs_arguments: bool = False) -> Scan[bool]:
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
                if not (yield from _stream_arguments(cursor, output, name)):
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


def _stream_arguments(cursor: Cursor, output: ParsedOutput, name: str) -> Scan[bool]:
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
    """Emit one JSON value, following only strings and brackets. Return False if the end or a marker cuts it off."""
    if not (yield from cursor.sees('"', "{", "[")):
        emit((yield from cursor.take_until(",}]<")))
        return True
    depth = 0
    in_string = False
    while ahead := (yield from cursor.peek()):
        if in_string and ahead == "\\":
            emit(cursor.take(1))
            yield from cursor.peek()
            emit(cursor.take(1))
        elif ahead == '"':
            in_string = not in_string
            emit(cursor.take(1))
        elif in_string:
            emit(cursor.take_run('"\\'))
        elif (yield from cursor.sees(OPEN, CLOSE, TOOL_CALLS)):
            return False
        else:
            if ahead in "{[":
                depth += 1
            elif ahead in "}]":
                depth -= 1
            emit(cursor.take(1))
        if not (depth or in_string):
            return True
    return False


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
