"""Says, in keywords that llguidance has, as much as can be said of those that it lacks.

Each function takes one node of a `Schema`. Whatever fits that node also fits what is returned.
"""

from collections.abc import Iterator
from typing import Any

from mainstay.handler.input.schemas.schema import DEPENDENCIES, TYPES, Keywords, Node, Schema

_MAX_EXCLUSIVE_OPTIONS = 16  # each is compared with each
_MAX_NEGATED_KEYS = 8
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"


def alternatives(node: Keywords, schema: Schema) -> Iterator[list[Node]]:
    """Yield, for each of `not`, `if` and the dependencies, some options of which a value fits at least one."""
    if "not" in node:
        yield _ways_to_fail(node["not"], node, schema)
    if "if" in node:
        holds = {"allOf": [node["if"], node.get("then", True)]}
        fails = _ways_to_fail(node["if"], node, schema)
        yield [holds, {"allOf": [{"anyOf": fails}, node["else"]]}] if "else" in node else [holds, *fails]
    for keyword in DEPENDENCIES:
        for name, needed in node.get(keyword, {}).items():
            yield [_without(name), {"required": needed} if isinstance(needed, list) else needed]


def exclusive(options: list[Node]) -> list[Node]:
    """Return the options of a `oneOf`, each without the keys that would make it fit one that only asks for keys."""
    if len(options) > _MAX_EXCLUSIVE_OPTIONS:
        return options
    asked = {
        index: set(option["required"])
        for index, option in enumerate(options)
        if isinstance(option, dict) and option.keys() == {"required"}
    }
    narrowed = list(options)
    for index, own in asked.items():
        lacking = [others - own for others in asked.values()]
        forbidden = sorted(name for names in lacking if len(names) == 1 for name in names)
        narrowed[index] = {"required": sorted(own), "properties": dict.fromkeys(forbidden, False)}
    return narrowed


def key_pattern(names: Keywords, schema: Schema) -> str | None:
    """Return a pattern, in llguidance's syntax, for the keys that a `propertyNames` allows."""
    if "pattern" in names:
        return schema.patterns[names["pattern"]].held[0]
    if names.get("format") == "uuid":
        return _UUID
    if "minLength" in names or "maxLength" in names:
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def listed_values(node: Node) -> list[Any] | None:
    """Return the only values that a node allows, if it lists them."""
    if isinstance(node, bool):
        return None
    if "const" in node:
        return [node["const"]]
    return node.get("enum", [True, False] if node.get("type") == ["boolean"] else None)


def _ways_to_fail(condition: Node, parent: Keywords, schema: Schema) -> list[Node]:
    """Return options of which a value that fails `condition` fits at least one. `parent` holds for it too."""
    if isinstance(condition, bool):
        return [not condition]
    if condition.keys() - {"type", "required", "properties"} or "integer" in condition.get("type", ()):
        return [True]
    if len(condition.get("required", ())) + len(condition.get("properties", ())) > _MAX_NEGATED_KEYS:
        return [True]
    ways: list[Node] = [_without(name) for name in condition.get("required", ())]
    if "type" in condition:
        ways.append({"type": [name for name in TYPES if name not in condition["type"]]})
    for name, rule in condition.get("properties", {}).items():
        passing = listed_values(rule) if isinstance(rule, dict) and len(rule) == 1 else None
        possible = listed_values(schema.resolved(parent.get("properties", {}).get(name, True)))
        if passing is None or possible is None:
            ways.append({"required": [name]})
            continue
        passing_texts = set(map(repr, passing))
        failing = [value for value in possible if repr(value) not in passing_texts]
        ways.append({"required": [name], "properties": {name: {"enum": failing}}})
    return ways or [False]


def _without(name: str) -> Keywords:
    return {"properties": {name: False}}
