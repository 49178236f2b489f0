"""Every spelling of a constraint on the answer, each turned into one rule of llguidance's Lark."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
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
_VALUES = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_MAX_TAGS = 64  # of one option, so that the work stays linear in the schema's size
_VERBOSE = re.compile(r"(?<!\\)\(\?[imsuUR]*x[imsuUR-]*[:)]")


class Constraint(NamedTuple):
    field: str  # where the caller gave it
    rule: str
    one_lexeme: bool = False  # the lexer follows any number of alternatives, and the parser only some thousands
    schema: Mapping[str, Any] | None = None


class NamedSchema(Struct):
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
    """vLLM's. Its older clients send the same as `guided_json` and so on."""

    json: Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(field: str, schema: Mapping[str, Any]) -> str:
    _check_size(field, schema)
    layout = _LAYOUT | _ONE_SPELLING if any(map(_tells_keys_apart, _objects(schema))) else _LAYOUT
    schema_numbers.check_divisors(field, _objects(schema))
    safe = _rewritten(schema, partial(schema_numbers.made_safe, field))
    return f"%json {json.dumps({**_with_plain_unions(safe), 'x-guidance': layout}, ensure_ascii=False)}"


def fewest_keys(schema: Mapping[str, Any]) -> int:
    """Return the largest `minProperties` in a schema."""
    given = (each.get("minProperties") for each in _objects(schema))
    return max((int(each) for each in given if isinstance(each, int | float)), default=0)


def _objects(schema: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (each for level in limits.levels(schema) for each in level if isinstance(each, dict))


def _tells_keys_apart(node: Mapping[str, Any]) -> bool:
    """Tell whether an object may have keys of the model's choosing, beside keys with rules of their own."""
    names_some = node.get("properties") or node.get("required")
    return bool(node.get("patternProperties") or (names_some and node.get("additionalProperties") is not False))


def from_format(field: str, given: ResponseFormat | str | None) -> list[Constraint]:
    if isinstance(given, str):
        raise Unsupported(field, 'GBNF is not read, so send {"type": "json" or "regex", "value": ...}')
    if given is None or given.type == "text":
        return []
    if given.type == "regex":
        if not isinstance(given.value, str):
            raise Invalid(f"`{field}.value` must be a regular expression, as a string", field)
        return [_regex(field, given.value)]
    schema = given.schema if given.value is None else given.value
    if given.type == "json_schema":
        if given.json_schema:
            schema = given.json_schema.schema
        elif isinstance(schema, dict) and "schema" in schema:
            schema = schema["schema"]
        if schema is None:
            raise Invalid(f"`{field}` of the type `json_schema` needs `json_schema.schema`", field)
    return [_schema(field, _ANY_OBJECT if schema is None else schema)]


def from_structured(prefix: str, given: StructuredOutputs | None) -> list[Constraint]:
    if given is None:
        return []
    for name in ("grammar", "structural_tag"):
        if getattr(given, name) is not None:
            raise Unsupported(prefix + name, "use a JSON schema, a regex or a choice")
    if given.whitespace_pattern is not None:
        raise Unsupported(f"{prefix}whitespace_pattern", "JSON is written on one line")
    if given.disable_additional_properties:
        raise Unsupported(f"{prefix}disable_additional_properties", 'put `"additionalProperties": false` in the schema')
    found = [_schema(f"{prefix}json_object", _ANY_OBJECT)] if given.json_object else []
    if given.json is not None:
        found.append(_schema(f"{prefix}json", given.json))
    if given.regex is not None:
        found.append(_regex(f"{prefix}regex", given.regex))
    if given.choice is not None:
        if not given.choice:
            raise Invalid(f"`{prefix}choice` cannot be empty", f"{prefix}choice")
        limits.at_most(limits.MAX_CHOICES, given.choice, f"{prefix}choice", "choices")
        longest = max(given.choice, key=len)
        limits.at_most(limits.MAX_CHOICE_CHARACTERS, longest, f"{prefix}choice", "characters in one choice")
        found.append(Constraint(f"{prefix}choice", " | ".join(map(literal, given.choice)), one_lexeme=True))
    return found


def only(found: list[Constraint]) -> Constraint | None:
    """Some libraries send one schema under two names, to suit any server."""
    if len({each.rule for each in found}) > 1:
        raise Invalid(f"only one constraint may be given. Given: {', '.join(f'`{each.field}`' for each in found)}")
    return found[0] if found else None


def _with_plain_unions(schema: Mapping[str, Any]) -> Any:
    """llguidance takes a `oneOf` only if it sees that the options exclude each other, and it looks behind no `$ref`.

    pydantic writes every tagged union that way. Where the tags do differ, `anyOf` means the same.
    """

    @cache
    def tags_behind(reference: str) -> dict[str, list[object]]:
        named = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", reference)
        shelf = schema.get(named[1]) if named else None
        return _tags(shelf.get(named[2])) if named and isinstance(shelf, dict) else {}

    def is_tagged(node: Mapping[str, Any]) -> bool:
        match node:
            case {"oneOf": [*options], "discriminator": {"propertyName": str(name)}} if "anyOf" not in node:
                references = (each.get("$ref") if isinstance(each, dict) else None for each in options)
                found = [tags_behind(each).get(name, []) if isinstance(each, str) else [] for each in references]
                return all(found) and len(set().union(*found)) == sum(map(len, found))
        return False

    def plain(node: dict[str, Any]) -> dict[str, Any]:
        if is_tagged(node):
            node["anyOf"] = node.pop("oneOf")
            del node["discriminator"]  # llguidance takes no key that it does not know beside a recursive option
        return node

    # References start anew at an `$id`.
    return _rewritten(schema, plain, keep=lambda node: "$id" in node and node is not schema)


def _rewritten(
    node: Any,
    change: Callable[[dict[str, Any]], dict[str, Any]],
    keep: Callable[[Mapping[str, Any]], bool] = lambda node: False,
) -> Any:
    """Return a copy of a schema with `change` applied to each schema in it, but for the parts to `keep`."""
    if isinstance(node, list):
        return [_rewritten(each, change, keep) for each in node]
    if not isinstance(node, Mapping) or keep(node):
        return node
    result = {}
    for key, value in node.items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: _rewritten(each, change, keep) for name, each in value.items()}
        else:
            result[key] = value if key in _VALUES else _rewritten(value, change, keep)
    return change(result)


