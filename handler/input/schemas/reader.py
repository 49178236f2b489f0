"""Reads a caller's JSON schema, of any draft, into a `Schema`.

Libraries mix the drafts, and often name none. So each keyword is known by its shape, and applies whatever `$schema`
says. What only annotates is left out, and so is a definition that nothing refers to.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

import regex
from jsonschema_specifications import REGISTRY as METASCHEMAS
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT202012

from mainstay.handler.errors import Invalid
from mainstay.handler.input import limits
from mainstay.handler.input.schemas import numbers, patterns
from mainstay.handler.input.schemas.budget import Budget
from mainstay.handler.input.schemas.schema import (
    COMBINATORS,
    CONDITIONALS,
    DEFINITIONS,
    DEPENDENCIES,
    TYPES,
    Keywords,
    Node,
    Origin,
    Schema,
    applied_in_place,
)

Resolver = Any  # `referencing` does not export its type

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
_SUBSCHEMAS = {"items", "contains", "additionalProperties", "propertyNames", *_UNEVALUATED, *CONDITIONALS}
_COUNTS = {f"{end}{unit}" for end in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SHAPES: dict[str, tuple[type | tuple[type, ...], str]] = {
    **dict.fromkeys(("properties", "patternProperties", *DEPENDENCIES), (dict, "an object")),
    **dict.fromkeys((*COMBINATORS, "prefixItems", "enum", "required"), (list, "an array")),
    **dict.fromkeys((*_REFERENCES, "pattern", "format"), (str, "a string")),
    **dict.fromkeys(_COUNTS | _NUMBERS, ((int, float), "a number")),
    "uniqueItems": (bool, "true or false"),
    "type": ((str, list), "a string or an array"),
}
# What `referencing` raises where a schema has the wrong shape.
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


def read_schema(source: Mapping[str, Any], origin: Origin, budget: Budget) -> Schema:
    """Read a schema, or refuse it with the place of its fault."""
    _check_size(source, origin)
    return _Reader(source, origin, budget).read()


def _check_size(source: Mapping[str, Any], origin: Origin) -> None:
    def at_most(limit: int, given: int, unit: str) -> None:
        if given > limit:
            raise Invalid(f"{origin.label} takes up to {limit} {unit}. Given: {given}", origin.field)

    at_most(limits.MAX_SCHEMA_CHARACTERS, len(json.dumps(source, ensure_ascii=False)), "characters of schema")
    counts = []
    for depth, level in enumerate(limits.levels(source), 1):
        if depth > limits.MAX_SCHEMA_NESTING:
            raise Invalid(f"{origin.label} is nested more than {limits.MAX_SCHEMA_NESTING} deep", origin.field)
        maps = (node.get("properties") for node in level if isinstance(node, dict))
        counts += [len(properties) for properties in maps if isinstance(properties, dict)]
    at_most(limits.MAX_OBJECT_PROPERTIES, max(counts, default=0), "properties in one object")
    at_most(limits.MAX_SCHEMA_PROPERTIES, sum(counts), "properties in all")


class _Reader:
    """Reads the root, and then each subschema that a `$ref` has led to."""

    def __init__(self, source: Mapping[str, Any], origin: Origin, budget: Budget) -> None:
        self._source = source
        self._origin = origin
        self._budget = budget
        draft = str(source.get("$schema"))
        self._is_draft_3 = "draft-03" in draft
        is_before_6 = self._is_draft_3 or "draft-04" in draft or isinstance(source.get("id"), str)
        self._id_keyword = "id" if is_before_6 and "$id" not in source else "$id"
        self._specification = DRAFT4 if self._id_keyword == "id" else DRAFT7 if "draft-0" in draft else DRAFT202012
        self._root_resolver = self._resolver_at_root()

        self._references: dict[int, str] = {}  # by the `id` of the caller's subschema
        self._unread: deque[tuple[str, object, str, Resolver]] = deque()
        self._patterns: dict[str, patterns.Pattern] = {}
        self._unrolled_size = 0
        self._places: dict[int, str] = {}

    def read(self) -> Schema:
        root = self._node(self._source, "#", self._root_resolver)
        definitions = {}
        while self._unread:
            reference, source, place, resolver = self._unread.popleft()
            definitions[reference] = self._node(source, place, resolver)
        schema = Schema(self._origin, root, definitions, self._patterns, self._places)
        _refuse_endless_references(schema)
        return schema

    def _resolver_at_root(self) -> Resolver:
        """Return a resolver that knows this schema and the drafts' own, and retrieves nothing."""
        id = self._source.get(self._id_keyword)
        base = id.partition("#")[0] if isinstance(id, str) else ""
        registry = METASCHEMAS.with_resource(base, self._specification.create_resource(self._source))
        with suppress(*_MALFORMED):  # then only a pointer from the root can be followed
            registry = registry.crawl()
        return registry.resolver(base)

    def _node(self, source: object, place: str, resolver: Resolver) -> Node:
        self._budget.spend()
        if isinstance(source, bool):
            return source
        if not isinstance(source, Mapping):
            raise self._origin.refusal(place, "schema must be an object or a boolean")
        node: Keywords = {}
        self._places[id(node)] = place
        for keyword, value in self._modernized(source).items():
            if keyword in _SHAPES:
                self._check_shape(keyword, value, place)
            if keyword in _REFERENCES:
                reference = self._reference(value, place, resolver)
                node.setdefault("$ref", reference)
            elif keyword in _SHAPES or keyword in _SUBSCHEMAS or keyword == "const":
                node[keyword] = self._value(keyword, value, f"{place}/{keyword}", resolver)
        match source.get("discriminator"):
            case {"propertyName": str(tag)} if "oneOf" in node or "anyOf" in node:
                node["discriminator"] = tag
        return node or True

    def _subschema(self, source: object, place: str, resolver: Resolver) -> Node:
        if isinstance(source, dict) and isinstance(source.get(self._id_keyword), str):
            with suppress(ValueError):
                resolver = resolver.in_subresource(self._specification.create_resource(source))
        return self._node(source, place, resolver)

    def _modernized(self, source: Mapping[str, Any]) -> Keywords:
        """Return one node's keywords as draft 2020-12 spells them. Some libraries write null for what is absent."""
        node = {keyword: value for keyword, value in source.items() if value is not None or keyword == "const"}
        if isinstance(node.get("items"), list):
            node["prefixItems"] = node.pop("items")
            node["items"] = node.get("additionalItems", True)
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
                node[exclusive] = node.pop(bound)
        if isinstance(node.get("required"), bool):
            del node["required"]
        if isinstance(properties := node.get("properties"), dict) and "required" not in node:
            flagged = [
                key for key, each in properties.items() if isinstance(each, dict) and each.get("required") is True
            ]
            node |= {"required": flagged} if flagged else {}
        if node.get("type") == "any":
            del node["type"]
        if self._is_draft_3:
            if "divisibleBy" in node:
                node["multipleOf"] = node["divisibleBy"]
            if parents := node.get("extends"):
                node["allOf"] = parents if isinstance(parents, list) else [parents]
        return node

    def _check_shape(self, keyword: str, value: Any, place: str) -> None:
        kind, words = _SHAPES[keyword]
        has_shape = isinstance(value, kind) and isinstance(value, bool) == (kind is bool)
        if not has_shape:
            cause = f"must be {words}"
        elif keyword in _COUNTS and (value < 0 or value % 1):
            cause = "must be a whole number, and not negative"
        elif keyword in _COUNTS and keyword.startswith("min") and value > limits.MAX_REPLY_TOKENS:
            cause = f"must be {limits.MAX_REPLY_TOKENS} or less, since no answer is longer"
        elif keyword == "multipleOf" and value <= 0:
            cause = "must be above 0"
        elif keyword in COMBINATORS and not value:
            cause = "cannot be empty"
        elif keyword == "type" and not all(name in (*TYPES, "integer") for name in _listed(value)):
            cause = f"must be among {', '.join(TYPES)} and integer"
        else:
            return
        raise self._origin.refusal(place, f"`{keyword}` {cause}")

    def _value(self, keyword: str, value: Any, place: str, resolver: Resolver) -> Any:
        """Read the value of a keyword that asserts something."""

        def member(name: object, source: object) -> Node:
            step = str(name).replace("~", "~0").replace("/", "~1")
            return self._subschema(source, f"{place}/{step}", resolver)

        if keyword in _SUBSCHEMAS:
            return self._subschema(value, place, resolver)
        if keyword in ("anyOf", "oneOf"):  # the validator quotes the whole value for each `false`
            return [member(index, source) for index, source in enumerate(value) if source is not False] or [False]
        if keyword in ("allOf", "prefixItems"):
            return [member(index, source) for index, source in enumerate(value)]
        if keyword == "properties":
            return {name: member(name, source) for name, source in value.items()}
        if keyword == "patternProperties":
            return {self._pattern(pattern, place): member(pattern, source) for pattern, source in value.items()}
        if keyword in DEPENDENCIES:
            return {
                name: self._names(needed, place) if isinstance(needed, list | str) else member(name, needed)
                for name, needed in value.items()
            }
        if keyword == "required":
            return self._names(value, place)
        if keyword == "type":
            return list(dict.fromkeys(_listed(value)))
        if keyword == "pattern":
            return self._pattern(value, place)
        if fault := numbers.fault(keyword, value):
            raise self._origin.refusal(place, fault)
        return int(value) if keyword in _COUNTS else value

    def _names(self, value: object, place: str) -> list[str]:
        names = _listed(value)
        if not all(isinstance(name, str) for name in names):
            raise self._origin.refusal(place, "the names of properties must be strings")
        return list(dict.fromkeys(names))

    def _pattern(self, source: str, place: str) -> str:
        """Check and translate a pattern, and return it as it was."""
        if source in self._patterns:
            return source
        self._budget.spend()
        if len(source) > limits.MAX_REGEX_CHARACTERS:
            rule = f"a pattern takes up to {limits.MAX_REGEX_CHARACTERS} characters"
            raise self._origin.refusal(place, f"{rule}. Given: {len(source)}")
        try:
            pattern = self._patterns[source] = patterns.translate(source)
            self._unrolled_size += pattern.unrolled_size
            if self._unrolled_size > limits.MAX_UNROLLED_PATTERNS:
                raise ValueError(f"with their repeats written out, patterns take up to {limits.MAX_UNROLLED_PATTERNS}")
            regex.compile(pattern.checked, cache_pattern=False)
        except (ValueError, OverflowError, regex.error) as error:
            raise self._origin.refusal(place, f"the pattern cannot be read: {getattr(error, 'msg', error)}") from error
        return source

    def _reference(self, target: str, place: str, resolver: Resolver) -> str:
        """Return the key of the definition that a reference leads to, which is read later."""
        # Generators give every subschema an id, and still mean their pointers from the root.
        for scope in (resolver, self._root_resolver):
            with suppress(Unresolvable, *_MALFORMED):
                found = scope.lookup(target)
                break
        else:
            raise self._origin.refusal(place, f"`$ref` leads to nothing in this schema, and none is fetched: {target}")
        key = id(found.contents)
        if key not in self._references:
            self._references[key] = f"{DEFINITIONS}{len(self._references)}"
            self._unread.append((self._references[key], found.contents, target, found.resolver))
        return self._references[key]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _refuse_endless_references(schema: Schema) -> None:
    """Refuse a definition that leads back to itself for the same value, since no check of it could end."""

    def references(node: Node) -> Iterator[str]:
        if isinstance(node, dict):
            if "$ref" in node:
                yield node["$ref"]
            for subschema in applied_in_place(node):
                yield from references(subschema)

    graph = {reference: list(references(node)) for reference, node in schema.definitions.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        place = schema.places[id(schema.definitions[error.args[1][0]])]
        raise schema.origin.refusal(place, "a `$ref` leads back to itself for the same value") from error
