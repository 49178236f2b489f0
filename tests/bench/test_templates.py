"""The check of tool formats, which must be able to fail."""

import pytest

from bench import templates
from tests.handler.input.test_chat_template import NATIVE, PLAIN
from tests.handler.tools.families import FAMILIES

QWEN = FAMILIES["qwen3"].template


@pytest.mark.parametrize(
    ("source", "setting", "verdict"),
    [
        (QWEN, "auto", templates.PROVED),
        (FAMILIES["glm"].template, "hermes", templates.WRONG),
        (
            QWEN.replace("f.arguments | tojson", "f.arguments | tojson | replace('007', '7')"),
            "auto",
            templates.PROVED_PLAIN,
        ),
        (FAMILIES["lfm2"].template, "auto", templates.UNPROVED),
        (NATIVE, "auto", templates.FALLBACK),
        (PLAIN, "auto", templates.NO_TOOLS),
    ],
)
def test_each_verdict(source, setting, verdict):
    assert templates.check(source, setting).verdict == verdict


def test_a_lost_text_is_reported():
    assert templates.check(PLAIN).unserved == []
    assert "two users (lost keptAsk)" in templates.check("{{ messages[-1].content }}").unserved
