"""Gives a value that a model wrote without quotes the JSON type that its schema asks for."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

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
# These bound the work for one value, which is done where streams are written.
_MAX_SUBSCHEMAS = 200
_MAX_OPTIONS = 64  # of one union, and its last, which is often null
_MAX_PYTHON_CHARACTERS = 50_000


def declared_keys(schema: Mapping[str, Any]) -> list[str]:
    maps = (node.get("properties") for node in _Types(schema).objects(schema))
    return list(dict.fromkeys(key for properties in maps if isinstance(properties, dict) for key in properties))


def parameter_types(schema: Mapping[str, Any], key: str) -> set[str] | None:
    """Return the JSON types that a tool allows a parameter: empty if any, and None if its schema has no such key."""
    nodes = list(_Types(schema).objects(schema))
    maps = (node.get("properties") for node in nodes)
    rules = [properties[key] for properties in maps if isinstance(properties, dict) and key in properties]
    if not rules:
        rules = [rule for node in nodes for rule in _rules_for_other_keys(node)]
    types = _Types(schema)
    return set().union(*map(types.of, rules)) if rules else None


def converted(text: str, types: set[str]) -> str:
    """Return a value as JSON of one of the `types`. What does not fit stays a string, for the tool to judge."""
    spelled = _WORDS.get(text.strip().lower(), text.strip())
    try:
        found = float if _NUMBER.fullmatch(spelled) else type(msgspec.json.decode(spelled))
    except (msgspec.DecodeError, RecursionError):
        return _container(spelled, types) or quoted(text)
    fits = _JSON_TYPES.get(found, set())
    if found is float and "string" in types and "number" not in types and not spelled.lstrip("-").isdigit():
        return quoted(text)
    return spelled if fits and (not types or fits & types) else quoted(text)


def quoted(text: str) -> str:
    """Return a text as a JSON string."""
    return msgspec.json.encode(text).decode()


def escaped(text: str) -> str:
    """Return a text as a part of a JSON string."""
    return quoted(text)[1:-1]


def _container(text: str, types: set[str]) -> str:
    """Return as JSON a list or a dict that Python would read, or that has raw line breaks, if `types` allow it."""
    wanted = "array" if text.startswith(("[", "(")) else "object" if text.startswith("{") else None
    fits = wanted in types if types else text.startswith(("[", "{"))
    if not fits or len(text) > _MAX_PYTHON_CHARACTERS:
        return ""
    for read in (json.JSONDecoder(strict=False).decode, ast.literal_eval):  # which evaluates nothing
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            if isinstance(value := read(text), list | tuple | dict):
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return ""


def _rules_for_other_keys(node: Mapping[str, Any]) -> list[object]:
    by_pattern = node.get("patternProperties")
    rules = [node.get("additionalProperties"), *(by_pattern.values() if isinstance(by_pattern, dict) else ())]
    return [rule for rule in rules if isinstance(rule, dict)]


def _subschemas(node: Mapping[str, Any], keyword: str) -> list[object]:
    listed = node.get(keyword)
    return listed[:_MAX_OPTIONS] + listed[_MAX_OPTIONS:][-1:] if isinstance(listed, list) else []


def _common(first: set[str], second: set[str]) -> set[str]:
    """Return the types that both allow. An empty set allows any."""
    return first & second or first | second


class _Types:
    """Finds types in one schema, which nothing has checked, and looks at only so much of it."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._subschemas_left = _MAX_SUBSCHEMAS
        self._referred: dict[str, set[str]] = {}

    def objects(self, node: object) -> Iterator[Mapping[str, Any]]:
        """Yield a schema, and each subschema that may describe the same value."""
        if isinstance(node, Mapping) and self._may_look():
            yield node
            yield from self.objects(self._target(node.get("$ref")))
            for keyword in ("allOf", "anyOf", "oneOf"):
                for subschema in _subschemas(node, keyword):
                    yield from self.objects(subschema)

    def of(self, node: object) -> set[str]:
        """Return the JSON types that a schema allows, or none where it does not say."""
        if not (isinstance(node, Mapping) and self._may_look()):
            return set()
        if named := node.get("type"):
            return set(map(str, named)) if isinstance(named, list) else {str(named)}
        if isinstance(listed := [node["const"]] if "const" in node else node.get("enum"), list):
            return {name for kind in set(map(type, listed)) for name in _JSON_TYPES.get(kind, {"string"})}
        types: set[str] = set()
        if isinstance(reference := node.get("$ref"), str):
            if reference not in self._referred:  # many options may refer to one definition
                self._referred[reference] = self.of(self._target(reference))
            types = self._referred[reference]
        for part in _subschemas(node, "allOf"):
            types = _common(types, self.of(part))
        options = [*_subschemas(node, "anyOf"), *_subschemas(node, "oneOf")]
        option_types = [self.of(option) for option in options if option != {"not": {}}]  # zod's `undefined`
        return _common(types, set().union(*option_types) if all(option_types) else set())

    def _may_look(self) -> bool:
        self._subschemas_left -= 1
        return self._subschemas_left >= 0

    def _target(self, reference: object) -> object:
        """Return what a JSON pointer from the root leads to, or None."""
        if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
            return None
        node: object = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node[:_MAX_SUBSCHEMAS])}
            if not isinstance(node, Mapping):
                return None
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        return node
