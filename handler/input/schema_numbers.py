"""Keeps a schema's numbers from changing on their way into a grammar. llguidance reads each as a 64-bit float."""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from mainstay.handler.errors import BadConstraint
from mainstay.handler.input import limits

_EXACT = 2**53  # a float holds every integer up to this
_INT64 = 2**63
_WIDEST = _INT64 - 1024  # the last float that llguidance writes a range up to
_MAX_DIVISOR = 2**20  # its time and memory grow with a divisor's digits, and past 2^32 / 10 its remainders overflow
# The direction in which each bound moves to allow less.
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def check_constants(field: str, node: Mapping[str, Any]) -> None:
    """Refuse a number in one node's `const` or `enum` that would become another."""
    for keyword in ("const", "enum"):
        for value in _numbers(node.get(keyword)):
            if not _is_written_exactly(value):
                raise BadConstraint(field, f"`{keyword}` has {value}, which cannot be written exactly: use a string")


def rounded_bounds(field: str, node: Mapping[str, Any]) -> dict[str, float]:
    """Return those of one node's bounds that llguidance would misread, rounded inward."""
    bounds = [key for key in _INWARD if _is_number(node.get(key)) and not _is_plain(node[key])]
    return {key: _rounded_inward(field, key, node) for key in bounds}


def check_divisors(field: str, nodes: Iterable[Mapping[str, Any]]) -> None:
    """Refuse divisors that are too large together, since those that meet in `allOf` or the like are multiplied."""
    common = 1
    for divisor in filter(_is_number, (node.get("multipleOf") for node in nodes)):
        common = math.lcm(common, _digits(divisor) or 1)
        if common > _MAX_DIVISOR:
            rule = f"`multipleOf` has digits whose least common multiple exceeds {_MAX_DIVISOR}"
            raise BadConstraint(field, f"{rule}. Given: {divisor}")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _numbers(value: object) -> list[float]:
    """Return the numbers anywhere in a JSON value."""
    containers = (container for level in limits.levels([value]) for container in level)
    members = (
        member
        for container in containers
        for member in (container.values() if isinstance(container, dict) else container)
    )
    return list(filter(_is_number, members))


def _digits(number: Any) -> int:
    """Return a number without its sign and its decimal point."""
    decimal = Decimal(str(number))
    places = len(f"{decimal:f}".partition(".")[2].rstrip("0"))
    return abs(int(decimal.scaleb(places)))


def _as_parsed(number: float) -> float:
    """Return the float that llguidance reads. It scales the digits by a power of ten, which can miss the last bit."""
    _, digits, exponent = Decimal(repr(number)).as_tuple()
    if isinstance(number, int) or not isinstance(exponent, int) or exponent < -308:
        return number
    mantissa = math.copysign(int("".join(map(str, digits))), number)
    scale = float(10 ** abs(exponent))
    return mantissa * scale if exponent > 0 else mantissa / scale


def _is_plain(number: float) -> bool:
    """Tell whether llguidance reads a number as it is."""
    return abs(number) < _EXACT and _as_parsed(number) == number


def _spellings(number: float) -> tuple[Decimal, Decimal]:
    """Return both values that llguidance may write for a float: the exact one, and that of its shortest digits."""
    return Decimal(number), Decimal(repr(number))


def _is_written_exactly(value: float) -> bool:
    if abs(value) < _EXACT or _as_parsed(value) != value:
        return _is_plain(value)
    decimal = Decimal(str(value))
    exact, shortest = _spellings(float(decimal))
    return exact in (value, decimal) and (abs(value) < _INT64 or exact == shortest)


def _rounded_inward(field: str, keyword: str, node: Mapping[str, Any]) -> float:
    """Return the nearest bound that allows nothing outside the given one, whichever way it is read and spelled."""
    bound = node[keyword]
    inward = _INWARD[keyword]
    exclusive = keyword.startswith("exclusive") or node.get(f"exclusive{keyword.title()}") is True  # as in draft 4
    if bound * inward > _WIDEST:
        raise BadConstraint(field, f"`{keyword}` leaves no number within the range of int64. Given: {bound}")
    near = float(min(max(bound, -_WIDEST), _WIDEST))
    if abs(near) < _EXACT:
        while (_as_parsed(near) - bound) * inward < 0:
            near = math.nextafter(near, inward * math.inf)
        return near
    margin = 1 if exclusive else 0
    while any((spelling - Decimal(bound)) * inward < margin for spelling in _spellings(near)):
        near = math.nextafter(near, inward * math.inf)
    return int(near)
