"""A stop string applies to the answer, and not to the reasoning or to the markers around either."""

import pytest

from mainstay.engine.protocol.messages import Token
from mainstay.handler.input.request import GenerateRequest, ValidChoice
from mainstay.handler.output.processor import OutputProcessor
from mainstay.handler.tools.output import join_parts
from mainstay.handler.tools.parser import ParserConfig
from mainstay.handler.tools.reasoning import REASONING_FORMATS
from tests.handler.input_pipeline import InputPipeline
from tests.handler.tools.families import FAMILIES
from tests.handler.tools.test_families import ASK, THINKERS, pipeline_of

THOUGHT = "One. Two\nthree"


@pytest.fixture(scope="module")
def pipeline(tokenizer):
    return InputPipeline(tokenizer)


def outcome(request, tokenizer, ids):
    processor = OutputProcessor(request, tokenizer, "never")
    for position, id in enumerate(ids):
        if processor.add(Token(0, position, id, last=position == len(ids) - 1)).finish_reason:
            break
    joined = join_parts(processor.parts)
    return joined.reasoning, joined.content, processor.finish_reason


def request_with(stop, thinking="maybe", reasoning="think", **more):
    config = ParserConfig(thinking=thinking, reasoning=REASONING_FORMATS[reasoning])
    params = GenerateRequest(prompt="", prompt_field="", stop=(stop,), parser_config=config, **more)
    return ValidChoice(params, [1], 100, params.sampling, frozenset(), 0)


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("stop", [".", "\n", "Two", "t", "<", "]"])
def test_each_family_s_thought_is_spared(name, stop):
    family, pipeline = FAMILIES[name], pipeline_of(name)
    request = pipeline.first({"messages": ASK, "enable_thinking": True, "stop": stop})
    ids = pipeline.tokenizer.encode(family.thought % THOUGHT + family.answer % f"Noon{stop}more")
    assert outcome(request, pipeline.tokenizer, ids) == (THOUGHT, "Noon", "stop_sequence")


@pytest.mark.parametrize("name", REASONING_FORMATS)
@pytest.mark.parametrize("stop", [".", "\n\n", "e", ">", "<", ":"])
def test_each_format_s_markers_are_spared_where_they_are_plain_text(pipeline, name, stop):
    format = REASONING_FORMATS[name]
    before, after = format.answer_tags or ("", "")
    start = f"\n{format.opening}\n{THOUGHT}{format.closing}{format.gaps[0]}{before}Noon"
    request = request_with(stop, reasoning=name)
    for rest, reason in ((after, "length"), (f"{stop}more{after}", "stop_sequence")):
        by_character = [id for character in start + rest for id in pipeline.tokenizer.encode(character)]
        for ids in (pipeline.tokenizer.encode(start + rest), by_character):
            assert outcome(request, pipeline.tokenizer, ids) == (THOUGHT, "Noon", reason)


@pytest.mark.parametrize(
    ("text", "stop", "content"),
    [("\nNoon", "\n", ""), ("\n", "\n", ""), (" <thing>", "hi", " <t"), ("<thi", "h", "<t")],
)
def test_text_that_opens_no_thought_after_all_is_the_answer(pipeline, text, stop, content):
    ids = pipeline.tokenizer.encode(text)
    assert outcome(request_with(stop), pipeline.tokenizer, ids) == ("", content, "stop_sequence")


def test_no_stop_string_reaches_from_the_thought_into_the_answer(pipeline):
    ids = pipeline.tokenizer.encode("Hm</think>Noon")
    assert outcome(request_with(">N", "begun"), pipeline.tokenizer, ids) == ("Hm", "Noon", "length")


def test_an_end_marker_still_ends_a_thought(pipeline):
    request = request_with("H", "begun", end_markers=("<|over|>",))
    assert outcome(request, pipeline.tokenizer, pipeline.tokenizer.encode("Hm<|over|> more")) == ("Hm", "", "eos_token")
