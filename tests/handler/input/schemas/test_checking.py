"""No schema, pattern or answer makes a check take long, and a miss names its rule."""

import json

import pytest

from mainstay.handler.errors import ConstraintMissed
from mainstay.handler.input.request_grammar import ANSWER
from mainstay.handler.input.schemas.budget import Budget
from mainstay.handler.input.schemas.reader import read_schema
from mainstay.handler.input.schemas.schema import Origin
from mainstay.handler.output import schema_check
from mainstay.handler.tools.output import Part

DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {"minimum": 0}}
BACKTRACKING = r"^(a|aa)+\1(?=b)"


def check(source, value):
    schema = read_schema(source, Origin("grammar"), Budget(60))
    schema_check.check_output({ANSWER: schema}, [Part("content", json.dumps(value))], lambda: False)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, 1),
        ({"unevaluatedProperties": False, "$ref": "#/$defs/0", "$defs": DOUBLING}, {}),
        ({"pattern": BACKTRACKING}, "a" * 100),
        ({"not": {"pattern": BACKTRACKING}}, "a" * 100),
        ({"additionalProperties": False, "patternProperties": {BACKTRACKING: {}}}, {"a" * 100: 1}),
        ({"items": {"not": {"not": {"$ref": "#"}}}}, json.loads("[" * 120 + "]" * 120)),
    ],
    ids=["references", "unevaluated", "pattern", "negated", "key", "depth"],
)
def test_a_check_that_would_not_end_is_a_miss(monkeypatch, schema, value):
    monkeypatch.setattr(schema_check, "MILLISECONDS", (20, 40))
    with pytest.raises(ConstraintMissed, match="could not be checked"):
        check(schema, value)


def test_a_check_that_outlasts_its_first_allowance_is_finished(monkeypatch):
    monkeypatch.setattr(schema_check, "MILLISECONDS", (0, 60_000))
    records = [{"id": number} for number in range(20_000)]
    with pytest.raises(ConstraintMissed, match="breaks `uniqueItems`"):
        check({"uniqueItems": True}, [*records, {"id": 7}])


def test_a_miss_within_a_union_names_the_rule_of_the_option_that_was_meant():
    options = [{"type": "null"}, {"type": "array", "uniqueItems": True}, {"type": "string"}]
    with pytest.raises(ConstraintMissed, match=r"`grammar` breaks `uniqueItems`: at `\$.secret`") as caught:
        check({"properties": {"secret": {"anyOf": options}}}, {"secret": [1, 1]})
    assert (caught.value.status, "secret" in caught.value.logged) == (422, False)
