"""Reads Qwen3-Coder's calls, which look like XML and escape nothing, and writes their arguments as JSON."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.json_calls import CLOSE, OPEN, close, read_calls
from mainstay.handler.tools.output import Output

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    dict: {"object"},
    list: {"array"},
    type(None): {"null"},
}
_PYTHON_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}


def read(cursor: Cursor, output: Output) -> Scan[None]:
    yield from cursor.accept(OPEN)
    yield from cursor.skip_spaces()
    if not (yield from cursor.accept(FUNCTION)):  # a call that was held to its schema is JSON
        if (yield from read_calls(cursor, output)):
            yield from close(cursor, CLOSE)
        return
    name = yield from cursor.take_until(">\n")
    if name not in output.schemas or not (yield from cursor.accept(">")):
        return
    output.begin_call(name)
    cursor.claim()
    # The closing brace is never added to a call that was cut off, which would then look whole.
    if (yield from _read_parameters(cursor, output, output.schemas[name])):
        output.add_arguments("}")
        output.end_call()
        yield from close(cursor, END_FUNCTION)
        yield from close(cursor, CLOSE)


def _read_parameters(cursor: Cursor, output: Output, schema: Mapping[str, Any]) -> Scan[bool]:
    properties = schema.get("properties")
    left = dict(properties) if isinstance(properties, dict) else {}
    output.add_arguments("{")
    separator = ""
    while True:
        yield from cursor.skip_spaces()
        if (yield from cursor.sees(END_FUNCTION, CLOSE)):
            cursor.claim()
            return True
        if not (yield from cursor.accept(PARAMETER)):
            return not (yield from cursor.peek()) and output.natural_end and bool(separator)
        key = yield from cursor.take_until(">\n")
        if not (yield from cursor.accept(">")):
            return False
        output.add_arguments(f"{separator}{_json(key)}: ")
        separator = ", "
        whole = yield from _read_value(cursor, output, _types(left.pop(key, {"type": "string"})), list(left))
        cursor.claim()
        if not whole:
            return False


def _read_value(cursor: Cursor, output: Output, types: set[str], keys_left: list[str]) -> Scan[bool]:
    yield from cursor.accept("\n")
    may_be_null = "null" in types and bool((yield from cursor.sees("null\n", "None\n", "null<", "None<")))
    if "string" in types and types <= {"string", "null"} and not may_be_null:
        output.add_arguments('"')
        whole = yield from _scan_value(cursor, lambda text: output.add_arguments(_json(text)[1:-1]), keys_left)
        output.add_arguments('"' * whole)
        return whole
    pieces: list[str] = []
    whole = yield from _scan_value(cursor, pieces.append, keys_left)
    output.add_arguments(_converted("".join(pieces), types) if whole else "".join(pieces))
    return whole


def _scan_value(cursor: Cursor, emit: Callable[[str], None], keys_left: list[str]) -> Scan[bool]:
    """A tag ends the value only where the rest of a call follows it, so a value may quote one."""
    unclosed = [f"\n{END_FUNCTION}\n{CLOSE}", *(f"\n{PARAMETER}{key}>" for key in keys_left)]
    while (yield from cursor.peek()):
        if (yield from cursor.sees(*unclosed)):
            return True
        if tag := (yield from cursor.accept(f"\n{END_PARAMETER}", END_PARAMETER)):
            gap = []
            while space := (yield from cursor.accept(*SPACES)):
                gap.append(space)
            for follower in (PARAMETER, END_FUNCTION, CLOSE):
                if (yield from cursor.sees(follower)) or (yield from cursor.ends_within(follower)):
                    return True
            # A line break that ends the gap is the next tag's own, if that follows at once.
            closes = gap[-1:] == ["\n"] and (yield from cursor.sees(END_PARAMETER))
            emit(tag + "".join(gap[:-1] if closes else gap))
        else:
            emit(cursor.take_run("\n<"))
    return False


def _types(schema: object) -> set[str]:
    """Empty where the schema does not say."""
    if not isinstance(schema, dict):
        return set()
    if named := schema.get("type"):
        return set(map(str, named)) if isinstance(named, list) else {str(named)}
    if isinstance(listed := schema.get("enum"), list):
        return {name for each in listed for name in _JSON_TYPES.get(type(each), {"string"})}
    options = schema.get("anyOf") or schema.get("oneOf")
    each_types = [_types(each) for each in options] if isinstance(options, list) else []
    return set().union(*each_types) if all(each_types) else set()


def _converted(text: str, types: set[str]) -> str:
    """What does not fit the schema stays a string, for the tool to judge."""
    spelled = _PYTHON_WORDS.get(text.strip().lower(), text.strip())
    try:
        fits = _JSON_TYPES.get(type(msgspec.json.decode(spelled)), set())
    except (msgspec.DecodeError, RecursionError):
        fits = set()
    return spelled if fits and (not types or fits & types) else _json(text)


def _json(text: str) -> str:
    return msgspec.json.encode(text).decode()
