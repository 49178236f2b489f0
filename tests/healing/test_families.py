"""Each first-class family of the transformers back end in a real server, over two ranks and through a kill."""

import os
import random
import signal

import pytest

from bench import greedy
from tests.engine.models import first_class
from tests.healing.streams import Stream

pytestmark = pytest.mark.slow

PROMPTS = [random.Random(size).choices(range(3, 300), k=size) for size in (70, 5, 45)]
TOKENS = 100


@pytest.mark.parametrize("family", first_class.FAMILIES)
def test_two_ranks_give_transformers_tokens_through_a_kill(request, faulty, tokenizer, tmp_path, family):
    if family not in first_class.SAMPLE and not request.config.getoption("--all-families"):
        pytest.skip("`make sweep` runs the other families")
    folder = first_class.save(tmp_path, family)
    tokenizer.save_pretrained(folder)
    flags = ["--model-id", str(folder), "--num-shard", "2", "--max-batch-total-tokens", "4096"]
    with faulty(*flags, MAINSTAY_HANG_SECONDS="10") as server:
        assert server.call("/info").json["model_impl"] == "transformers"
        ranks = server.settled()["engine_pids"]
        streams = [Stream(server, prompt, TOKENS) for prompt in PROMPTS]
        for stream in streams:
            stream.reach(3)
        os.kill(ranks[-1], signal.SIGKILL)
        answers = [[token for token, _ in stream.tokens] for stream in streams]
        incident = server.line("Incident")
    reference = first_class.Reference(folder)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert len(answer) == TOKENS
        reference.assert_greedy(prompt, answer)
    assert [stream.resumes for stream in streams] == [1] * len(PROMPTS)
    assert incident["kept_tokens"] >= 64 + 32


def test_gpt2_with_its_trained_weights_gives_transformers_text():
    model_id = "openai-community/gpt2"
    assert greedy.served_texts(model_id, 24) == greedy.reference_texts(model_id, 24)
