"""A chat answer ends at its template's marker, also where that takes several tokens."""

import pytest

from tests.handler.input_pipeline import InputPipeline
from tests.handler.output.test_whole_answers import CHAT, offered, written

MARKER = "<|end_of_turn|>"
TEXT = f"1 < 2 <|end{MARKER}\nUser: more"


@pytest.fixture(scope="module")
def pipeline(tokenizer):
    return InputPipeline(tokenizer, facts={"end_markers": (MARKER,)})


@pytest.mark.parametrize(
    "body",
    [CHAT, CHAT | {"stop": ["a", "b", "c", "2 <x"], "include_stop_str_in_output": True}, offered({}, strict=True)],
    ids=["plain", "stops", "tools"],
)
def test_the_marker_ends_a_chat_as_an_end_token_does(pipeline, body):
    answer = written(pipeline, body, TEXT)
    assert (answer.text, answer.finish_reason, answer.stop_strings.matched) == ("1 < 2 <|end", "eos_token", None)


def test_a_stop_string_that_comes_first_is_still_kept(pipeline):
    assert written(pipeline, CHAT | {"stop": "|end", "include_stop_str_in_output": True}, TEXT).text == "1 < 2 <|end"


def test_the_start_of_a_marker_is_not_lost(pipeline):
    assert written(pipeline, CHAT, "1 <|end_of").text == "1 <|end_of"


@pytest.mark.parametrize("body", [{"prompt": "a"}, CHAT | {"ignore_eos": True}, CHAT | {"guided_choice": [TEXT]}])
def test_the_marker_is_text_where_no_turn_is_to_end(pipeline, body):
    assert written(pipeline, body, TEXT).text == TEXT
