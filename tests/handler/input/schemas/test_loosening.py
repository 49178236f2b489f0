"""The grammar allows every valid value, and what it cannot forbid the check does."""

import jsonschema_rs
import pytest

from bench.schemas import CHECK, GRAMMAR, STOP
from tests.handler.input.schemas.answers import outcomes

INTEGER = {"type": "integer"}
STRING = {"type": "string"}
A_AND_B = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
KINDS = {"type": "object", "properties": {"kind": {"enum": ["x", "y"]}, "a": {}, "b": {}}, "required": ["kind"]}
IS_X = {"properties": {"kind": {"const": "x"}}}
TREE = {"$defs": {"n": {"properties": {"next": {"$ref": "#/$defs/n", "required": ["a"]}}}}, "$ref": "#/$defs/n"}
CHAIN = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}, "type": "array"} for n in range(2000)} | {"2000": INTEGER}

# A schema, a valid value, and invalid ones that the grammar refuses and that only the check does.
CASES = {
    "uniqueItems": ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], [["a"]], [[1, 1]]),
    "unique objects": ({"uniqueItems": True}, [1, True, "1"], [], [[{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]]),
    "oneOf": ({"oneOf": [INTEGER | {"minimum": 0}, INTEGER | {"maximum": 5}]}, 6, ["a"], [3]),
    "oneOf keys": (
        A_AND_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": 1},
        [{}, {"a": 1, "b": 1}],
        [],
    ),
    "oneOf beside anyOf": ({"oneOf": [INTEGER, STRING], "anyOf": [STRING, {"type": "null"}]}, "a", [1, None], []),
    "not": (STRING | {"not": {"const": "a"}}, "b", [1], ["a"]),
    "not a type": ({"not": {"type": ["null", "number"]}}, "b", [None, 1], []),
    "not both": (A_AND_B | {"not": {"required": ["a", "b"]}}, {"a": 1}, [{"a": 1, "b": 1}], []),
    "never": ({"properties": {"a": {"not": {}}}}, {}, [{"a": 1}], []),
    "if": (
        KINDS | {"if": IS_X, "then": {"required": ["a"]}, "else": {"required": ["b"]}},
        {"kind": "y", "b": 1},
        [{"kind": "x", "b": 1}, {"kind": "y", "a": 1}],
        [],
    ),
    "if on a number": (INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, [], [7]),
    "dependencies": (A_AND_B | {"dependencies": {"a": ["b"]}}, {"b": 1}, [{"a": 1}], []),
    "dependentSchemas": (A_AND_B | {"dependentSchemas": {"a": {"required": ["b"]}}}, {"a": 1, "b": 1}, [{"a": 1}], []),
    "names": ({"propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, [{"a": "b"}], []),
    "listed names": ({"propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, [{"c": 1}], []),
    "names by pattern": ({"propertyNames": {"pattern": "^(?!ab)a"}}, {"ac": 1}, [{"c": 1}], [{"ab": 1}]),
    "short names": ({"propertyNames": {"maxLength": 2}}, {"ab": 1}, [{"abc": 1}], []),
    "overlapping patterns": (
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}, "additionalProperties": False},
        {"ab": 5, "cb": "x"},
        [{"a": "x"}],
        [{"ab": 4}, {"c": 5}],
    ),
    "look-ahead in a key": (
        {"patternProperties": {"^(?!x)": INTEGER}, "additionalProperties": STRING},
        {"a": 1, "x": "s"},
        [{"a": None}],
        [{"a": "s"}],
    ),
    "contains": ({"contains": STRING, "maxContains": 1}, [1, "a"], [[]], [[1], ["a", "b"]]),
    "unevaluated": (A_AND_B | {"unevaluatedProperties": False}, {"a": 1}, [{"c": 1}], []),
    "unevaluated in allOf": ({"allOf": [A_AND_B], "unevaluatedProperties": False}, {"a": 1}, [], [{"c": 1}]),
    "unevaluated by branch": (
        {"if": {"required": ["x"], "patternProperties": {"^x": {}}}, "then": A_AND_B, "unevaluatedProperties": False},
        {"a": 1, "x": 1},
        [],
        [{"a": 1}],
    ),
    "unevaluated items": (
        {"allOf": [{"prefixItems": [INTEGER]}], "contains": STRING, "unevaluatedItems": False},
        [1, "a"],
        [["a"]],
        [[1, "a", 2]],
    ),
    "counted keys": (A_AND_B | {"minProperties": 2}, {"a": 1, "c": 1}, [], [{"a": 1}]),
    "some key": (A_AND_B | {"minProperties": 1, "additionalProperties": False}, {"b": 1}, [{}], []),
    "date": (STRING | {"format": "date"}, "2024-02-29", ["2024-02-30"], ["2023-02-29"]),
    "pointer": (STRING | {"format": "json-pointer"}, "/a", [], ["a"]),
    "cents": ({"multipleOf": 0.01}, 19.99, [19.999], []),
    "huge maxima": ({"maxItems": 2**31 - 1, "maxLength": 2**53, "items": INTEGER}, [1], [["a"]], []),
    "recursion with siblings": (TREE, {"next": {"a": 1}}, [{"next": {}}], []),
    "a definition that nothing fits": (
        {"properties": {"a": {"$ref": "#/$defs/no"}, "b": INTEGER}, "$defs": {"no": False}},
        {"b": 1},
        [{"a": 1}, {"b": "x"}],
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_is_held_or_else_checked(name):
    schema, valid, held, checked = CASES[name]
    values = [valid, *held, *checked]
    reference = jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
    assert list(filter(reference.is_valid, values)) == [valid]
    assert outcomes(schema, *values) == [STOP] + [GRAMMAR] * len(held) + [CHECK] * len(checked)


def test_a_chain_of_references_is_cut_before_it_overflows_llguidance_s_stack():
    assert outcomes({"$ref": "#/$defs/0", "$defs": CHAIN}, [[[]]], [[1]]) == [STOP, GRAMMAR]
