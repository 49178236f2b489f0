"""Checks a value against a schema with the `jsonschema` package, within a budget.

That package is Python, so it can be stopped between any two keywords, and other threads run meanwhile. The keywords
that could still take long are replaced here: those that run a pattern, and `uniqueItems`. `jsonschema_rs` holds the
GIL and cannot be stopped, so it only judges formats, for which it needs no other package.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import jsonschema_rs
import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry

from mainstay.handler.input.schemas.budget import Budget, OverBudget
from mainstay.handler.input.schemas.schema import COMBINATORS, DEPENDENCIES, Keywords, Node, Schema

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Keywords], Iterable[ValidationError] | None]  # validator, its value, instance, node

# The standard's. Any other format only annotates.
FORMATS = (
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uuid", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
    "regex",
)
_MAX_DEPTH = 200  # of keywords within keywords, each of which takes up to four of Python's frames
_MAX_NAME_CHARACTERS = 10_000  # some formats take time with the square of their length
_UNBOUNDED_FORMATS = ("uri", "uri-reference", "iri", "iri-reference")  # a `data:` URL may be long
# An option of a union that fails on one of these is probably not the one that was meant.
_SELECTING = (None, "type", "const", "enum", "required", "additionalProperties")


class Miss(NamedTuple):
    """A rule that a value breaks."""

    keyword: str
    path: str  # to the part of the value that breaks it


class _Check:
    """The state of one check."""

    def __init__(self, schema: Schema, budget: Budget) -> None:
        self.schema = schema
        self.budget = budget
        self.depth = 0
        self._compiled: dict[str, Any] = {}

    def matches(self, pattern: str, text: str) -> bool:
        if pattern not in self._compiled:
            self._compiled[pattern] = regex.compile(self.schema.patterns[pattern].checked, cache_pattern=False)
        try:
            return bool(self._compiled[pattern].search(text, concurrent=True, timeout=self.budget.spend()))
        except (TimeoutError, MemoryError):
            raise OverBudget from None


_current: ContextVar[_Check] = ContextVar("check")


def first_miss(schema: Schema, value: object, budget: Budget) -> Miss | None:
    """Return a rule that a JSON value breaks, or None if it is valid. Raise `OverBudget` if that cannot be told."""
    token = _current.set(_Check(schema, budget))
    try:
        error = next(_Validator(schema.root, registry=Registry()).iter_errors(value), None)
    finally:
        _current.reset(token)
    if error is None:
        return None
    cause = _likeliest_cause(error)
    return Miss(cause.validator or "false", cause.json_path)


def _likeliest_cause(error: ValidationError) -> Any:
    """Return the error within a union that tells most: that of the option which was probably meant."""
    causes = map(_likeliest_cause, error.context)
    return max(causes, key=lambda cause: (cause.validator not in _SELECTING, len(cause.absolute_path)), default=error)


def _bounded(keyword: Keyword) -> Keyword:
    """Return a keyword that counts against the budget, and ends at its first error."""

    def run(validator: Validator, value: Any, instance: Any, node: Keywords) -> list[ValidationError]:
        check = _current.get()
        check.budget.spend()
        if check.depth >= _MAX_DEPTH:
            raise OverBudget
        check.depth += 1
        errors = list(islice(keyword(validator, value, instance, node) or (), 1))
        check.depth -= 1
        return errors

    return run


def _fails(holds: bool) -> list[ValidationError]:
    return [] if holds else [ValidationError("")]


def _reference(validator: Any, reference: str, instance: Any, node: Keywords) -> Iterable[ValidationError]:
    errors: Errors = validator.descend(instance, _current.get().schema.definitions[reference])
    return errors


def _pattern(validator: Any, pattern: str, instance: Any, node: Keywords) -> Iterable[ValidationError]:
    return _fails(not isinstance(instance, str) or _current.get().matches(pattern, instance))


def _format(validator: Any, format: str, instance: Any, node: Keywords) -> Iterable[ValidationError]:
    if format not in FORMATS or not isinstance(instance, str):
        return []
    is_too_long = len(instance) > _MAX_NAME_CHARACTERS and format not in _UNBOUNDED_FORMATS
    return _fails(not is_too_long and _format_validator(format).is_valid(instance))


@cache
def _format_validator(format: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for({"format": format}, validate_formats=True, offline=True)


def _multiple_of(validator: Any, divisor: float, instance: Any, node: Keywords) -> Iterable[ValidationError]:
    """Divide the decimals that were written. As floats, 19.99 is no multiple of 0.01."""
    return _fails(type(instance) not in (int, float) or not Fraction(str(instance)) % Fraction(str(divisor)))


def _unique_items(validator: Any, wanted: bool, instance: Any, node: Keywords) -> Iterable[ValidationError]:
    return _fails(not (wanted and isinstance(instance, list)) or len(set(map(_hashable, instance))) == len(instance))


def _hashable(value: Any) -> Hashable:
    """Return something that is equal for equal JSON values. Numbers become text, whose hashes nobody can choose."""
    if isinstance(value, dict):
        return frozenset(zip(value, map(_hashable, value.values()), strict=True))
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _pattern_properties(validator: Any, rules: Keywords, instance: Any, node: Keywords) -> Errors:
    if isinstance(instance, dict):
        for pattern, rule in rules.items():
            for key, value in instance.items():
                if _current.get().matches(pattern, key):
                    yield from validator.descend(value, rule, path=key)


def _additional_properties(validator: Any, rule: Node, instance: Any, node: Keywords) -> Iterable[ValidationError]:
    return _rest(validator, rule, instance, _named(instance, node)) if isinstance(instance, dict) else []


def _unevaluated_properties(validator: Any, rule: Node, instance: Any, node: Keywords) -> Iterable[ValidationError]:
    return _rest(validator, rule, instance, _evaluated(validator, instance, node)) if isinstance(instance, dict) else []


def _unevaluated_items(validator: Any, rule: Node, instance: Any, node: Keywords) -> Iterable[ValidationError]:
    return _rest(validator, rule, instance, _evaluated(validator, instance, node)) if isinstance(instance, list) else []


def _members(instance: Any) -> dict[Any, Any]:
    return instance if isinstance(instance, dict) else dict(enumerate(instance))


def _rest(validator: Any, rule: Node, instance: Any, taken: set[Any]) -> Errors:
    """Check the members of an object or an array whose keys or indexes are not `taken`."""
    for key, value in _members(instance).items():
        if key not in taken:
            yield from _fails(False) if rule is False else validator.descend(value, rule, path=key)


def _named(instance: dict[str, Any], node: Keywords) -> set[Any]:
    """Return the keys that a node's `properties` and `patternProperties` apply to."""
    check = _current.get()
    matched = {key for pattern in node.get("patternProperties", ()) for key in instance if check.matches(pattern, key)}
    return matched | set(node.get("properties", ()))


