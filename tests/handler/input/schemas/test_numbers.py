"""A grammar takes no number that its schema does not, however large."""

import json
import math
import random
from contextlib import suppress
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator

from bench.schemas import CHECK, STOP
from mainstay.handler.errors import Invalid
from tests.handler.input.schemas.answers import grammar_of, outcomes
from tests.handler.input_pipeline import InputPipeline
from tests.handler.output.test_whole_answers import CHAT, offered

ID = 1234567890123456789


def taken(schema, values):
    accepts = grammar_of(schema).accepts
    return [value for value in values if accepts(json.dumps(value))]


def around(number):
    centres = (int(number), int(float(number)), int(Decimal(repr(float(number)))))
    return [centre + step for centre in centres for step in (-4096, -1, 0, 1, 4096)]


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "size", [2**53, 2**53 + 1, 2**53 + 3, 123456789012345678, ID, ID + 128, 2**63 - 1, 2**64, 1e30]
)
def test_a_large_bound_is_rounded_inward(kind, size):
    pairs = [("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")]
    ranges = [(-size, size)] + [(size, size + 10**6), (-size - 10**6, -size)] * (size < 10**18)
    for keywords in pairs:
        for bounds in ranges:
            schema = {"type": kind, **dict(zip(keywords, bounds, strict=True))}
            middle = int(sum(bounds) // 2)
            values = taken(schema, [middle, *around(bounds[0]), *around(bounds[1])])
            assert middle in values
            assert all(map(Draft202012Validator(schema).is_valid, values)), (schema, values)


@pytest.mark.parametrize("value", [2**53, -(2**53) - 2, 2**62, 10**18, 10**19])
def test_a_large_value_that_a_float_holds_is_served(value):
    assert set(taken({"const": value}, around(value))) == {value}


@pytest.mark.parametrize(
    "rule",
    [
        {"enum": [1, ID]},
        {"const": -(2**53) - 1},
        {"const": {"a": [ID]}},
        {"const": 2**63},
        {"minimum": 10**19},
    ],
    ids=str,
)
def test_a_value_that_would_become_another_is_refused_by_name(tokenizer, rule):
    pipeline, schema = InputPipeline(tokenizer), {"type": "object", "properties": {"id": rule}}
    forced = offered(schema) | {"tool_choice": "required"}
    for body in (CHAT | {"guided_json": schema}, offered(schema, strict=True), forced):
        with pytest.raises(Invalid, match=f"`{next(iter(rule))}` (has|leaves)"):
            pipeline.first(body)


def test_divisors_that_are_too_large_for_the_grammar_are_checked():
    assert outcomes({"multipleOf": 2**32 - 1}, 2**33 - 2, 5) == [STOP, CHECK]
    assert outcomes({"allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]}, 9973 * 9967, 9973) == [STOP, CHECK]
    assert taken({"allOf": [{"multipleOf": 60}, {"multipleOf": 7}]}, [60, 70, 420]) == [420]


def test_only_keywords_count_as_numbers():
    schema = {"properties": {"const": {"type": "integer", "default": ID, "examples": [{"enum": [ID]}]}}}
    assert taken(schema, [{"const": ID}])
    assert taken({"const": {"maximum": 2**62}}, [{"maximum": 2**62}])


def test_a_fraction_with_many_digits_does_not_become_its_neighbour():
    draw = random.Random(0)
    for number in (draw.uniform(-1000, 1000) for _ in range(50)):
        below, above = (math.nextafter(number, side) for side in (-math.inf, math.inf))
        assert taken({"minimum": number}, [below, 1001]) == [1001]
        assert taken({"maximum": number}, [above, -1001]) == [-1001]
        with suppress(Invalid):
            assert taken({"const": number}, [below, number, above]) == [number]
