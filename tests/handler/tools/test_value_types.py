import json

import pytest

from mainstay.handler.tools.readers.value_types import parameter_types
from tests.handler.tools.families import write
from tests.handler.tools.test_parser import read

DEFINITIONS = {
    "Zip": {"type": "string"},
    "Alias": {"$ref": "#/$defs/Zip"},
    "MaybeZip": {"anyOf": [{"$ref": "#/$defs/Alias"}, {"type": "null"}]},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 2},
}


def value_of(text, parameters):
    [(_, arguments)] = read([write("qwen3-coder", [("f", {"x": text})])], "qwen3-coder", {"f": parameters})["calls"]
    return json.loads(arguments)["x"]


@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        ({"$ref": "#/$defs/Alias"}, "10115", "10115"),
        ({"$ref": "#/$defs/MaybeZip"}, "10115", "10115"),
        ({"$ref": "#/$defs/MaybeZip"}, "None", None),
        ({"allOf": [{"$ref": "#/$defs/Zip"}, {"minLength": 5}]}, "10115", "10115"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "10115", "10115"),
        ({"$ref": "#/properties/other/anyOf/0"}, "true", "true"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "10115", "10115"),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({"type": "array"}, "['a', \"b's\", (True, None)]", ["a", "b's", [True, None]]),
        ({"type": "array"}, '["a\nb"]', ["a\nb"]),
        ({"type": ["object", "null"]}, "{'a': {1: 2.5}}", {"a": {"1": 2.5}}),
        ({"type": "array"}, "[len('a')]", "[len('a')]"),
        ({"type": "array"}, "[{1, 2}]", "[{1, 2}]"),
        ({"type": "string"}, "['a']", "['a']"),
        ({}, "['a']", ["a"]),
        ({}, "(1, 2)", "(1, 2)"),
    ],
)
def test_a_value_takes_the_type_that_its_schema_leads_to(schema, text, wanted):
    properties = {"x": schema, "other": {"anyOf": [{"type": "string"}]}}
    assert value_of(text, {"properties": properties, "$defs": DEFINITIONS}) == wanted


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/definitions/Root", "definitions": {"Root": {"properties": {"x": {"type": "integer"}}}}},
        {"anyOf": [{"properties": {"y": {}}}, {"properties": {"x": {"type": "integer"}}}]},
        {"patternProperties": {"^x": {"type": "integer"}}},
    ],
)
def test_a_parameter_is_found_wherever_the_root_declares_it(parameters):
    assert value_of("7", parameters) == 7


def test_a_definition_is_read_once_however_many_options_refer_to_it():
    reads = []

    class Definitions(dict):
        def get(self, name):
            reads.append(name)
            return self[name]

    options = [{"$ref": "#/$defs/Days"}] * 50 + [{"type": "null"}]
    schema = {"$defs": Definitions(Days={"type": "integer"}), "properties": {"days": {"anyOf": options}}}
    assert (parameter_types(schema, "days"), reads) == ({"integer", "null"}, ["Days"])
