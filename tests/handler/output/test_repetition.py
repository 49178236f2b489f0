import random

import pytest
import tokenizers

from mainstay.engine.protocol.messages import Sampling, Token
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.input.request import GenerateRequest, ValidChoice
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.processor import OutputProcessor

SENTENCE = " I am sorry, I cannot find that file."


@pytest.fixture(scope="module")
def write(tokenizer):
    model_info = ModelInfo(None, None, len(tokenizer), frozenset(), None, {})
    ours = Tokenizer(tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), model_info)

    def write(output, mode="auto", **options):
        """Whether a loop was reported, and after how many tokens the answer was cut."""
        params = GenerateRequest(prompt=[81], prompt_field="", limit_field="", truncate_field="", **options)
        processor = OutputProcessor(ValidChoice(params, [81], 10**6, Sampling(), frozenset(), 0), ours, mode)
        for token in ours.encode(output) if isinstance(output, str) else output:
            if processor.add(Token(0, 0, token)).finish_reason == "length":
                return processor.loop_period, len(processor.outputs)
        return processor.loop_period, None

    return write


@pytest.mark.parametrize(("period", "cut_after"), [(1, 257), (10, 266), (85, 341), (200, 800), (512, 2048)])
def test_an_exact_cycle_is_cut_after_hundreds_of_tokens(write, period, cut_after):
    ids = random.Random(0).sample(range(1000, 9000), period + 50)
    assert write(ids[:50] + ids[50:] * (3000 // period)) == (period, 50 + cut_after)


@pytest.mark.parametrize(
    ("mode", "options", "cut"),
    [
        ("auto", {}, True),
        ("auto", {"default_new_tokens": 5000}, True),
        ("auto", {"max_new_tokens": 5000}, False),
        ("auto", {"ignore_eos": True}, False),
        ("always", {"max_new_tokens": 5000}, True),
        ("always", {"ignore_eos": True}, False),
        ("never", {}, False),
    ],
)
def test_a_loop_is_always_reported_and_cut_by_the_setting(write, mode, options, cut):
    assert write(SENTENCE * 60, mode, **options) == (10, 266 if cut else None)


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| {n} | yes | no |\n" for n in range(300)),
        "".join(f"    x{n} = load(x{n - 1})\n" for n in range(300)),
        "| a | b |\n|---|---|\n" + "| 0 | 0 |\n" * 200,
        "Here:\n```python\ngrid = [\n" + "    [0, 0, 0],\n" * 200 + "]\n```",
    ],
    ids=["table", "code", "table of zeros", "code of zeros"],
)
def test_tables_and_code_are_not_cut(write, text):
    assert write(text, "always")[1] is None


@pytest.mark.parametrize("before", ["```\nx = 1\n```\nSo", "| a |\n|---|\n\nSo", "```x = 1```\nSo"])
def test_a_loop_after_a_table_or_code_is_cut(write, before):
    assert write(before + SENTENCE * 60)[1]
