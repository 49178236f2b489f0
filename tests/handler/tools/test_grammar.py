"""Whatever a grammar lets a model write, the reader takes for calls that fit their schemas."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from mainstay.engine.protocol.messages import Sampling, Token
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.input.request import GenerateRequest, ValidRequest
from mainstay.handler.input.tokenizer import Vocabulary
from mainstay.handler.output.processor import OutputProcessor
from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.grammar import Grammar
from mainstay.handler.tools.parser import ParserConfig
from tests.handler.tools.schemas import SCHEMAS, TIDE
from tests.handler.tools.test_parser import write

TOOLS = {"get": SCHEMAS[1], "get_all": SCHEMAS[7], "tide": TIDE}
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>"]


@pytest.fixture(params=["text", "added", "special"])
def vocabulary(request):
    """A token a byte. Models differ in what kind of token a marker is."""
    tokenizer = Tokenizer(
        models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    if request.param != "text":
        tokenizer.add_tokens([AddedToken(each, special=request.param == "special") for each in MARKERS])
    return Vocabulary(tokenizer, ModelInfo(None, None, tokenizer.get_vocab_size(), frozenset({256}), None, {}))


def wander(vocabulary, grammar, reading, beginning, seed):
    """Write `beginning`, then random tokens among those allowed, ending as soon as that is allowed."""
    matcher, rng = LLMatcher(vocabulary._for_grammars, grammar), random.Random(seed)
    ask = GenerateRequest(prompt=[0], prompt_field="", limit_field="", truncate_field="", reading=reading)
    answer, tokens = (
        OutputProcessor(ValidRequest(ask, [0], 10**6, Sampling(), frozenset({256}), 0), vocabulary, "never"),
        beginning[:],
    )
    while not answer.finish:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
        token = tokens.pop(0) if tokens else 256 if 256 in allowed else rng.choice(allowed)
        assert token in allowed, (answer.text, matcher.get_error())
        matcher.consume_token(token)
        answer.add(Token(0, 0, token))
    parts = [part for piece in answer.pieces for part in piece.parts]
    calls = [
        (p.text, "".join(q.text for q in parts if (q.kind, q.call) == ("arguments", p.call)))
        for p in parts
        if p.kind == "name"
    ]
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), TOOLS[name])
    return len(calls), *("".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "content"))


@pytest.mark.parametrize("name", FORMATS)
def test_forced_calls_fit_and_start_after_the_thought(vocabulary, name):
    format, builder = FORMATS[name], Grammar(vocabulary.special_id)
    grammar = builder.text(builder.calls(format, TOOLS, one=False), "begun")
    thought = vocabulary.encode("Not {JSON}.\n</think>\n\n")
    for seed in range(12):
        calls, reasoning, content = wander(vocabulary, grammar, ParserConfig("begun", format, TOOLS), thought, seed)
        assert (calls > 0, reasoning, content) == (True, "Not {JSON}.", "")
    two = vocabulary.encode("</think>" + format.write([("tide", {"port": "Cork", "days": 2})] * 2))
    assert wander(vocabulary, grammar, ParserConfig("begun", format, TOOLS), two, 0) == (2, "", "")


@pytest.mark.parametrize("name", FORMATS)
def test_strict_tools_leave_text_free_and_hold_a_call_once_it_begins(vocabulary, name):
    format, builder = FORMATS[name], Grammar(vocabulary.special_id)
    grammar, reading = (
        builder.text(builder.text_or_calls(format, TOOLS, one=False), "maybe"),
        ParserConfig("maybe", format, TOOLS),
    )
    plain = vocabulary.encode("<think>Hm</think>Use {braces} or <tags>.")
    assert wander(vocabulary, grammar, reading, plain, 0) == (0, "Hm", "Use {braces} or <tags>.")
    begun = f"Wait. {format.opening}" if format.opening else "{"
    spelled_out = [id for character in begun for id in vocabulary.encode(character)]
    for seed, beginning in enumerate([vocabulary.encode(begun), spelled_out] * 4):
        calls, _, content = wander(vocabulary, grammar, reading, beginning, seed)
        assert (calls > 0, content) == (True, "Wait." if format.opening else "")


@pytest.mark.parametrize("name", ["hermes", "smollm2", "mistral", "llama3"])
def test_a_format_s_layout_is_the_model_s_own(name):
    calls = [("tide", {"port": "é"}), ("get", {})]
    assert FORMATS[name].write(calls) == write(name, calls, ensure_ascii=False)
