"""Whatever a grammar lets a model write, the parser takes for calls that fit their schemas."""

import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from mainstay.engine.protocol.messages import Sampling, Token
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.input.request import GenerateRequest, ValidChoice
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.processor import OutputProcessor
from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.grammar import GrammarBuilder
from mainstay.handler.tools.parser import ParserConfig
from tests.handler.tools.schemas import SCHEMAS, TIDE
from tests.handler.tools.test_parser import write

TOOLS = {"get": SCHEMAS[1], "get_all": SCHEMAS[7], "tide": TIDE}
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>"]


@pytest.fixture(params=["text", "added", "special"])
def tokenizer(request):
    """A token a byte. Models differ in what kind of token a marker is."""
    backend = tokenizers.Tokenizer(
        models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<eos>"])
    if request.param != "text":
        backend.add_tokens([AddedToken(each, special=request.param == "special") for each in MARKERS])
    return Tokenizer(backend, ModelInfo(None, None, backend.get_vocab_size(), frozenset({256}), None, {}))


def wander(tokenizer, grammar, config, beginning, seed):
    """Write `beginning`, then random tokens among those allowed, ending as soon as that is allowed."""
    matcher, rng = LLMatcher(tokenizer._llguidance, grammar), random.Random(seed)
    params = GenerateRequest(prompt=[0], prompt_field="", limit_field="", truncate_field="", parser_config=config)
    processor, tokens = (
        OutputProcessor(ValidChoice(params, [0], 10**6, Sampling(), frozenset({256}), 0), tokenizer, "never"),
        beginning[:],
    )
    while not processor.finish_reason:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
        token = tokens.pop(0) if tokens else 256 if 256 in allowed else rng.choice(allowed)
        assert token in allowed, (processor.text, matcher.get_error())
        matcher.consume_token(token)
        processor.add(Token(0, 0, token))
    parts = list(processor.parts)
    calls = [
        (p.text, "".join(q.text for q in parts if (q.kind, q.call_index) == ("arguments", p.call_index)))
        for p in parts
        if p.kind == "name"
    ]
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), TOOLS[name])
    return len(calls), *("".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "content"))


@pytest.mark.parametrize("name", FORMATS)
def test_forced_calls_fit_and_start_after_the_thought(tokenizer, name):
    format, builder = FORMATS[name], GrammarBuilder(tokenizer.special_id)
    grammar = builder.build(builder.calls(format, TOOLS, one_call=False), "begun")
    thought = tokenizer.encode("Not {JSON}.\n</think>\n\n")
    for seed in range(12):
        calls, reasoning, content = wander(tokenizer, grammar, ParserConfig("begun", format, TOOLS), thought, seed)
        assert (calls > 0, reasoning, content) == (True, "Not {JSON}.", "")
    two = tokenizer.encode("</think>" + format.write([("tide", {"port": "Cork", "days": 2})] * 2))
    assert wander(tokenizer, grammar, ParserConfig("begun", format, TOOLS), two, 0) == (2, "", "")


@pytest.mark.parametrize("name", FORMATS)
def test_strict_tools_leave_text_free_and_hold_a_call_once_it_begins(tokenizer, name):
    format, builder = FORMATS[name], GrammarBuilder(tokenizer.special_id)
    grammar, config = (
        builder.build(builder.text_or_calls(format, TOOLS, one_call=False), "maybe"),
        ParserConfig("maybe", format, TOOLS),
    )
    plain = tokenizer.encode("<think>Hm</think>Use {braces} or <tags>.")
    assert wander(tokenizer, grammar, config, plain, 0) == (0, "Hm", "Use {braces} or <tags>.")
    begun = f"Wait. {format.opening}" if format.opening else "{"
    spelled_out = [id for character in begun for id in tokenizer.encode(character)]
    for seed, beginning in enumerate([tokenizer.encode(begun), spelled_out] * 4):
        calls, _, content = wander(tokenizer, grammar, config, beginning, seed)
        assert (calls > 0, content) == (True, "Wait." if format.opening else "")


@pytest.mark.parametrize("name", ["hermes", "smollm2", "mistral", "llama3"])
def test_a_format_s_layout_is_the_model_s_own(name):
    calls = [("tide", {"port": "é"}), ("get", {})]
    assert FORMATS[name].write(calls) == write(name, calls, ensure_ascii=False)
