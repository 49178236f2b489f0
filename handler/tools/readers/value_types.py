"""Gives a value that a model wrote without quotes the JSON type that its schema asks for."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec

_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    dict: {"object"},
    list: {"array"},
    type(None): {"null"},
}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # JSON's and Python's, in lower case
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LOCAL_REFERENCE = re.compile(r"#/(\$defs|definitions)/([^/]+)")


def declared_keys(schema: Mapping[str, Any]) -> list[str]:
    properties = schema.get("properties")
    return list(properties) if isinstance(properties, dict) else []


def parameter_types(schema: Mapping[str, Any], key: str) -> set[str] | None:
    """Return the JSON types that a tool allows a parameter: empty if any, and None if its schema has no such key."""

    @cache  # many options may refer to one large definition
    def types_behind(section: str, name: str) -> set[str]:
        definitions = schema.get(section)
        return _types(definitions.get(name), lambda *_: set()) if isinstance(definitions, dict) else set()

    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return _types(properties[key], types_behind)
    others = schema.get("additionalProperties")
    return _types(others, types_behind) if isinstance(others, dict) else None


def converted(text: str, types: set[str]) -> str:
    """Return a value as JSON of one of the `types`. What does not fit stays a string, for the tool to judge."""
    spelled = _WORDS.get(text.strip().lower(), text.strip())
    try:
        found = float if _NUMBER.fullmatch(spelled) else type(msgspec.json.decode(spelled))
    except (msgspec.DecodeError, RecursionError):
        found = str
    fits = _JSON_TYPES.get(found, set())
    return spelled if fits and (not types or fits & types) else quoted(text)


def quoted(text: str) -> str:
    """Return a text as a JSON string."""
    return msgspec.json.encode(text).decode()


def escaped(text: str) -> str:
    """Return a text as a part of a JSON string."""
    return quoted(text)[1:-1]


def _types(schema: object, types_behind: Callable[[str, str], set[str]]) -> set[str]:
    """Return the JSON types that a schema allows, or none where it does not say. `types_behind` follows a `$ref`."""
    if not isinstance(schema, dict):
        return set()
    if named := schema.get("type"):
        return set(map(str, named)) if isinstance(named, list) else {str(named)}
    if isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return {name for value in listed for name in _JSON_TYPES.get(type(value), {"string"})}
    if reference := _LOCAL_REFERENCE.fullmatch(str(schema.get("$ref"))):
        return types_behind(reference[1], reference[2])
    options = schema.get("anyOf") or schema.get("oneOf")
    option_types = [_types(option, types_behind) for option in options] if isinstance(options, list) else []
    return set().union(*option_types) if all(option_types) else set()
