"""Where llguidance, left to itself, would read a constraint differently from its author."""

from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from mainstay.handler.errors import Invalid
from mainstay.handler.input.structured_output import ResponseFormat, from_format
from tests.handler.input.schemas.answers import grammar_of

BYTES = LLTokenizer("byte")


def matcher(type, value):
    (constraint,) = from_format("grammar", ResponseFormat(type, value))
    return LLMatcher(BYTES, f"start: answer\nanswer: {constraint.rule}", log_level=0)


def accepts(type, value, text):
    if type == "json":
        return grammar_of(value).accepts(text)
    following = matcher(type, value)
    assert not following.get_error()
    return following.consume_tokens(list(text.encode())) and following.is_accepting()


@pytest.mark.parametrize("pattern", ["(?x)a # first\nb", "(?ix:a\tb)"])
def test_a_verbose_regex_is_refused_where_its_layout_would_be_matched(pattern):
    with pytest.raises(Invalid, match="has the flag `x`, so it must be on one line"):
        matcher("regex", pattern)


@pytest.mark.parametrize(("pattern", "text"), [("(?x)a b # both", "ab"), ("a\nb", "a\nb"), ("\\(?x:\n", "(x:\n")])
def test_other_white_space_in_a_regex_keeps_its_meaning(pattern, text):
    assert accepts("regex", pattern, text)


class Leaf(BaseModel):
    kind: Literal["leaf", "bud"]
    size: int


class Branch(BaseModel):
    kind: Literal["branch"]
    default: Annotated["Leaf | Branch", Field(discriminator="kind")]  # named like a keyword


@pytest.mark.parametrize(
    ("inner", "fits"),
    [
        ('{"kind": "bud", "size": 1}', True),
        ('{"kind": "branch", "default": {"kind": "leaf", "size": 2}}', True),
        ('{"kind": "branch", "size": 1}', False),
        ('{"kind": "root", "size": 1}', False),
    ],
)
def test_pydantic_s_tagged_unions_are_followed(inner, fits):
    assert accepts("json", Branch.model_json_schema(), f'{{"kind": "branch", "default": {inner}}}') == fits


@pytest.mark.parametrize(
    ("schema", "key", "other_spelling"),
    [
        ({"properties": {"a": {"type": "integer"}}}, "a", r"\u0061"),
        ({"properties": {"\n": {"type": "integer"}}}, r"\n", r"\u000a"),
        ({"patternProperties": {"^a": {"type": "integer"}}}, "ab", r"\u0061b"),
        ({"allOf": [{"properties": {"é": {"type": "integer"}}}]}, "é", r"\u00e9"),
    ],
)
def test_a_key_cannot_evade_its_schema_by_coming_again(schema, key, other_spelling):
    assert accepts("json", schema, f'{{"{key}": 1, "other": "x\\n"}}')
    assert not accepts("json", schema, f'{{"{key}": 1, "{key}": "x"}}')
    assert not accepts("json", schema, f'{{"{key}": 1, "{other_spelling}": "x"}}')


def test_a_closed_object_may_still_hold_any_character():
    assert accepts("json", {"properties": {"a": {}}, "additionalProperties": False}, r'{"a": "\u001b"}')
