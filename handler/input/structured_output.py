"""Structured output (guided decoding): a request's JSON schema, regex or choice, as a rule of llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from llguidance import regex_to_lark
from msgspec import Struct

from mainstay.handler.errors import Invalid, Unsupported
from mainstay.handler.input import limits

Schema = dict[str, Any] | str

# Free white space would let a model write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Without `\u`, a key has one spelling. With it, `"\u0061"` would pass for another key than `"a"` and evade its schema.
_ONE_SPELLING = {"json_allowed_escapes": 'nrbtf\\"'}
_ANY_OBJECT = {"type": "object"}
_VERBOSE = re.compile(r"(?<!\\)\(\?[imsuUR]*x[imsuUR-]*[:)]")


class Constraint(NamedTuple):
    """What the output must match, as a grammar rule."""

    field: str  # where the caller gave it
    rule: str  # empty for a schema, until validation has fitted that to a grammar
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


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the Lark rule for the values that fit a schema, which has only what llguidance takes."""
    objects = (node for level in limits.levels(schema) for node in level if isinstance(node, dict))
    layout = _LAYOUT | _ONE_SPELLING if any(map(_tells_keys_apart, objects)) else _LAYOUT
    return f"%json {json.dumps({**schema, 'x-guidance': layout}, ensure_ascii=False)}"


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
        if schema is None and not spec.json_schema:  # with only a name, OpenAI takes any object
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
    if any((each.rule, each.schema) != (constraints[0].rule, constraints[0].schema) for each in constraints):
        fields = ", ".join(f"`{constraint.field}`" for constraint in constraints)
        raise Invalid(f"only one constraint may be given. Given: {fields}")
    return constraints[0] if constraints else None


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
    return Constraint(field, "", schema=schema)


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
