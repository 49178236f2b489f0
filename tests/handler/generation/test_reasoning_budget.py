"""The tokens that close a family's reasoning at its budget are ones that its parser and its grammar take."""

import pytest
from llguidance import LLMatcher

from mainstay.engine.protocol.messages import Token
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.reasoning_budget import continuation
from mainstay.handler.output.processor import OutputProcessor
from mainstay.handler.tools.output import join_parts
from tests.handler.tools.families import FAMILIES
from tests.handler.tools.test_families import ASK, THINKERS, pipeline_of


@pytest.mark.parametrize("name", THINKERS)
def test_each_family_answers_after_its_budget(name):
    def write(ids):
        for id in ids:
            choice.processor.add(Token(0, 0, id))
        assert matcher.consume_tokens(ids), matcher.get_error()

    family, pipeline = FAMILIES[name], pipeline_of(name)
    tokenizer = pipeline.tokenizer
    request = pipeline.first({"messages": ASK, "enable_thinking": True, "guided_choice": ["Noon"]})
    choice = Choice(0, request, OutputProcessor(request, tokenizer, "never"), tracked=None)
    matcher = LLMatcher(tokenizer._llguidance, request.params.grammar, log_level=0)
    write(tokenizer.encode(family.thought.partition("%s")[0] + "One two"))
    forced_ids, max_length = continuation(choice, tokenizer)
    write(forced_ids)
    assert continuation(choice, tokenizer) == ([], max_length) == ([], request.max_length)
    write(tokenizer.encode(family.answer.partition("%s")[0] + "Noon"))
    joined = join_parts(choice.processor.parts)
    assert (joined.reasoning, joined.content) == ("One two", "Noon")
