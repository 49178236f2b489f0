"""How large a request may be, beside the limits that are settings. Each is well above what people send."""

import re
from collections.abc import Iterator, Sized
from typing import Any

import msgspec

from mainstay.handler.errors import Invalid

MAX_NESTING = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 1000
MAX_CALLS_A_MESSAGE = 128
MAX_CHOICES = 10_000
MAX_CHOICE_CHARACTERS = 10_000
MAX_STOP_IDS = 256
# These three count over all of a request's choices, since `n` multiplies them at no cost in the body's size.
MAX_BIASES = 500_000
MAX_PROMPT_LOGPROBS = 2_000_000
MAX_REPLY_TOKENS = 1 << 20  # a token's top tokens count too
MAX_SCHEMA_CHARACTERS = 500_000
MAX_SCHEMA_NESTING = 120  # llguidance reads no JSON that is much deeper
# llguidance's time grows with the square of an object's optional properties, and `allOf` makes one object of several.
MAX_OBJECT_PROPERTIES = 1000
MAX_SCHEMA_PROPERTIES = 5000
# llguidance follows references by recursion, and a few times this much overflows a thread's stack.
MAX_REFERENCE_DEPTH = 1000
# Its time to compile one can grow with the square of this.
MAX_REGEX_CHARACTERS = 10_000
MAX_UNROLLED_PATTERNS = 200_000  # the atoms in one schema's patterns, each as often as it must occur

# JSON's plain strings and escapes up to the first lone surrogate, or the first number that only Python calls JSON.
_STRING_BODY = r'(?:[^"\\]++|\\ud[89ab]\w\w\\ud[c-f]|\\(?!ud[89a-f]).)*+'
_HIDDEN_FAULT = re.compile(
    rf'(?:"{_STRING_BODY}"|(?!nan\b|infinity\b)[^"])*+'
    rf'(?:"{_STRING_BODY}(?P<surrogate>\\ud\w\w\w)|(?P<number>nan|infinity))',
    re.IGNORECASE,
)


def at_most(limit: int, items: Sized, field: str, unit: str) -> None:
    """Refuse a field that has more than `limit` items."""
    if len(items) > limit:
        raise Invalid(f"`{field}` takes up to {limit} {unit}. Given: {len(items)}", field)


def levels(value: object) -> Iterator[list[Any]]:
    """Yield the objects and arrays of a JSON value, a depth at a time."""
    level = [value]
    while level := [node for node in level if isinstance(node, (dict, list))]:
        yield level
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]


def decode_json(text: str) -> Any:
    """Decode JSON, or raise `msgspec.DecodeError`. Deep nesting is refused, since templates and encoders recurse."""
    too_deep = msgspec.DecodeError(f"it is nested more than {MAX_NESTING} deep")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:
        raise msgspec.DecodeError(_hidden_cause(text) or str(error)) from error
    could_be_deep = text.count("[") + text.count("{") > MAX_NESTING
    if could_be_deep and sum(1 for _ in levels(value)) > MAX_NESTING:
        raise too_deep
    return value


def _hidden_cause(text: str) -> str | None:
    """Return why a text is no JSON, where msgspec would only call it truncated or malformed."""
    if not text.strip():
        return "it is empty"
    fault = _HIDDEN_FAULT.match(text)
    if fault is None:
        return None
    if fault["number"]:
        return f"`{fault['number']}` at character {fault.start('number')} is not a number that JSON has"
    place = f"`{fault['surrogate']}` at character {fault.start('surrogate')}"
    return f"{place} is half of a surrogate pair, as when a string is cut inside an emoji"