def _evaluated(validator: Any, instance: Any, root: Keywords) -> set[Any]:
    """Return the keys or indexes that a node has a rule for, itself or in the subschemas that the value fits."""
    check = _current.get()
    is_object = isinstance(instance, dict)
    own_rest, inner_rest = (
        ("additionalProperties", "unevaluatedProperties") if is_object else ("items", "unevaluatedItems")
    )
    evaluated: set[Any] = set()
    waiting: list[Node] = [root]
    while waiting:
        check.budget.spend()
        node = waiting.pop()
        if isinstance(node, bool):
            continue
        if own_rest in node or (inner_rest in node and node is not root):
            return set(_members(instance))
        if is_object:
            evaluated |= _named(instance, node)
            triggered = (
                needed for name in DEPENDENCIES for key, needed in node.get(name, {}).items() if key in instance
            )
            waiting += (needed for needed in triggered if not isinstance(needed, list))
        else:
            evaluated.update(range(len(node.get("prefixItems", ()))))
            if "contains" in node:
                contained = validator.evolve(schema=node["contains"])
                evaluated.update(index for index, item in enumerate(instance) if contained.is_valid(item))
        if "$ref" in node:
            waiting.append(check.schema.definitions[node["$ref"]])
        for option in (option for keyword in COMBINATORS for option in node.get(keyword, ())):
            if validator.evolve(schema=option).is_valid(instance):
                waiting.append(option)
        if "if" in node:
            holds = validator.evolve(schema=node["if"]).is_valid(instance)
            waiting += [node["if"], node.get("then", True)] if holds else [node.get("else", True)]
    return evaluated


_KEYWORDS: dict[str, Any] = {
    **Draft202012Validator.VALIDATORS,
    **dict.fromkeys(DEPENDENCIES, Draft7Validator.VALIDATORS["dependencies"]),
    "$ref": _reference,
    "pattern": _pattern,
    "format": _format,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
}
_Validator = validators.extend(Draft202012Validator, {name: _bounded(keyword) for name, keyword in _KEYWORDS.items()})
