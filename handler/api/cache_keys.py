"""The keys by which a body names its end user or session. They decide with whom it shares the prefix cache."""

from typing import Any

import msgspec
from msgspec import Struct

# `metadata` is the caller's own, so only these of its keys count.
_IN_METADATA = ("user", "user_id", "session_id", "conversation_id")


class CacheKeys(Struct, kw_only=True):
    """The fields that scope a request's use of the prefix cache."""

    user: Any = None
    user_id: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    session_id: Any = None
    conversation_id: Any = None
    metadata: Any = None
    cache_salt: str | None = None


# These ask for nothing, so they may have any value, and differ where they are given twice.
LABELS = tuple(key for key in CacheKeys.__struct_fields__ if key != "cache_salt")


def join_labels(earlier: object, later: object) -> object:
    """Return one label that holds all the names in two."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {key: join_labels(earlier.get(key), later.get(key)) for key in earlier | later}
    if earlier == later or not _is_name(later):
        return earlier
    return [earlier, later] if _is_name(earlier) else later


def _is_name(value: object) -> bool:
    return value is not False and value not in (None, "", [], {})


def end_user(keys: CacheKeys) -> str:
    """Join all that names an end user or a session, so that requests share only if they agree in all of it."""
    labels = {key: getattr(keys, key) for key in LABELS if key != "metadata"}
    if isinstance(keys.metadata, dict):
        labels |= {f"metadata.{key}": keys.metadata.get(key) for key in _IN_METADATA}
    names = {key: value for key, value in labels.items() if _is_name(value)}
    return msgspec.json.encode(names, order="sorted").decode() if names else ""
