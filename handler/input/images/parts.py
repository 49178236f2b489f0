"""Carries the parts of a message with images inside one string, from the body to the chat template.

So whatever joins, moves or wraps the texts of messages takes their images along, and need not know of them.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

_SECRET = secrets.token_hex(16)  # so that no caller's text has a seam in it
_SEAM = re.compile(rf"{_SECRET}\((\d*)\)")


def join(parts: Iterable[str | int]) -> str:
    """Return one string for a message's texts and images. An image is given as its index in the request."""
    return "".join(f"{_SECRET}({part})" if isinstance(part, int) else f"{_SECRET}(){part}" for part in parts)


def image_indexes(content: str) -> list[int]:
    return [int(index) for index in _SEAM.findall(content) if index]


def split(content: str) -> list[dict[str, Any]]:
    """Return a content's parts, as transformers' processors give them to a template."""
    parts: list[dict[str, Any]] = []
    for position, piece in enumerate(_SEAM.split(content)):  # the seams' indexes are at the odd positions
        if piece:
            parts.append({"type": "image"} if position % 2 else {"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
