"""Structured output (guided decoding): turns a JSON schema, a regex or a choice into a rule of llguidance's Lark."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

import msgspec
from llguidance import regex_to_lark
from msgspec import Struct

from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input import limits, schema_numbers

Schema = dict[str, Any] | str

# Free white space would let a model write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Without `\u`, a key has one spelling. With it, `"\u0061"` would pass for another key than `"a"` and evade its schema.
_ONE_SPELLING = {"json_allowed_escapes": 'nrbtf\\"'}
_ANY_OBJECT = {"type": "object"}
_VALUE_KEYWORDS = ("const", "enum", "default", "examples")  # these hold data, and no schemas
_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")  # these hold schemas by name
_MAX_TAGS = 64  # of one option, so that the work stays linear in the schema's size
_VERBOSE = re.compile(r"(?<!\\)\(\?[imsuUR]*x[imsuUR-]*[:)]")


class Constraint(NamedTuple):
    """What the output must match, as a grammar rule."""

    field: str  # where the caller gave it
    rule: str
    one_lexeme: bool = False  # the lexer follows any number of alternatives, and the parser only some thousands
    schema: Mapping[str, Any] | None = None

    @property
    def is_regex(self) -> bool:
        return self.rule.startswith("/")

    @property
    def unescaped(self) -> str:
        """The rule without its backslashes, in which to look for the fixed text that it has."""
        return self.rule.replace("\\", "")


class NamedSchema(Struct):
    """The `json_schema` of OpenAI's `response_format`."""

    schema: Schema | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    """OpenAI's `response_format`, and TGI's `grammar`, which TGI takes under both names."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: Schema | None = None
    json_schema: NamedSchema | None = None
    schema: Schema | None = None


class StructuredOutputs(Struct):
    """vLLM's `structured_outputs`. Its older clients send the same as `guided_json` and so on."""

    json: Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None


def literal(text: str) -> str:
    """Return a Lark string that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(field: str, schema: Mapping[str, Any]) -> str:
    """Check a JSON schema, and return the Lark rule for the values that fit it."""
    _check_size(field, schema)
    layout = _LAYOUT | _ONE_SPELLING if any(map(_tells_keys_apart, _objects(schema))) else _LAYOUT
    schema_numbers.check_divisors(field, _objects(schema))
    adapted = _adapted_for_llguidance(field, schema)
    adapted["x-guidance"] = layout
    return f"%json {json.dumps(adapted, ensure_ascii=False)}"


def largest_min_properties(schema: Mapping[str, Any]) -> int:
    bounds = (node.get("minProperties") for node in _objects(schema))
    return max((int(bound) for bound in bounds if isinstance(bound, int | float)), default=0)


def _objects(schema: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (node for level in limits.levels(schema) for node in level if isinstance(node, dict))


def _tells_keys_apart(node: Mapping[str, Any]) -> bool:
    """Tell whether an object may have keys of the model's choosing, beside keys with rules of their own."""
    names_some = node.get("properties") or node.get("required")
    return bool(node.get("patternProperties") or (names_some and node.get("additionalProperties") is not False))


def from_format(field: str, spec: ResponseFormat | str | None) -> list[Constraint]:
    """Return the constraint of a `response_format` or a `grammar`, if it has one."""
    if isinstance(spec, str):
        raise Unsupported(field, 'GBNF is not read, so send {"type": "json" or "regex", "value": ...}')
    if spec is None or spec.type == "text":
        return []
    if spec.type == "regex":
        if not isinstance(spec.value, str):
            raise Invalid(f"`{field}.value` must be a regular expression, as a string", field)
        return [_regex_constraint(field, spec.value)]
    schema = spec.schema if spec.value is None else spec.value
    if spec.type == "json_schema":
        if spec.json_schema:
            schema = spec.json_schema.schema
        elif isinstance(schema, dict) and "schema" in schema:
            schema = schema["schema"]
        if schema is None:
            raise Invalid(f"`{field}` of the type `json_schema` needs `json_schema.schema`", field)
    return [_schema_constraint(field, _ANY_OBJECT if schema is None else schema)]