def _tags(option: object) -> dict[str, list[object]]:
    """The properties that an object must have with one of a few values, and those values."""
    match option:
        case {"type": "object", "required": [*required], "properties": dict(properties)}:
            given = {name: properties.get(name) for name in required if isinstance(name, str)}
            return {name: _values(each) for name, each in given.items()}
    return {}


def _values(schema: object) -> list[object]:
    match schema:
        case {"const": str(value) | int(value)}:
            return [value]
        case {"enum": [*values]} if len(values) <= _MAX_TAGS and all(isinstance(each, str | int) for each in values):
            return values
    return []


def _check_size(field: str, schema: Mapping[str, Any]) -> None:
    """A chain meets each reference once at most, so the sum of their depths bounds the longest."""
    limits.at_most(limits.MAX_SCHEMA_CHARACTERS, json.dumps(schema, ensure_ascii=False), field, "characters of schema")
    depths: dict[str, int] = {}
    properties: list[str] = []
    for depth, level in enumerate(limits.levels(schema), 1):
        if depth > limits.MAX_SCHEMA_NESTING:
            raise Invalid(f"`{field}` is nested more than {limits.MAX_SCHEMA_NESTING} deep", field)
        objects = [each for each in level if isinstance(each, dict)]
        depths |= {each["$ref"]: depth for each in objects if isinstance(each.get("$ref"), str)}
        for each in objects:
            if isinstance(own := each.get("properties"), dict):
                limits.at_most(limits.MAX_OBJECT_PROPERTIES, own, field, "properties in one object")
                properties += own
            for pattern in (each.get("pattern"), *each):  # a key may be one of `patternProperties`
                _check_regex(field, pattern if isinstance(pattern, str) else "")
    limits.at_most(limits.MAX_SCHEMA_PROPERTIES, properties, field, "properties in all")
    if (total := sum(depths.values())) > limits.MAX_REFERENCE_DEPTH:
        rule = f"the depths of its distinct `$ref`s must add up to {limits.MAX_REFERENCE_DEPTH} or less"
        raise Invalid(f"`{field}` is too large: {rule}. Given: {total}", field)


def _check_regex(field: str, pattern: str) -> None:
    if len(pattern) > limits.MAX_REGEX_CHARACTERS:
        rule = f"takes patterns of up to {limits.MAX_REGEX_CHARACTERS} characters"
        raise Invalid(f"`{field}` {rule}. Given: {len(pattern)}", field)


def _schema(field: str, given: object) -> Constraint:
    try:
        schema = limits.decode_json(given) if isinstance(given, str) else given
    except msgspec.DecodeError as error:
        raise Invalid(f"`{field}` is not a JSON schema: {error}", field) from error
    if not isinstance(schema, dict):
        raise Invalid(f"`{field}` must be a JSON schema, which is an object. Given: {type(schema).__name__}", field)
    return Constraint(field, json_rule(field, schema), schema=schema)


def _regex(field: str, pattern: str) -> Constraint:
    if not pattern:
        raise Invalid(f"`{field}` cannot be an empty regular expression", field)
    _check_regex(field, pattern)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise Invalid(f"`{field}` ends in a backslash that escapes nothing", field)
    # Lark needs these written as escapes, which would then count as part of the pattern.
    if _VERBOSE.search(pattern) and re.search(r"[\n\r\t]", pattern):
        raise Invalid(f"`{field}` has the flag `x`, so it must be on one line and without tabs", field)
    return Constraint(field, f"/{regex_to_lark(pattern, 'd')}/")
