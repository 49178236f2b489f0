"""Whatever a grammar lets a model write, the parser takes for calls that fit their schemas."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from mainstay.engine.protocol.messages import Sampling, Token
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.input.request import GenerateRequest, ValidChoice
from mainstay.handler.input.structured_output import Constraint
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.processor import OutputProcessor
from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.grammar import AllowedOutput, turn_grammar
from mainstay.handler.tools.parser import ParserConfig
from tests.handler.tools.families import byte_tokenizer, write
from tests.handler.tools.schemas import SCHEMAS, TIDE

TOOLS = {"get": SCHEMAS[1], "get_all": SCHEMAS[7], "tide": TIDE}
HARMONY = FORMATS["harmony"]
UNFRAMED = [name for name in FORMATS if not FORMATS[name].framing]
MARKERS = sorted({"<think>", "</think>", *HARMONY.framing.markers}.union(*(each.markers for each in FORMATS.values())))
MARKERS = [marker for marker in MARKERS if marker not in FORMATS["minicpm5"].markers]  # others write these as text


@pytest.fixture(scope="module", params=["text", "added", "special"])
def tokenizer(request):
    """Models differ in what kind of token a marker is."""
    backend = byte_tokenizer([] if request.param == "text" else MARKERS, special=request.param == "special")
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


def allows(tokenizer, grammar, text):
    matcher = LLMatcher(tokenizer._llguidance, grammar, log_level=0)
    assert not matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()


def spelled_out(tokenizer, text):
    return [id for character in text for id in tokenizer.encode(character)]


@pytest.mark.parametrize("name", UNFRAMED)
def test_forced_calls_fit_and_start_after_the_thought(tokenizer, name):
    format = FORMATS[name]
    config = ParserConfig("begun", format, TOOLS)
    grammar = turn_grammar(AllowedOutput(TOOLS, must_call=True), config, tokenizer.special_id)
    thought = tokenizer.encode("Not {JSON}.\n</think>\n\n")
    for seed in range(4):
        calls, reasoning, content = wander(tokenizer, grammar, config, thought, seed)
        assert (calls > 0, reasoning, content) == (True, "Not {JSON}.", "")
    two = tokenizer.encode("</think>" + replace(format, writer=None).write([("tide", {"port": "Cork", "days": 2})] * 2))
    assert wander(tokenizer, grammar, config, two, 0) == (2, "", "")


@pytest.mark.parametrize("name", UNFRAMED)
def test_strict_tools_leave_text_free_and_hold_a_call_once_it_begins(tokenizer, name):
    format = FORMATS[name]
    config = ParserConfig("maybe", format, TOOLS)
    grammar = turn_grammar(AllowedOutput(TOOLS), config, tokenizer.special_id)
    plain = tokenizer.encode("\n<think>Hm</think>Use {braces} or <tags>.")
    assert wander(tokenizer, grammar, config, plain, 0) == (0, "Hm", "Use {braces} or <tags>.")
    for opening in format.openings:
        begun = f"Wait. {opening}" if opening else (format.before or format.call)[0]
        for seed, beginning in enumerate([tokenizer.encode(begun), spelled_out(tokenizer, begun)] * 2):
            calls, _, content = wander(tokenizer, grammar, config, beginning, seed)
            assert (calls > 0, content) == (True, "Wait." if opening else "")


THOUGHT = "<|channel|>analysis<|message|>Not {JSON}.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def test_harmony_s_calls_fit_whether_forced_or_strict(tokenizer):
    config = ParserConfig("maybe", HARMONY, TOOLS, framing=HARMONY.framing)
    forced = turn_grammar(AllowedOutput(TOOLS, must_call=True), config, tokenizer.special_id)
    strict = turn_grammar(AllowedOutput(TOOLS), config, tokenizer.special_id)
    begun = f"{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to"
    for seed in range(4):
        assert wander(tokenizer, forced, config, tokenizer.encode(THOUGHT), seed) == (1, "Not {JSON}.", "")
        assert wander(tokenizer, strict, config, tokenizer.encode(begun), seed) == (1, "Not {JSON}.", "Wait.")
    assert [allows(tokenizer, grammar, f"{THOUGHT}{FINAL}No.") for grammar in (forced, strict)] == [False, True]
    matcher = LLMatcher(tokenizer._llguidance, strict, log_level=0)
    assert not matcher.consume_tokens(tokenizer.encode(FINAL) + spelled_out(tokenizer, "No.<|end|><|start|>"))


def test_harmony_s_constraint_holds_only_the_final_message(tokenizer):
    answer = "<|end|><|start|>"
    config = ParserConfig("maybe", constrained=True, framing=HARMONY.framing)
    allowed = AllowedOutput({}, constraint=Constraint("regex", "/[a-z<|>]{16}/"))
    grammar = turn_grammar(allowed, config, tokenizer.special_id)
    written = tokenizer.encode(THOUGHT + FINAL) + spelled_out(tokenizer, answer)
    assert wander(tokenizer, grammar, config, written, 0) == (0, "Not {JSON}.", answer)
    assert not allows(tokenizer, grammar, f"{FINAL}No.")


# The server numbers Solar's ids, and a space follows `[TOOL_CALLS]` only where the tokenizer adds it.
@pytest.mark.parametrize(
    "name", [name for name in FORMATS if FORMATS[name].json_arguments and name not in ("solar", "mistral-array")]
)
def test_a_format_s_layout_is_the_model_s_own(name):
    calls = [("tide", {"port": "é"}), ("get", {})]
    assert FORMATS[name].write(calls) == write(name, calls, ensure_ascii=False)