def from_structured(prefix: str, spec: StructuredOutputs | None) -> list[Constraint]:
    """Return the constraints among vLLM's options, whose names in the body begin with `prefix`."""
    if spec is None:
        return []
    for name in ("grammar", "structural_tag"):
        if getattr(spec, name) is not None:
            raise Unsupported(prefix + name, "use a JSON schema, a regex or a choice")
    if spec.whitespace_pattern is not None:
        raise Unsupported(f"{prefix}whitespace_pattern", "JSON is written on one line")
    if spec.disable_additional_properties:
        raise Unsupported(f"{prefix}disable_additional_properties", 'put `"additionalProperties": false` in the schema')
    constraints = [_schema_constraint(f"{prefix}json_object", _ANY_OBJECT)] if spec.json_object else []
    if spec.json is not None:
        constraints.append(_schema_constraint(f"{prefix}json", spec.json))
    if spec.regex is not None:
        constraints.append(_regex_constraint(f"{prefix}regex", spec.regex))
    if spec.choice is not None:
        if not spec.choice:
            raise Invalid(f"`{prefix}choice` cannot be empty", f"{prefix}choice")
        limits.at_most(limits.MAX_CHOICES, spec.choice, f"{prefix}choice", "choices")
        longest = max(spec.choice, key=len)
        limits.at_most(limits.MAX_CHOICE_CHARACTERS, longest, f"{prefix}choice", "characters in one choice")
        constraints.append(Constraint(f"{prefix}choice", " | ".join(map(literal, spec.choice)), one_lexeme=True))
    return constraints


def at_most_one(constraints: list[Constraint]) -> Constraint | None:
    """Return the one constraint, or refuse several. Some libraries send one schema under two names."""
    if len({constraint.rule for constraint in constraints}) > 1:
        fields = ", ".join(f"`{constraint.field}`" for constraint in constraints)
        raise Invalid(f"only one constraint may be given. Given: {fields}")
    return constraints[0] if constraints else None


def _adapted_for_llguidance(field: str, schema: Mapping[str, Any]) -> Any:
    """Return a copy of a schema with numbers that llguidance reads exactly, and with `anyOf` for each tagged union.

    llguidance takes a `oneOf` only if it sees that the options exclude each other, and it looks behind no `$ref`.
    pydantic writes every tagged union that way. Where the tags do differ, `anyOf` means the same.
    """

    @cache
    def tags_behind(reference: str) -> dict[str, list[object]]:
        match = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", reference)
        definitions = schema.get(match[1]) if match else None
        return _tags(definitions.get(match[2])) if match and isinstance(definitions, dict) else {}

    def adapt(node: Any, refs_are_from_root: bool) -> Any:
        if isinstance(node, list):
            return [adapt(item, refs_are_from_root) for item in node]
        if not isinstance(node, Mapping):
            return node
        if "$id" in node and node is not schema:  # references start anew here
            refs_are_from_root = False
        copy = {}
        for key, value in node.items():
            if key in _VALUE_KEYWORDS:
                copy[key] = value
            elif key in _MAP_KEYWORDS and isinstance(value, dict):
                copy[key] = {name: adapt(child, refs_are_from_root) for name, child in value.items()}
            else:
                copy[key] = adapt(value, refs_are_from_root)
        schema_numbers.check_constants(field, copy)
        copy |= schema_numbers.rounded_bounds(field, copy)
        if refs_are_from_root and _is_tagged_union(copy, tags_behind):
            copy["anyOf"] = copy.pop("oneOf")
            del copy["discriminator"]  # llguidance takes no key that it does not know beside a recursive option
        return copy

    return adapt(schema, refs_are_from_root=True)


