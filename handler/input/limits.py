"""How large a request may be, beside the limits that are settings. Each is well above what people send."""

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
# These three count over all of a request's answers, since `n` multiplies them at no cost in the body's size.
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


def at_most(most: int, given: Sized, field: str, things: str) -> None:
    if len(given) > most:
        raise Invalid(f"`{field}` takes up to {most} {things}. Given: {len(given)}", field)


def levels(value: object) -> Iterator[list[Any]]:
    """The objects and arrays of a JSON value, a depth at a time."""
    level = [value]
    while level := [each for each in level if isinstance(each, (dict, list))]:
        yield level
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]


def decode_json(text: str) -> Any:
    """Templates and encoders recurse, so nothing deep gets past here. Raises `msgspec.DecodeError`."""
    too_deep = msgspec.DecodeError(f"it is nested more than {MAX_NESTING} deep")
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise too_deep from None
    could_be_deep = text.count("[") + text.count("{") > MAX_NESTING
    if could_be_deep and sum(1 for _ in levels(value)) > MAX_NESTING:
        raise too_deep
    return value
