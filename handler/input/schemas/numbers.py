"""Keeps a schema's numbers from changing on their way into a grammar. llguidance reads each as a 64-bit float."""

import math
from decimal import Decimal
from typing import Any

from mainstay.handler.input import limits

_EXACT = 2**53  # a float holds every integer up to this
_INT64 = 2**63
_WIDEST = _INT64 - 1024  # the last float that llguidance writes a range up to
_MAX_DIVISOR = 2**20  # its time and memory grow with a divisor's digits, and past 2^32 / 10 its remainders overflow
# The direction in which each bound moves to allow less.
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def fault(keyword: str, value: Any) -> str:
    """Return why no grammar can write the numbers that a keyword asks for, or "" if one can."""
    if keyword in _INWARD and value * _INWARD[keyword] > _WIDEST:
        return f"`{keyword}` leaves no number within the range of int64. Given: {value}"
    if keyword in ("const", "enum"):
        for number in _numbers(value):
            if not _is_written_exactly(number):
                return f"`{keyword}` has {number}, which cannot be written exactly: use a string"
    return ""


def rounded_inward(keyword: str, bound: float) -> float:
    """Return the nearest bound that allows nothing outside the given one, whichever way it is read and spelled."""
    if _is_plain(bound):
        return bound
    inward = _INWARD[keyword]
    near = float(min(max(bound, -_WIDEST), _WIDEST))
    if abs(near) < _EXACT:
        while (_as_parsed(near) - bound) * inward < 0:
            near = math.nextafter(near, inward * math.inf)
        return near
    margin = 1 if keyword.startswith("exclusive") else 0
    while any((spelling - Decimal(bound)) * inward < margin for spelling in _spellings(near)):
        near = math.nextafter(near, inward * math.inf)
    return int(near)


class Divisors:
    """The `multipleOf` values of one grammar. Those that meet in `allOf` or the like are multiplied."""

    def __init__(self) -> None:
        self._common = 1

    def admit(self, divisor: float) -> bool:
        """Add a divisor unless they would be too large together, and return whether it was added."""
        common = math.lcm(self._common, _digits(divisor) or 1)
        if common <= _MAX_DIVISOR:
            self._common = common
        return common <= _MAX_DIVISOR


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
