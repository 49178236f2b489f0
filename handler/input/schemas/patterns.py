"""Translates a schema's pattern for the two engines that run it: the `regex` package, and llguidance.

Patterns are JavaScript's by the standard, and Python's or Rust's when pydantic passes them on. What is valid in one of
these and means nothing else in JavaScript is read. llguidance has no look-around and no backreference, so it gets a
pattern that matches more, and the check of the answer has the last word.
"""

import re
from typing import NamedTuple

MAX_GROUP_NESTING = 40
# llguidance runs out of states in the midst of an answer if it must count more repeats of a group that has repeats.
_MAX_NESTED_REPEATS = 8

_TOKEN = re.compile(
    r"""
      (?P<set>\[\^?(?:\](?=[^\[\]]*\]))?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\])
    | (?P<flags>\(\?[aimsux]+\))
    | (?P<backreference>\\[1-9][0-9]?|\\k<\w+>|\(\?P=\w+\))
    | (?P<group>\((?:\?(?:[=!>]|<[=!]|P?<\w+>|[imsu]*(?:-[ims]+)?:))?)
    | (?P<repeat>(?:[*+?]|\{(?:(?P<least>[0-9]+)(?:,(?P<most>[0-9]*))?|,[0-9]+)\})(?P<manner>[?+]?))
    | (?P<boundary>\\[bB])
    | (?P<start>\^|\\A)
    | (?P<end>\$|\\[zZ])
    """,
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(
    r"""
      (?P<kept>\\[sS]|\\[pP](?:\{[^}]*\}|[A-Z])|\[:\^?[a-z]+:\])
    | \\(?P<ascii>[dDwW])
    | (?P<pair>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})
    | \\(?P<hex>[xu]\{[0-9a-fA-F]{1,6}\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})
    | \\(?P<octal>[0-7]{1,3})
    | \\c(?P<control>[a-zA-Z])
    | \\(?P<escaped>.)
    | (?P<plain>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_ASCII_SETS = {
    "d": "0-9",
    "w": "0-9A-Z_a-z",
    "D": r"\x00-\x2f\x3a-\U0010ffff",
    "W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\U0010ffff",
}
_ESCAPES = dict(zip("bfnrtv", "\b\f\n\r\t\v", strict=True))
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_COMMENT = re.compile(r"(?:\s|#.*)*")
_ANY_CHARACTER = r"[\x00-\U0010ffff]"


class Pattern(NamedTuple):
    """One pattern, in the syntax of each engine."""

    checked: str  # for the `regex` package; it means what the caller's does
    held: tuple[str, ...]  # for llguidance; whatever the caller's matches, each of these does
    is_exact: bool  # the first of `held` matches no more
    unrolled_size: int  # `regex` compiles a group once for each time that it must occur


class _Piece(NamedTuple):
    """An atom of a pattern, with its quantifier."""

    checked: str
    held: str
    size: int = 1
    has_repeat: bool = False  # one with no upper bound
    look_ahead: str = ""  # what must follow, if the piece is a positive look-ahead


def translate(source: str) -> Pattern:
    """Translate a pattern, or raise `ValueError`. It may still be one that `regex` refuses."""
    translator = _Translator(source)
    pieces = translator.read_pieces(depth=0)
    whole = _joined(pieces)
    held = [whole.held]
    # A look-ahead at the very start is a second pattern that must match there.
    if pieces and pieces[0].held == "^" and all(piece.held != "|" for piece in pieces) and not translator.flags:
        for piece in pieces[1:]:
            if piece.held:
                break
            if piece.look_ahead:
                held.append(f"^(?:{piece.look_ahead})")
    return Pattern(whole.checked, tuple(held), translator.is_exact, whole.size)


def _joined(pieces: list[_Piece]) -> _Piece:
    checked = "".join(piece.checked for piece in pieces)
    held = "".join(piece.held for piece in pieces)
    return _Piece(checked, held, sum(piece.size for piece in pieces), any(piece.has_repeat for piece in pieces))


class _Translator:
    """Reads a pattern from left to right."""

    def __init__(self, source: str) -> None:
        self.is_exact = True
        self.flags = ""
        self._source = source
        self._position = 0

    def read_pieces(self, depth: int) -> list[_Piece]:
        """Read to the end of a group, or of the pattern."""
        if depth > MAX_GROUP_NESTING:
            raise ValueError(f"its groups are nested more than {MAX_GROUP_NESTING} deep")
        pieces: list[_Piece] = []
        while (ahead := self._peek()) not in ("", ")"):
            token = _TOKEN.match(self._source, self._position)
            if token is None:
                pieces.append(self._read_character(ahead))
                continue
            self._position = token.end()
            if token["repeat"]:
                pieces.append(self._repeated(pieces.pop() if pieces else None, token))
            else:
                pieces.append(self._read_group(token[0], depth) if token["group"] else self._atom(token))
        if bool(ahead) != bool(depth):
            raise ValueError("its parentheses do not match")
        self._position += 1
        return pieces

    def _peek(self) -> str:
        if "x" in self.flags and (comment := _COMMENT.match(self._source, self._position)):
            self._position = comment.end()
        return self._source[self._position : self._position + 1]

    def _read_character(self, ahead: str) -> _Piece:
        if ahead == "[":
            raise ValueError("it has an unclosed character class")
        if ahead in ".|":
            self._position += 1
            return _Piece(ahead, ahead)
        match = _CHARACTER.match(self._source, self._position)
        if match is None or match["plain"] == "\\":
            raise ValueError("it ends in a backslash that escapes nothing")
        self._position = match.end()
        text = f"[{_member(match)}]" if match["ascii"] else _member(match)
        return _Piece(text, text)

    def _read_group(self, opening: str, depth: int) -> _Piece:
        inner = _joined(self.read_pieces(depth + 1))
        checked = f"{opening}{inner.checked})"
        if opening in (*_LOOK_AROUNDS, "(?>"):
            self.is_exact = False
        if opening in _LOOK_AROUNDS:
            return _Piece(checked, "", inner.size + 1, look_ahead=inner.held if opening == "(?=" else "")
        held_opening = opening if opening.endswith(":") else "(?:"
        return _Piece(checked, f"{held_opening}{inner.held})", inner.size + 1, inner.has_repeat)

    def _repeated(self, piece: _Piece | None, token: re.Match[str]) -> _Piece:
        if piece is None or piece.checked == "|":
            raise ValueError("it has a quantifier with nothing to repeat")
        if token["manner"] == "+":  # possessive
            self.is_exact = False
        quantifier = token[0].removesuffix(token["manner"]).replace("{,", "{0,")
        if piece.has_repeat and int(token["most"] or 0) > _MAX_NESTED_REPEATS:
            self.is_exact = False
            quantifier = f"{{{token['least']},}}"
        has_repeat = piece.has_repeat or quantifier.endswith(("*", "+", ",}"))
        size = piece.size * (int(token["least"] or token[0].startswith("+")) + 1)
        return _Piece(piece.checked + token[0], piece.held and piece.held + quantifier, size, has_repeat)

    def _atom(self, token: re.Match[str]) -> _Piece:
        text = token[0]
        is_multiline = "m" in self.flags
        if token["set"]:
            translated = _character_set(text)
            return _Piece(translated, translated)
        if token["flags"]:
            self.flags += text
            return _Piece(text, text)
        if token["start"]:
            return _Piece(text, text if is_multiline else "^")
        if token["end"]:  # Python's `$` also matches before a last line break
            return _Piece(text, text) if is_multiline and text == "$" else _Piece(r"\Z", "$")
        self.is_exact = False
        if token["boundary"]:
            return _Piece(f"(?a:{text})", "")
        return _Piece(text.replace(r"\k", r"\g"), f"(?:{_ANY_CHARACTER}*)")


def _character_set(text: str) -> str:
    """Translate a set in brackets. Each member is escaped, since the engines give `&&`, `--` and `[` meanings."""
    is_negated = text.startswith("[^")
    matches = list(_CHARACTER.finditer(text[1 + is_negated : -1]))
    if not matches:
        return _ANY_CHARACTER if is_negated else _ANY_CHARACTER.replace("[", "[^")
    members = []
    index = 0
    while index < len(matches):
        span = matches[index : index + 3]
        is_range = len(span) == 3 and span[1][0] == "-" and not any(end["kept"] or end["ascii"] for end in span)
        members.append(f"{_member(span[0])}-{_member(span[2])}" if is_range else _member(span[0]))
        index += 3 if is_range else 1
    return f"[{'^' * is_negated}{''.join(members)}]"


def _member(match: re.Match[str]) -> str:
    """Return a character, or a class of them, as both engines read it in a set."""
    if match["kept"]:
        return match["kept"]
    if match["ascii"]:
        return _ASCII_SETS[match["ascii"]]
    if match["pair"]:
        character = bytes.fromhex(match["pair"].replace(r"\u", "")).decode("utf-16-be")
    elif match["hex"]:
        character = chr(int(match["hex"][1:].strip("{}"), 16) % 2**31)
    elif match["octal"]:
        character = chr(int(match["octal"], 8))
    elif match["control"]:
        character = chr(ord(match["control"]) % 32)
    else:
        character = match["plain"] or _ESCAPES.get(match["escaped"], match["escaped"])
    if character.isalnum():
        return character
    return rf"\x{ord(character):02x}" if character.isascii() else rf"\U{ord(character):08x}"
