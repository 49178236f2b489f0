"""Writes a grammar in which an object's keys may come in any order.

llguidance's own has them in the schema's order. A model that began with a later key could then never write an earlier,
optional one, and the argument would be lost without a word.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mainstay.handler.input.schemas.schema import DEFINITIONS, Keywords, Node
from mainstay.handler.input.structured_output import literal

if TYPE_CHECKING:
    from mainstay.handler.tools.grammar import GrammarBuilder

ANY_ORDER = "x-any-order"  # a key that asks for this, at the root of a tool's schema

_MAX_KEYS = 64  # a rule's parameter has a bit for each
_MAX_DEPTH = 12  # of subschemas
_MAX_COPIED_CHARACTERS = 200_000  # each value that keeps a `$ref` needs a copy of the definitions
_COMMA = "/, ?/"
_COLON = "/: ?/"


def any_order_rule(builder: "GrammarBuilder", schema: Mapping[str, Any]) -> str:
    """Add a rule for a loosened schema. Its closed objects are freed, and the rest is left to llguidance."""
    root = dict(schema)
    definitions = root.pop("$defs", {})
    if len(json.dumps(definitions)) * json.dumps(schema).count('"$ref"') > _MAX_COPIED_CHARACTERS:
        return builder.json(schema)
    if root.keys() == {"anyOf", "type"} and all(_is_object(option, definitions) for option in root["anyOf"]):
        del root["type"]  # it adds nothing, and only a bare union is freed
    return _Writer(builder, definitions).value(root, depth=0)


def _is_object(node: Node, definitions: Mapping[str, Node]) -> bool:
    if isinstance(node, dict) and "$ref" in node:
        node = definitions[node["$ref"].removeprefix(DEFINITIONS)]
    return isinstance(node, dict) and node.get("type") == ["object"]


class _Writer:
    """Writes the rules for one schema."""

    def __init__(self, builder: "GrammarBuilder", definitions: Mapping[str, Node]) -> None:
        self._builder = builder
        self._definitions = definitions
        self._referred: dict[str, str | None] = {}

    def value(self, node: Node, depth: int) -> str:
        return self._freed(node, depth) or self._plain(node)

    def _plain(self, node: Node) -> str:
        if isinstance(node, bool):
            return self._builder.json({} if node else {"enum": []})
        return self._builder.json(node | {"$defs": self._definitions} if '"$ref"' in json.dumps(node) else node)

    def _freed(self, node: Node, depth: int) -> str | None:
        """Return a rule for a node that has an object to free, or else None."""
        if isinstance(node, bool) or depth > _MAX_DEPTH:
            return None
        if node.keys() == {"$ref"}:
            name = node["$ref"].removeprefix(DEFINITIONS)
            if name not in self._referred:
                self._referred[name] = None  # for where it refers to itself
                self._referred[name] = self._freed(self._definitions[name], depth + 1)
            return self._referred[name]
        if node.keys() == {"anyOf"}:
            freed = [self._freed(option, depth + 1) for option in node["anyOf"]]
            if not any(freed):
                return None
            rules = (rule or self._plain(option) for rule, option in zip(freed, node["anyOf"], strict=True))
            return self._builder.rule(" | ".join(rules))
        if node.get("type") in ("object", ["object"]):
            return self._object(node, depth)
        return self._array(node, depth) if node.get("type") == ["array"] else None

    def _array(self, node: Keywords, depth: int) -> str | None:
        if node.keys() - {"type", "items", "minItems"} or node.get("minItems", 0) > 1:
            return None
        if not (item := self._freed(node.get("items", True), depth + 1)):
            return None
        optional = "" if node.get("minItems") else "?"
        return self._builder.rule(f'"[" ({item} ({_COMMA} {item})*){optional} "]"')

    def _object(self, node: Keywords, depth: int) -> str | None:
        properties = {name: value for name, value in node.get("properties", {}).items() if value is not False}
        required = node.get("required", [])
        is_closed = node.get("additionalProperties") is False
        is_plain = node.keys() <= {"type", "properties", "required", "additionalProperties"}
        if not (is_closed and is_plain and 0 < len(properties) <= _MAX_KEYS and set(required) <= properties.keys()):
            return None
        # A key's bit is set once it is written. Those of the required keys come first.
        members = [
            f"{literal(json.dumps(name, ensure_ascii=False))} {_COLON} {self.value(properties[name], depth + 1)}"
            for name in dict.fromkeys([*required, *properties])
        ]

        def define_rest(rest: str) -> str:
            end = f'"}}" %if is_ones([0:{len(required)}])' if required else '"}"'
            more = (f"{_COMMA} {each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members))
            return " | ".join([end, *more])

        rest = self._builder.parametric_rule(define_rest)
        beginnings = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)]
        empty = [] if required else ['"}"']
        return self._builder.rule(f'"{{" ({" | ".join(beginnings + empty)})')
