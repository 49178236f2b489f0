"""Schemas of every draft are read, and a refusal names the place."""

import json
import re

import pytest

from bench.schemas import GRAMMAR, STOP
from mainstay.handler.errors import BadConstraint
from tests.handler.input.schemas.answers import grammar_of, outcomes

INTEGER = {"type": "integer"}


def draft(number):
    return {"$schema": f"http://json-schema.org/draft-0{number}/schema#"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (draft(3) | {"properties": {"a": {"type": "any", "required": True}}}, {"a": []}, {}),
        (draft(3) | {"extends": INTEGER, "divisibleBy": 2}, 4, 3),
        ({"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, 2, 1),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"items": INTEGER, "additionalItems": False}, [1, 2], ["a"]),
        (draft(7) | {"prefixItems": [INTEGER]}, [1, "a"], ["a"]),
        ({"$schema": "https://example.com/own", "type": "integer", "maximum": None, "x-guidance": 1}, 1, "a"),
        ({"type": "string", "maxLength": 1.0, "format": "path", "contentSchema": False, "deprecated": True}, "a", "ab"),
        ({"properties": {"a/b~": INTEGER, "c": {"$ref": "#/properties/a~1b~0"}}}, {"c": 1}, {"c": "a"}),
        ({"$ref": "#/components/A%20B", "components": {"A B": INTEGER}}, 1, "a"),
        ({"$ref": "#a", "$defs": {"x": {"$anchor": "a", **INTEGER}}}, 1, "a"),
        (draft(4) | {"$ref": "#a", "definitions": {"x": {"id": "#a", **INTEGER}}}, 1, "a"),
        ({"$id": "https://example.com/a", "$ref": "b", "$defs": {"x": {"$id": "b", **INTEGER}}}, 1, "a"),
        ({"items": {"$id": "b", "$ref": "#/$defs/x", "$defs": {"x": INTEGER}}, "$defs": {"x": False}}, [1], ["a"]),
        ({"items": {"$id": "b", "$ref": "#/$defs/x"}, "$defs": {"x": INTEGER}}, [1], ["a"]),
        ({"$dynamicAnchor": "n", "type": "array", "items": {"$dynamicRef": "#n"}}, [[]], [[1]]),
        ({"$ref": "http://json-schema.org/draft-07/schema#/definitions/nonNegativeInteger"}, 0, -1),
        ({"$defs": {"unused": {"$ref": "nowhere", "type": 7}}, **INTEGER}, 1, "a"),
        ({"properties": {"not": INTEGER, "$ref": INTEGER}, "default": {"$ref": "x"}}, {"not": 1}, {"not": "a"}),
    ],
)
def test_a_schema_is_read_as_its_author_meant(schema, valid, invalid):
    assert outcomes(schema, valid, invalid) == [STOP, GRAMMAR]


@pytest.mark.parametrize(
    ("inner", "cause", "step"),
    [
        ({"type": "text"}, "`type` must be among", ""),
        ({"minLength": "3"}, "`minLength` must be a number", ""),
        ({"minItems": 10**30}, "no answer is longer", ""),
        ({"anyOf": [{}, 7]}, "must be an object or a boolean", "/anyOf/1"),
        ({"required": [1]}, "must be strings", "/required"),
        ({"pattern": r"\p{Nothing}"}, "the pattern cannot be read", "/pattern"),
        ({"pattern": "((a{1000}){1000}){1000}"}, "repeats written out", "/pattern"),
        ({"$ref": "#/$defs/missing"}, "leads to nothing", ""),
        ({"anyOf": [{"$ref": "#/properties/a"}, INTEGER]}, "leads back to itself", ""),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "nsatisfiable", ""),
        ({"type": "string", "pattern": "^a$", "minLength": 2}, "nsatisfiable", ""),
    ],
)
def test_a_refusal_names_the_place(inner, cause, step):
    with pytest.raises(BadConstraint, match=f"{re.escape(cause)}.*at `#/properties/a{step}`"):
        grammar_of({"type": "object", "properties": {"a": inner}, "required": ["a"]})


def test_a_reference_is_never_fetched(tmp_path):
    file = tmp_path / "other.json"
    file.write_text(json.dumps(INTEGER))
    for schema in ({"$ref": file.as_uri()}, {"$id": tmp_path.as_uri() + "/", "$ref": file.name}):
        with pytest.raises(BadConstraint, match="none is fetched"):
            grammar_of(schema)
