"""Reads the arguments of an earlier call that are not valid JSON, since a chat template takes only an object.

A limit can end a call anywhere, and a model can botch one. The caller sends that back as it came.
"""

import json
import re
from typing import Any

import msgspec

# A string, which may lack its end; a bracket; or a bare word. Commas and colons are passed over.
_TOKEN = re.compile(
    r'"(?P<string>(?:[^"\\]++|\\.)*+)"?|(?P<bracket>[{}\[\]])|(?P<word>[^"{}\[\],:\s\\][^"{}\[\],:]*)', re.S
)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+|\\u[0-9a-fA-F]{0,3}\Z')


def is_cut_off(text: str) -> bool:
    """Tell whether a text begins as an object does, like every call that the server writes, and is not whole JSON."""
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text.lstrip().startswith("{")
    return False


def recover_arguments(text: str, max_depth: int) -> dict[str, Any]:
    """Return all that there is of an object. What is open is closed, and a last key with no value is left out."""
    arguments: dict[str, Any] = {}
    containers: list[Any] = [arguments]
    key = None
    for token in _TOKEN.finditer(text, text.index("{") + 1):
        container = containers[-1]
        if token["bracket"] in ("}", "]"):
            containers = containers[:-1] or containers
            key = None
            continue
        value = _value(token)
        if isinstance(container, list):
            container.append(value)
        elif key is not None:
            container[key] = value
            key = None
        elif not token["bracket"]:
            key = str(value)
        if token["bracket"]:
            if len(containers) == max_depth - 1:
                break
            containers.append(value)
    return arguments


def _value(token: re.Match[str]) -> Any:
    if token["bracket"]:
        return {} if token["bracket"] == "{" else []
    if token["word"] is None:
        return _ESCAPES.sub(_unescaped, token["string"])
    try:
        return msgspec.json.decode(token["word"])
    except msgspec.DecodeError:
        return token["word"].rstrip()


def _unescaped(escapes: re.Match[str]) -> str:
    """Return the text of a run of escapes, less half of an escape or of a surrogate pair."""
    try:
        return str(json.loads(f'"{escapes[0]}"')).encode(errors="ignore").decode()
    except ValueError:
        return ""
