"""The keys by which a body says whose it is. They decide with whom it shares cached prompts."""

from typing import Any

import msgspec
from msgspec import Struct

# `metadata` is the caller's own, so only these of its keys count.
_IN_METADATA = ("user", "user_id", "session_id", "conversation_id")


class Names(Struct, kw_only=True):
    user: str | int | None = None
    user_id: str | int | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    session_id: str | int | None = None
    conversation_id: str | int | None = None
    metadata: Any = None
    cache_salt: str | None = None


def end_user(given: Names) -> str:
    """Join all that names an end user or a session, so that requests share only if they agree in all of it."""
    found = {key: getattr(given, key) for key in Names.__struct_fields__ if key not in ("metadata", "cache_salt")}
    if isinstance(given.metadata, dict):
        found |= {f"metadata.{key}": given.metadata.get(key) for key in _IN_METADATA}
    names = {key: value for key, value in found.items() if value not in (None, "")}
    return msgspec.json.encode(names).decode() if names else ""
