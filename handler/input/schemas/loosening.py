"""Writes a schema that llguidance can compile, and that allows what the caller's does, and as little else as it can."""

import math
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from mainstay.handler.input import limits
from mainstay.handler.input.schemas import numbers, rewrites
from mainstay.handler.input.schemas.budget import Budget
from mainstay.handler.input.schemas.schema import (
    COMBINATORS,
    DEFINITIONS,
    Keywords,
    Node,
    Schema,
    applied_in_place,
)

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NEAREST_FORMATS = {"uuid1": "uuid", "uuid3": "uuid", "uuid4": "uuid", "uuid5": "uuid"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEY_COUNTS = ("minProperties", "maxProperties")
_OBJECT_KEYWORDS = ("properties", "patternProperties", "additionalProperties", "required", "propertyNames")
_MAX_COUNT = 1000  # llguidance writes out a rule for each item up to a maximum
_MAX_LENGTH = 2**31
_MAX_ALTERNATIVES = 8  # each doubles the options of its object
_MAX_SIZE = 2 * limits.MAX_SCHEMA_CHARACTERS  # roughly in characters
_NODE_SIZE = 10
_MAX_NESTING = 100  # of subschemas


class TooLarge(Exception):
    """The loosened schema has grown past what llguidance could compile."""


class Level(NamedTuple):
    """How much of a schema to give up."""

    cautious: bool = False  # only what compiles by itself is kept, and a `$ref` that meets other rules is written out
    depth: float = math.inf  # values that are nested deeper may be anything
    scalars: bool = True  # strings and numbers keep their rules


class _Context(NamedTuple):
    """What a subschema's surroundings ask of it."""

    close: bool  # an object gets no keys but those that it declares
    tag: str | None = None  # the property that tells the options of a union apart
    intersected: bool = False  # other rules apply to the same value
    depth: int = 0  # of the value
    nesting: int = 0  # of the subschema


def loosen(schema: Schema, level: Level, compiles: Callable[[Keywords], bool], budget: Budget) -> Keywords:
    """Return a schema for llguidance, or raise `TooLarge`.

    It is narrower in two ways. A tagged union's value has its tag, even where that has a default. And a tool's objects
    have only the keys that they declare, unless they say that they take others.
    """
    return _Loosener(schema, level, compiles, budget).write()


class _Loosener:
    """Writes the root, and then each definition that it has referred to."""

    def __init__(self, schema: Schema, level: Level, compiles: Callable[[Keywords], bool], budget: Budget) -> None:
        self._schema = schema
        self._level = level
        self._compiles = compiles
        self._budget = budget
        self._references: dict[tuple[str, _Context], str] = {}
        self._unwritten: deque[tuple[str, _Context]] = deque()
        self._size = 0
        self._alternatives = 0
        self._divisors = numbers.Divisors()
        self._deepest_reference = 0  # in the definition that is being written
        self._longest_chain = 0  # a chain of references leaves each definition once at most

    def write(self) -> Keywords:
        is_tool = bool(self._schema.origin.tool)
        source = self._schema.resolved(self._schema.root) if is_tool else self._schema.root
        if is_tool and isinstance(source, dict) and source.get("properties") == {}:  # it takes no arguments
            source = source if _takes_others(source) else source | {"additionalProperties": False}
        root = _as_keywords(self._node(source, _Context(close=is_tool)))
        definitions = {}
        while self._unwritten:
            self._longest_chain += self._deepest_reference
            self._deepest_reference = 0
            reference, context = key = self._unwritten.popleft()
            name = self._references[key].removeprefix(DEFINITIONS)
            definitions[name] = self._node(self._schema.definitions[reference], context)
        root |= {"type": "object"} if is_tool else {}
        return root | {"$defs": definitions} if definitions else root

    def _node(self, node: Node, context: _Context) -> Node:
        self._budget.spend()
        self._grow(_NODE_SIZE)
        if isinstance(node, bool):
            return node
        if context.depth > self._level.depth or context.nesting > _MAX_NESTING:
            return True
        in_place = len(node.get("allOf", ())) + sum(keyword in node for keyword in ("$ref", "anyOf", "oneOf"))
        shapes = in_place + any(keyword in node for keyword in (*_OBJECT_KEYWORDS, "items", "prefixItems"))
        alternatives = self._alternatives_of(node)
        inner = context._replace(
            close=context.close and shapes <= 1 and not alternatives,
            tag=node.get("discriminator", context.tag),
            intersected=context.intersected
            or in_place > 1
            or bool(node.keys() - {"$ref", "discriminator", *COMBINATORS}),
            nesting=context.nesting + 1,
        )
        child = _Context(inner.close, depth=context.depth + 1, nesting=inner.nesting)
        rules, look_aheads = self._scalar_rules(node)
        rules |= self._object_rules(node, child, context.tag) | self._array_rules(node, child)
        rules |= {keyword: self._copied(node[keyword]) for keyword in ("type", "const", "enum") if keyword in node}
        parts = self._parts(node, rules or True, inner)
        parts += [_any_of([self._node(option, inner) for option in options]) for options in alternatives]
        return _all_of(parts + look_aheads)

    def _parts(self, node: Keywords, own: Node, context: _Context) -> list[Node]:
        """Return a node's own rules and its subschemas, in the caller's order, which decides that of the keys."""
        parts = [] if "properties" in node else [own]
        for keyword, value in node.items():
            if keyword == "properties":
                parts.append(own)
            elif keyword == "$ref":
                parts.append(self._referred(value, context))
            elif keyword == "allOf":
                parts += [self._node(part, context) for part in value]
            elif keyword in COMBINATORS:
                options = rewrites.exclusive(value) if keyword == "oneOf" else value
                parts.append(_any_of([self._node(option, context) for option in options]))
        return parts

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > _MAX_SIZE:
            raise TooLarge

    def _copied(self, value: Any) -> Any:
        self._grow(len(str(value)))
        return value

    def _alternatives_of(self, node: Keywords) -> list[list[Node]]:
        if node.get("not") is True:  # zod's `never` and `undefined`
            return [[False]]
        room = 0 if self._level.cautious else _MAX_ALTERNATIVES - self._alternatives
        telling = (options for options in rewrites.alternatives(node, self._schema) if True not in options)
        alternatives = list(islice(telling, room))
        self._alternatives += len(alternatives)
        return alternatives

    def _referred(self, reference: str, context: _Context) -> Node:
        """Return a reference to a definition, or the definition itself."""
        # llguidance cannot intersect a definition with anything while it is still reading that definition.
        if self._level.depth < math.inf or (self._level.cautious and context.intersected):
            return self._node(self._schema.definitions[reference], context)
        self._deepest_reference = max(self._deepest_reference, 2 * context.nesting)
        key = (reference, _Context(context.close, context.tag))
        if key not in self._references:
            if self._longest_chain + self._deepest_reference > limits.MAX_REFERENCE_DEPTH:
                return True
            self._references[key] = f"{DEFINITIONS}{len(self._references)}"
            self._unwritten.append(key)
        return {"$ref": self._references[key]}

    def _scalar_rules(self, node: Keywords) -> tuple[Keywords, list[Node]]:
        """Return the rules for a string or a number, and any further patterns that a string must match."""
        if not self._level.scalars:
            return {}, []
        rules = {
            keyword: node[keyword]
            for keyword in ("minLength", "maxLength")
            if node.get(keyword, _MAX_LENGTH) < _MAX_LENGTH
        }
        rules |= {keyword: numbers.rounded_inward(keyword, node[keyword]) for keyword in _BOUNDS if keyword in node}
        if "multipleOf" in node and self._divisors.admit(node["multipleOf"]):
            rules["multipleOf"] = node["multipleOf"]
        format = _NEAREST_FORMATS.get(node.get("format", ""), node.get("format"))
        if format in _FORMATS:
            rules["format"] = format
        look_aheads: list[Node] = []
        if "pattern" in node:
            rules["pattern"], *others = self._copied(self._schema.patterns[node["pattern"]].held)
            look_aheads = [{"pattern": pattern} for pattern in others]
        if not self._level.cautious or not rules:
            return rules, look_aheads
        types = [name for name in node.get("type", ("string", "number")) if name in ("string", "number", "integer")]

        def compile_together(some: Keywords) -> bool:
            return all(self._compiles(some | {"type": name}) for name in types)

        if compile_together(rules):
            return rules, []
        kept: Keywords = {}
        for keyword in ("pattern", "format", "minLength", "maxLength", *_BOUNDS, "multipleOf"):
            if keyword in rules and compile_together(kept | {keyword: rules[keyword]}):
                kept[keyword] = rules[keyword]
        return kept, []

    def _array_rules(self, node: Keywords, child: _Context) -> Keywords:
        rules: Keywords = {}
        if "prefixItems" in node:
            rules["prefixItems"] = [self._node(item, child) for item in node["prefixItems"]]
        rest = node.get("items", True if "contains" in node else _unevaluated(node, "unevaluatedItems"))
        if rest is not True:
            rules["items"] = self._node(rest, child)
        fewest = max(node.get("minItems", 0), node.get("minContains", 1) if "contains" in node else 0)
        if fewest:
            rules["minItems"] = min(fewest, _MAX_COUNT) if self._level.cautious else min(fewest, 100 * _MAX_COUNT)
        if node.get("maxItems", math.inf) <= max(_MAX_COUNT, 0 if self._level.cautious else rules.get("minItems", 0)):
            rules["maxItems"] = node["maxItems"]
        return rules

    def _object_rules(self, node: Keywords, child: _Context, tag: str | None) -> Keywords:
        properties = {
            self._copied(name): self._node(value, child) for name, value in node.get("properties", {}).items()
        }
        required = list(self._copied(node.get("required", ())))
        if tag in properties and tag not in required:
            required.append(tag)
        others = self._node(node.get("additionalProperties", _unevaluated(node, "unevaluatedProperties")), child)
        by_pattern, others = self._pattern_properties(node, others, child)
        names = self._schema.resolved(node.get("propertyNames", True))
        if isinstance(names, dict) and not by_pattern and others is not False:
            if (listed := rewrites.listed_values(names)) is not None and len(listed) <= _MAX_COUNT:
                unnamed = [name for name in self._copied(listed) if isinstance(name, str) and name not in properties]
                properties |= {name: self._copied(others) for name in unnamed}
                others = False
            elif (pattern := rewrites.key_pattern(names, self._schema)) and not properties and self._holds([pattern]):
                by_pattern = {self._copied(pattern): others}
                others = False
        if child.close and node.get("properties") and not _takes_others(node):
            properties |= {name: True for name in required if name not in properties}
            others = False
        rules = {"properties": properties, "required": required, "patternProperties": by_pattern}
        rules = {keyword: value for keyword, value in rules.items() if value}
        return (
            rules | self._key_counts(node, rules, others) | ({} if others is True else {"additionalProperties": others})
        )

    def _pattern_properties(self, node: Keywords, others: Node, child: _Context) -> tuple[dict[str, Node], Node]:
        """Return the rules by key pattern, and for other keys. A pattern that is not held adds an option to those."""
        held: dict[str, Node] = {}
        unheld: list[Node] = []
        for source, value in node.get("patternProperties", {}).items():
            pattern = self._schema.patterns[source]
            if pattern.is_exact and self._holds([*held, pattern.held[0]]):
                held[self._copied(pattern.held[0])] = self._node(value, child._replace(close=False))
            else:
                unheld.append(self._node(value, child))
        return held, _any_of([others, *unheld])

    def _holds(self, key_patterns: list[str]) -> bool:
        """Tell whether llguidance is to have these patterns for one object's keys. It takes none that overlap."""
        if not self._level.cautious:
            return True
        probe = {"type": "object", "patternProperties": dict.fromkeys(key_patterns, True)}
        return self._level.scalars and self._compiles(probe)

    def _key_counts(self, node: Keywords, rules: Keywords, others: Node) -> Keywords:
        """Return the bounds on an object's keys. Beside optional properties, llguidance counts only up to one."""
        counts = {keyword: count for keyword, count in node.items() if keyword in _KEY_COUNTS and count <= _MAX_COUNT}
        required = set(rules.get("required", ()))
        if self._level.cautious:
            return {}
        if rules.get("properties", {}).keys() <= required:
            return counts
        is_closed = others is False and "patternProperties" not in rules
        return {keyword: count for keyword, count in counts.items() if is_closed and count == len(required) + 1}


def _takes_others(node: Keywords) -> bool:
    """Tell whether an object says anything of keys that it does not declare."""
    about_others = ("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames")
    return any(keyword in node for keyword in (*about_others, "minProperties", "$ref", *COMBINATORS))


def _unevaluated(node: Keywords, keyword: str) -> Node:
    """Return the rule for the unevaluated members, if these are simply the ones that the node does not name."""
    is_alone = "$ref" not in node and next(applied_in_place(node), None) is None
    rule: Node = node.get(keyword, True) if is_alone else True
    return rule


def _all_of(parts: list[Node]) -> Node:
    parts = [part for part in parts if part is not True]
    if False in parts:
        return False
    return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True


def _any_of(options: list[Node]) -> Node:
    options = [option for option in options if option is not False]
    if True in options:
        return True
    return {"anyOf": options} if len(options) > 1 else options[0] if options else False


def _as_keywords(node: Node) -> Keywords:
    if isinstance(node, dict):
        return dict(node)
    return {} if node else {"enum": []}
