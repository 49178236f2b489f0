"""Reads calls whose arguments are JSON. They are passed on as they are written, so there is nothing to get wrong.

A call is announced only once it names a tool on offer and its arguments have opened. Whatever a reader has taken and
not claimed when it returns goes back to the caller as content.
"""

from collections.abc import Callable

import msgspec

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.output import Output

OPEN, CLOSE = "<tool_call>", "</tool_call>"
TOOL_CALLS, ARGS, CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
PYTHON_TAG = "<|python_tag|>"

_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("id", "type")


def read_tagged(cursor: Cursor, output: Output) -> Scan[None]:
    """Hermes has an object between the tags, and SmolLM2 an array."""
    yield from cursor.accept(OPEN)
    if (yield from read_calls(cursor, output)):
        yield from close(cursor, CLOSE)


def read_mistral(cursor: Cursor, output: Output) -> Scan[None]:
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


def read_llama(cursor: Cursor, output: Output) -> Scan[None]:
    """With no marker, an object that has a name and no arguments is just an answer in JSON."""
    yield from cursor.skip_spaces()
    yield from cursor.accept(PYTHON_TAG)
    yield from cursor.skip_spaces()
    while (yield from _read_object(cursor, output, needs_arguments=True)):
        yield from close(cursor, ";")
        yield from cursor.skip_spaces()


def read_calls(cursor: Cursor, output: Output) -> Scan[bool]:
    """An object or an array of them. True if the text was calls, even if not all of it was well formed."""
    before = output.begun
    yield from cursor.skip_spaces()
    if not (yield from cursor.accept("[")):
        yield from _read_object(cursor, output)
        return output.begun > before
    yield from cursor.skip_spaces()
    if (yield from cursor.accept("]")):
        cursor.claim()
        return True
    while (yield from _read_object(cursor, output)):
        if not (yield from close(cursor, ",")):
            yield from close(cursor, "]")
            break
        yield from cursor.skip_spaces()
    return output.begun > before


def close(cursor: Cursor, mark: str) -> Scan[bool]:
    """Claim a closing mark, or what there is of it at the end, unless it follows something that made no sense."""
    if cursor.unclaimed:
        return False
    yield from cursor.skip_spaces()
    found = bool((yield from cursor.accept(mark)))
    if found or (yield from cursor.ends_within(mark)):
        cursor.take(0 if found else len(mark))
        cursor.claim()
    return found


def _read_object(cursor: Cursor, output: Output, needs_arguments: bool = False) -> Scan[bool]:
    if not (yield from cursor.accept("{")):
        return False
    name, waiting, streamed = "", None, False
    while True:
        key = yield from _read_key(cursor)
        if key in _ARGUMENT_KEYS and not streamed and waiting is None:
            if name and (yield from cursor.sees("{")):
                if not (yield from _stream_arguments(cursor, output, name)):
                    return False
                streamed = True
            elif (waiting := _as_arguments((yield from _read_value(cursor)))) is None:
                return False
        elif key == "name" and not name:
            given = _decoded((yield from _read_value(cursor)))
            if not (isinstance(given, str) and given in output.schemas):
                return False
            name = given
        elif key not in _IDLE_KEYS or (yield from _read_value(cursor)) is None:
            return False
        elif streamed:
            cursor.claim()
        yield from cursor.skip_spaces()
        if not (yield from cursor.accept(",")):
            break
    closed = bool((yield from cursor.accept("}")))
    if not streamed:
        if not (closed and name) or (needs_arguments and waiting is None):
            return False
        output.begin_call(name)
        output.add_arguments(waiting or "{}")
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


def _stream_arguments(cursor: Cursor, output: Output, name: str) -> Scan[bool]:
    output.begin_call(name)
    whole = yield from _scan_value(cursor, output.add_arguments)
    cursor.claim()
    if whole:
        output.end_call()
    return whole


def _read_value(cursor: Cursor) -> Scan[str | None]:
    pieces: list[str] = []
    return "".join(pieces) if (yield from _scan_value(cursor, pieces.append)) else None


def _scan_value(cursor: Cursor, emit: Callable[[str], None]) -> Scan[bool]:
    """Follows strings and brackets only. False if the text ends first, or a marker comes outside a string."""
    if not (yield from cursor.sees('"', "{", "[")):
        emit((yield from cursor.take_until(",}]<")))
        return True
    depth, in_string = 0, False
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
            depth += (ahead in "{[") - (ahead in "}]")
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
    """Some models write null for none, or the JSON inside a string."""
    if text and text.strip() == "null":
        return "{}"
    if isinstance(inner := _decoded(text), str):
        text = inner
    return text if isinstance(_decoded(text), dict) else None
