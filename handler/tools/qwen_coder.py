"""Parses Qwen3-Coder's tool calls, which look like XML and escape nothing, and writes their arguments as JSON."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.json_calls import CLOSE, OPEN, close, read_calls
from mainstay.handler.tools.output import ParsedOutput

FUNCTION = "<function="
END_FUNCTION = "</function>"
PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"

_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    dict: {"object"},
    list: {"array"},
    type(None): {"null"},
}
_PYTHON_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}


def read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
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


def _read_parameters(cursor: Cursor, output: ParsedOutput, schema: Mapping[str, Any]) -> Scan[bool]:
    properties = schema.get("properties")
    unseen = dict(properties) if isinstance(properties, dict) else {}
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
        types = _types(unseen.pop(key, {"type": "string"}))
        complete = yield from _read_value(cursor, output, types, list(unseen))
        cursor.claim()
        if not complete:
            return False


def _read_value(cursor: Cursor, output: ParsedOutput, types: set[str], unseen_keys: list[str]) -> Scan[bool]:
    yield from cursor.accept("\n")
    may_be_null = "null" in types and bool((yield from cursor.sees("null\n", "None\n", "null<", "None<")))
    if "string" in types and types <= {"string", "null"} and not may_be_null:
        output.add_arguments('"')
        complete = yield from _scan_value(cursor, lambda text: output.add_arguments(_json(text)[1:-1]), unseen_keys)
        if complete:
            output.add_arguments('"')
        return complete
    texts: list[str] = []
    complete = yield from _scan_value(cursor, texts.append, unseen_keys)
    output.add_arguments(_converted("".join(texts), types) if complete else "".join(texts))
    return complete


def _scan_value(cursor: Cursor, emit: Callable[[str], None], unseen_keys: list[str]) -> Scan[bool]:
    """Emit a value, and return whether it ended. It may quote a tag, which counts only before the rest of a call."""
    unclosed = [f"\n{END_FUNCTION}\n{CLOSE}", *(f"\n{PARAMETER}{key}>" for key in unseen_keys)]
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
    """Return the JSON types that a schema allows, or none where it does not say."""
    if not isinstance(schema, dict):
        return set()
    if named := schema.get("type"):
        return set(map(str, named)) if isinstance(named, list) else {str(named)}
    if isinstance(listed := schema.get("enum"), list):
        return {name for value in listed for name in _JSON_TYPES.get(type(value), {"string"})}
    options = schema.get("anyOf") or schema.get("oneOf")
    option_types = [_types(option) for option in options] if isinstance(options, list) else []
    return set().union(*option_types) if all(option_types) else set()


def _converted(text: str, types: set[str]) -> str:
    """Return a value as JSON of one of the `types`. What does not fit stays a string, for the tool to judge."""
    spelled = _PYTHON_WORDS.get(text.strip().lower(), text.strip())
    try:
        fits = _JSON_TYPES.get(type(msgspec.json.decode(spelled)), set())
    except (msgspec.DecodeError, RecursionError):
        fits = set()
    return spelled if fits and (not types or fits & types) else _json(text)


def _json(text: str) -> str:
    return msgspec.json.encode(text).decode()
