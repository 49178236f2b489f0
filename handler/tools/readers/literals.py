"""Parses arguments that are literals of a language near to JSON, and writes them as JSON. Nothing is evaluated."""

import json
import string
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers.value_types import converted, escaped, parameter_types

_CLOSING = {"{": "}", "[": "]", "(": ")"}
_WORD_ENDS = ",{}[]()<\"'"
_AFTER_A_STRING = ",:}])"
_ESCAPES = dict(zip("\\'\"/abfnrtv", "\\'\"/\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


@dataclass(frozen=True, kw_only=True)
class Literals:
    """How a call's arguments are written. Values nest as in JSON, and a tuple is an array."""

    opening: str  # the bracket before the arguments
    assignment: str  # between a parameter and its value
    quotes: tuple[str, ...]  # of strings with backslash escapes, the longest first
    raw_quotes: tuple[str, ...] = ()  # of strings without any

    def read(self, cursor: Cursor, output: ParsedOutput, name: str) -> Scan[bool]:
        """Begin a call if its arguments come next, and return whether they ended."""
        if not (yield from cursor.accept(self.opening)):
            return False
        output.begin_call(name)

        def emit(text: str) -> None:
            output.add_arguments(text)
            cursor.claim()

        emit("{")
        complete = yield from self._read_items(cursor, emit, output.schemas[name])
        if complete:
            output.end_call()
        return complete

    def _read_items(self, cursor: Cursor, emit: Callable[[str], None], schema: Mapping[str, Any]) -> Scan[bool]:
        """Emit all up to the arguments' closing bracket. A stack takes the place of recursion, so any depth will do."""
        closings = [_CLOSING[self.opening]]
        is_first = True
        while closings:
            is_parameter = len(closings) == 1
            has_keys = is_parameter or closings[-1] == "}"
            yield from cursor.skip_spaces()
            has_comma = not is_first and bool((yield from cursor.accept(",")))
            yield from cursor.skip_spaces()
            if (yield from cursor.accept(closings[-1])):
                closings.pop()
                emit("}" if has_keys else "]")
                is_first = False
                continue
            if not (is_first or has_comma):
                return False
            if has_comma:
                emit(", ")
            types = None
            if has_keys:
                key = yield from self._read_key(cursor, emit, self.assignment if is_parameter else ":")
                if key is None:
                    return False
                types = parameter_types(schema, key) if is_parameter else None
            bracket = yield from cursor.accept(*_CLOSING)
            is_first = bool(bracket)
            if bracket:
                closings.append(_CLOSING[bracket])
                emit("{" if bracket == "{" else "[")
            elif not (yield from self._read_scalar(cursor, emit, types)):
                return False
        return True

    def _read_key(self, cursor: Cursor, emit: Callable[[str], None], assignment: str) -> Scan[str | None]:
        """Emit a key, with or without quotes, and its colon. Return the key, or None if no value can follow."""
        texts: list[str] = []
        if quote := (yield from cursor.accept(*self.raw_quotes, *self.quotes)):
            yield from self._scan_string(cursor, texts.append, quote)
        else:
            word = yield from cursor.take_until(_WORD_ENDS + assignment)
            texts.append(escaped(word.strip(SPACES)))
        key = "".join(texts)
        if not (yield from cursor.accept(assignment)):
            emit(f'"{key}')
            return None
        yield from cursor.skip_spaces()
        emit(f'"{key}": ')
        return str(json.loads(f'"{key}"'))

    def _read_scalar(self, cursor: Cursor, emit: Callable[[str], None], types: set[str] | None) -> Scan[bool]:
        if quote := (yield from cursor.accept(*self.raw_quotes, *self.quotes)):
            if types and "string" not in types:  # some templates teach a model to quote every value
                texts: list[str] = []
                complete = yield from self._scan_string(cursor, texts.append, quote)
                as_string = f'"{"".join(texts)}'
                emit(_retyped(f'{as_string}"', types) if complete else as_string)
                return complete
            emit('"')
            complete = yield from self._scan_string(cursor, emit, quote)
            if complete:
                emit('"')
            return complete
        word = (yield from cursor.take_until(_WORD_ENDS)).strip(SPACES)
        complete = bool(word) and bool((yield from cursor.peek()))
        emit(converted(word, types | {"null"} if types else set()) if complete else word)
        return complete

    def _scan_string(self, cursor: Cursor, emit: Callable[[str], None], quote: str) -> Scan[bool]:
        """Emit a string's text, escaped for JSON, and return whether it ended.

        Some templates teach a model to leave quotes unescaped, so one counts only where a string can end.
        """
        has_escapes = quote not in self.raw_quotes
        while (yield from cursor.peek()):
            if (yield from cursor.accept(quote)):
                gap = []
                while space := (yield from cursor.accept(*SPACES)):
                    gap.append(space)
                ahead = yield from cursor.peek()
                if not ahead or ahead in _AFTER_A_STRING:
                    return True
                emit(escaped(quote + "".join(gap)))
            elif has_escapes and (yield from cursor.accept("\\")):
                emit((yield from _read_escape(cursor)))
            else:
                emit(escaped(cursor.take_run(quote[0] + "\\")))
        return False


def _retyped(as_string: str, types: set[str]) -> str:
    """Return a JSON string's text as JSON of one of the `types`, if it spells that."""
    try:
        return converted(msgspec.json.decode(as_string), types)
    except msgspec.DecodeError:  # it has half of a surrogate pair
        return as_string


def _read_escape(cursor: Cursor) -> Scan[str]:
    """Read what follows a backslash, and return it escaped for JSON. As in Python, an unknown escape is plain text."""
    if character := (yield from cursor.accept(*_ESCAPES)):
        return escaped(_ESCAPES[character])
    if octal := (yield from _read_digits(cursor, string.octdigits, 3)):
        return escaped(chr(int(octal, 8)))
    letter = yield from cursor.accept(*_HEX_DIGITS)
    digits = yield from _read_digits(cursor, string.hexdigits, _HEX_DIGITS.get(letter, 0))
    if letter and len(digits) == _HEX_DIGITS[letter] and int(digits, 16) <= sys.maxunicode:
        return json.dumps(chr(int(digits, 16)))[1:-1]  # as an escape, since it may be half of a surrogate pair
    return escaped(f"\\{letter}{digits}")


def _read_digits(cursor: Cursor, allowed: str, limit: int) -> Scan[str]:
    digits = ""
    while len(digits) < limit and (digit := (yield from cursor.accept(*allowed))):
        digits += digit
    return digits
