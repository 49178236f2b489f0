"""Encodes JSON for formats that have one value a line."""

import msgspec

# JSON allows these inside a string, but a client that splits lines as Python does would end the line there.
_LINE_BREAKS = "\x85\u2028\u2029"


def one_line_json(value: object) -> bytes:
    """Encode a value as JSON in which no client finds a line break."""
    data = msgspec.json.encode(value)
    if not data.isascii():
        for character in _LINE_BREAKS:
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data
