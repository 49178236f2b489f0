"""Packs reasoning into the opaque string that a client hands back: a `signature`, or `encrypted_content`.

The server keeps nothing, so the string holds the text itself. It is encoded, and not encrypted: the model's reasoning
is no secret from its caller, who may write any assistant turn anyway.
"""

from base64 import b64decode, b64encode

_PREFIX = b"mainstay:"


def pack(reasoning: str) -> str:
    return b64encode(_PREFIX + reasoning.encode()).decode()


def unpack(packed: str | None) -> str:
    """Return the reasoning, or "" if another server wrote the string. Only that server's model could read it."""
    try:
        data = b64decode(packed or "")
        return data.removeprefix(_PREFIX).decode() if data.startswith(_PREFIX) else ""
    except ValueError:
        return ""