def _is_tagged_union(node: Mapping[str, Any], tags_behind: Callable[[str], dict[str, list[object]]]) -> bool:
    """Tell whether each option of a `oneOf` is a reference, to an object with a tag that no other option has."""
    match node:
        case {"oneOf": [*options], "discriminator": {"propertyName": str(name)}} if "anyOf" not in node:
            references = (option.get("$ref") if isinstance(option, dict) else None for option in options)
            tags = [tags_behind(ref).get(name, []) if isinstance(ref, str) else [] for ref in references]
            return all(tags) and len(set().union(*tags)) == sum(map(len, tags))
    return False


def _tags(option: object) -> dict[str, list[object]]:
    """Return the properties that an object must have with one of a few values, and those values."""
    match option:
        case {"type": "object", "required": [*required], "properties": dict(properties)}:
            return {name: _tag_values(properties.get(name)) for name in required if isinstance(name, str)}
    return {}


def _tag_values(schema: object) -> list[object]:
    match schema:
        case {"const": str(value) | int(value)}:
            return [value]
        case {"enum": [*values]} if len(values) <= _MAX_TAGS and all(isinstance(tag, str | int) for tag in values):
            return values
    return []


def _check_size(field: str, schema: Mapping[str, Any]) -> None:
    """Refuse a schema that is over any of the limits."""
    limits.at_most(limits.MAX_SCHEMA_CHARACTERS, json.dumps(schema, ensure_ascii=False), field, "characters of schema")
    reference_depths: dict[str, int] = {}
    all_properties: list[str] = []
    for depth, level in enumerate(limits.levels(schema), 1):
        if depth > limits.MAX_SCHEMA_NESTING:
            raise Invalid(f"`{field}` is nested more than {limits.MAX_SCHEMA_NESTING} deep", field)
        nodes = [node for node in level if isinstance(node, dict)]
        reference_depths |= {node["$ref"]: depth for node in nodes if isinstance(node.get("$ref"), str)}
        for node in nodes:
            if isinstance(properties := node.get("properties"), dict):
                limits.at_most(limits.MAX_OBJECT_PROPERTIES, properties, field, "properties in one object")
                all_properties += properties
            for pattern in (node.get("pattern"), *node):  # a key may be one of `patternProperties`
                if isinstance(pattern, str):
                    _check_regex(field, pattern)
    limits.at_most(limits.MAX_SCHEMA_PROPERTIES, all_properties, field, "properties in all")
    # A chain meets each reference once at most, so the sum of their depths bounds the longest.
    if (total := sum(reference_depths.values())) > limits.MAX_REFERENCE_DEPTH:
        rule = f"the depths of its distinct `$ref`s must add up to {limits.MAX_REFERENCE_DEPTH} or less"
        raise Invalid(f"`{field}` is too large: {rule}. Given: {total}", field)


def _check_regex(field: str, pattern: str) -> None:
    if len(pattern) > limits.MAX_REGEX_CHARACTERS:
        rule = f"takes patterns of up to {limits.MAX_REGEX_CHARACTERS} characters"
        raise Invalid(f"`{field}` {rule}. Given: {len(pattern)}", field)


def _schema_constraint(field: str, source: object) -> Constraint:
    try:
        schema = limits.decode_json(source) if isinstance(source, str) else source
    except msgspec.DecodeError as error:
        raise Invalid(f"`{field}` is not a JSON schema: {error}", field) from error
    if not isinstance(schema, dict):
        raise Invalid(f"`{field}` must be a JSON schema, which is an object. Given: {type(schema).__name__}", field)
    return Constraint(field, json_rule(field, schema), schema=schema)


def _regex_constraint(field: str, pattern: str) -> Constraint:
    if not pattern:
        raise Invalid(f"`{field}` cannot be an empty regular expression", field)
    _check_regex(field, pattern)
    trailing_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if trailing_backslashes % 2:
        raise Invalid(f"`{field}` ends in a backslash that escapes nothing", field)
    # Lark needs these written as escapes, which would then count as part of the pattern.
    if _VERBOSE.search(pattern) and re.search(r"[\n\r\t]", pattern):
        raise Invalid(f"`{field}` has the flag `x`, so it must be on one line and without tabs", field)
    return Constraint(field, f"/{regex_to_lark(pattern, 'd')}/")
