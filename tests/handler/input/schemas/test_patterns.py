"""A pattern means what it does in JavaScript, and the grammar allows all that it matches."""

import pytest

from bench.schemas import CHECK, GRAMMAR, STOP, passes_check
from mainstay.handler.input.schemas.patterns import translate
from tests.handler.input.schemas.answers import grammar_of, outcomes


@pytest.mark.parametrize(
    ("pattern", "matching", "other", "refuser"),
    [
        (r"^\d\w$", "1_", "٣é", GRAMMAR),
        ("^a$", "a", "a\n", GRAMMAR),
        ("b", "abc", "ac", GRAMMAR),
        (r"^[\w-.]+$", "a-.", "a,", GRAMMAR),
        (r"^[^\W\d]+$", "a_", "a1", GRAMMAR),
        ("^[[&&~~]+$", "[&~", "a", GRAMMAR),
        ("^[]a]+$", "]a", "b", GRAMMAR),
        ("^[^]$", "\n", "ab", GRAMMAR),
        (r"^{a}\<\/\_$", "{a}</_", "a", GRAMMAR),
        (r"^\u00e9\x41\u{1F98A}\uD83E\uDD8A\cJ$", "éA🦊🦊\n", "e", GRAMMAR),
        (r"\A(?P<n>\p{Lu})a{,2}?\Z", "Éaa", "éaa", GRAMMAR),
        ("(?i)^ab$", "aB", "ac", GRAMMAR),
        ("(?x) ^ a \\  b $ # both", "a b", "ab", GRAMMAR),
        (r"^(?=.*[A-Z])(?=.*\d).{4,}$", "aB1c", "ab1c", GRAMMAR),
        (r"^(?!\.)[a-z.]+$", "a.b", ".ab", CHECK),
        (r"^[a-z]+(?<!x)$", "ab", "ax", CHECK),
        (r"^(?=a)a|b", "cb", "c", GRAMMAR),
        (r"^(a|b)\1$", "aa", "ab", CHECK),
        (r"^(?<c>.)\k<c>$", "aa", "ab", CHECK),
        (r"\bcat\b", "a cat", "cats", CHECK),
        (r"^(?:[a-z]+(?:,|$))+$", "a,b", "a,,b", CHECK),
        (r"^(?:\S+\s+){0,9}\S+$", "a " * 9 + "a", "a " * 10 + "a", CHECK),
    ],
)
def test_a_pattern_is_held_or_else_checked(pattern, matching, other, refuser):
    schema = {"type": "string", "pattern": pattern}
    assert outcomes(schema, matching, other) == [STOP, refuser]
    assert not passes_check(grammar_of(schema), f'"{other}"'.replace("\n", "\\n"))


def test_a_limit_on_words_beside_one_on_characters_can_be_followed():
    schema = {"type": "string", "pattern": r"^(?:\S+\s+){0,49}\S+$", "maxLength": 500}
    assert outcomes(schema, "The lab is on the ground floor.") == [STOP]


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "*a", "a\\", "(" * 50 + ")" * 50])
def test_a_malformed_pattern_is_refused(pattern):
    with pytest.raises(ValueError, match=r"^it"):
        translate(pattern)
