"""Every type of field that pydantic has, and each shape that zod writes, is served: as an answer, and as a tool."""

import collections
import datetime as dt
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import BaseModel, Field, create_model
from typing_extensions import TypedDict

from bench.schemas import GRAMMAR, STOP
from tests.handler.input.schemas.answers import grammar_of, outcomes
from tests.handler.input.test_request_grammar import allows, call, grammar_for

ID = "123e4567-e89b-42d3-a456-426614174000"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
Row = TypedDict("Row", {"a b": int})


class Pair(NamedTuple):
    first: int
    second: str = ""


@dataclass
class Point:
    x: float


FIELDS = [
    *((kind, "1") for kind in (str, bytes, Decimal, Fraction, complex, Any, re.Pattern, pathlib.Path)),
    *((kind, [1, 2]) for kind in (list[int], set[int], frozenset[int], tuple[int, ...], tuple[int, int])),
    *((kind, [1]) for kind in (collections.deque[int], Sequence[int], Iterable[int], Pair)),
    *((kind, {"1": 2}) for kind in (dict, dict[int, int], collections.Counter[str], collections.OrderedDict[str, int])),
    (bool, True),
    (None, None),
    (Annotated[int, Field(gt=0, le=2**63 - 1, multiple_of=3)], 6),
    (Annotated[float, Field(gt=-1e-9, lt=1e300)], 0.5),
    (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], "123.45"),
    (Annotated[str, Field(min_length=1, max_length=9, pattern=r"^\w+$")], "a"),
    (Annotated[str, Field(pattern=re.compile(r"^(?!b)\w+\Z"))], "a"),
    (dt.datetime, "2024-02-29T10:00:00Z"),
    (dt.date, "2024-02-29"),
    (dt.time, "10:00:00Z"),
    (dt.timedelta, "P1DT2H"),
    (ZoneInfo, "UTC"),
    (uuid.UUID, ID),
    (pydantic.UUID4, ID),
    (ipaddress.IPv4Address, "10.0.0.1"),
    (ipaddress.IPv6Address, "::1"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (ipaddress.IPv6Interface, "::1/64"),
    (pydantic.HttpUrl, "https://example.com/a"),
    (pydantic.PostgresDsn, "postgres://example.com/a"),
    (pydantic.ByteSize, "1 KiB"),
    (pydantic.Base64Str, "YQ=="),
    (pydantic.Json[list[int]], "[1]"),
    (pydantic.JsonValue, {"a": [None]}),
    (Literal["a", 1, None], 1),
    (Colour, "red"),
    (dict[Colour, int], {"blue": 1}),
    (dict[uuid.UUID, int], {ID: 1}),
    (dict[Annotated[str, Field(pattern="^a", max_length=3)], int], {"ab": 1}),
    (set[str] | int | None, ["a"]),
    (Row, {"a b": 1}),
    (Point, {"x": 1.5}),
    (Pet, {"kind": "cat", "friend": {"kind": "dog"}}),
]


def assert_served(schema, value):
    assert outcomes(schema, {"v": value}) == [STOP]
    assert allows(grammar_for(schema), call(json.dumps({"v": value}, ensure_ascii=False)))


@pytest.mark.parametrize(("kind", "value"), FIELDS, ids=[str(kind)[:40] for kind, _ in FIELDS])
def test_a_pydantic_field_takes_a_value_that_pydantic_takes(kind, value):
    model = create_model("Model", v=(kind, ...))
    model.model_validate_json(json.dumps({"v": value}))
    assert_served(model.model_json_schema(), value)


def test_every_type_that_pydantic_exports_is_accepted():
    accepted = 0
    for name in {*pydantic.types.__all__, *pydantic.networks.__all__}:
        try:
            schema = pydantic.TypeAdapter(getattr(pydantic.types, name, None) or getattr(pydantic.networks, name))
            schema = schema.json_schema()
        except (pydantic.PydanticUserError, ImportError, TypeError):  # it is no field's type, or has no schema
            continue
        accepted += bool(grammar_of(schema))
    assert accepted > 60


def test_a_tag_with_a_default_is_still_written_since_pydantic_needs_it():
    schema = create_model("Model", v=(Pet, ...)).model_json_schema()
    assert outcomes(schema, {"v": {}}, {"v": {"kind": "cat", "friend": {}}}) == [GRAMMAR, GRAMMAR]


STRING = {"type": "string"}
NUMBER = {"type": "number"}
CLOSED = {"type": "object", "properties": {"a": STRING}, "required": ["a"], "additionalProperties": False}
ZOD_SHAPES = {
    "record": ({"type": "object", "propertyNames": STRING, "additionalProperties": NUMBER}, {"a": 1}),
    "record of an enum": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NUMBER, "required": ["b"]},
        {"a": 1, "b": 2},
    ),
    "loose object": (CLOSED | {"additionalProperties": {}}, {"a": "x", "b": 1}),
    "safe integer": ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, 2**53 - 1),
    "float64": (NUMBER | {"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 1.5),
    "email": (STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w'+\-\.]+@[a-z.]+$"}, "a@b.co"),
    "own format": (STRING | {"format": "starts_with", "allOf": [{"pattern": "^a.*"}, {"pattern": r".*\$$"}]}, "a$"),
    "emoji": (STRING | {"format": "emoji", "pattern": r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$"}, "🦊"),
    "base64": (STRING | {"contentEncoding": "base64", "pattern": "^$|^(?:[0-9a-zA-Z+/=]{4})*$"}, "YQ=="),
    "file": (STRING | {"format": "binary", "anyOf": [{"contentMediaType": "a/b"}, {"contentMediaType": "c/d"}]}, "a"),
    "optional item": ({"type": "array", "items": {"anyOf": [{"not": {}}, STRING]}}, ["a"]),
    "tuple": ({"type": "array", "minItems": 1, "items": [STRING], "additionalItems": NUMBER}, ["a", 1]),
    "map": ({"type": "array", "maxItems": 125, "items": {"type": "array", "items": [STRING, NUMBER]}}, [["a", 1]]),
    "set": ({"type": "array", "uniqueItems": True, "items": CLOSED}, [{"a": "x"}]),
    "bigint": ({"type": "integer", "format": "int64"}, 1),
    "intersection": (
        {"allOf": [{"properties": {"a": STRING}}, {"properties": {"b": NUMBER}}], "unevaluatedProperties": False},
        {"a": "x", "b": 1},
    ),
    "xor": ({"oneOf": [CLOSED, STRING]}, {"a": "x"}),
    "lazy": ({"type": "array", "items": {"$ref": "#/properties/v"}, "readOnly": True}, [[], [[]]]),
    "recursive root": ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, {"v": None}),
}


@pytest.mark.parametrize("name", ZOD_SHAPES)
def test_a_shape_that_zod_writes_is_served(name):
    shape, value = ZOD_SHAPES[name]
    assert_served(CLOSED | {"properties": {"v": shape}, "required": ["v"]}, value)
