"""In float32, the real model's greedy tokens are transformers', however the work is cut up."""

import pytest
import torch

from mainstay.engine.kernels import matmul
from mainstay.engine.protocol.messages import PromptScores, Sampling, Started, Token
from tests.engine.checkpoints import load, real_engine
from tests.engine.fakes import drain, ids, run, submit

NEW = 20
TEXTS = [
    "The",
    "def fibonacci(n):\n",
    "A lighthouse keeper writes in the log each night. " * 6 + "Tonight the entry begins:",
    "Tides are caused by the pull of the moon and the sun on the oceans, and most coasts see two a day. " * 5 + "So",
]


@pytest.fixture(scope="module")
def decoder(smol):
    return load(smol)


@pytest.fixture(scope="module")
def cases(tokenizer, oracle):
    return [(prompt, oracle.greedy(prompt, NEW)) for prompt in map(tokenizer.encode, TEXTS)]


def check_together(engine, cases):
    results = run(engine, *(submit(prompt, NEW) for prompt, _ in cases))
    assert [ids(events) for events in results] == [answer for _, answer in cases]


def test_alone(decoder, cases):
    for case in cases:
        check_together(real_engine(decoder), [case])


def test_in_a_batch_that_mixes_prefill_decode_and_sampling(decoder, cases):
    engine, events = real_engine(decoder), []
    requests = [submit(prompt, NEW) for prompt, _ in cases]
    engine.submit(0, submit(cases[1][0], NEW, Sampling(temperature=1.5, top_p=0.9, repetition_penalty=2)))
    for request in requests:
        engine.submit(0, request)
        events += engine.step()[0] + engine.step()[0]
    events += drain(engine)
    for request, (_, answer) in zip(requests, cases, strict=True):
        assert ids(e for e in events if getattr(e, "ticket", 0) == request.ticket) == answer


def test_chunked(decoder, cases):
    check_together(real_engine(decoder, step_tokens=13), cases)


def test_overlapped(decoder, cases):
    check_together(real_engine(decoder, step_tokens=100, overlap=True), cases)


def test_on_a_prefix_hit(decoder, cases):
    engine, (prompt, answer) = real_engine(decoder), cases[-1]
    run(engine, submit([*prompt[:100], 40, 41], 1))
    [events] = run(engine, submit(prompt, NEW))
    assert [event.cached_tokens for event in events if isinstance(event, Started)] == [96]
    assert ids(events) == answer


def test_after_preemption(decoder, cases, monkeypatch):
    engine = real_engine(decoder, pages=sum(-(-len(prompt) // 8) for prompt, _ in cases) + 1, page_tokens=8)
    preempted, preempt = [], engine.scheduler.preempt
    monkeypatch.setattr(engine.scheduler, "preempt", lambda each: (preempted.append(each), preempt(each)))
    check_together(engine, cases)
    assert preempted


@pytest.mark.parametrize("back_end", ["reference", "gather", "in-place"])
@pytest.mark.slow
def test_the_plain_path(smol, cases, back_end):
    check_together(real_engine(load(smol, pack=matmul.plain), step_tokens=50, back_end=back_end), cases[1:3])


def test_logprobs_of_prompt_and_answer_and_top_tokens(decoder, cases, oracle):
    engine, (prompt, answer) = real_engine(decoder, step_tokens=29, overlap=True), cases[2]
    run(engine, submit(prompt, 1))  # a cached prefix has no logits to score with
    [events] = run(engine, submit(prompt, NEW, Sampling(top_tokens=3), score_prompt=True))
    [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
    tokens = [event for event in events if isinstance(event, Token)]
    assert scores + [token.logprob for token in tokens] == pytest.approx(oracle.scores(prompt + answer), abs=1e-3)
    best = oracle.logprobs(prompt)[-1].topk(3)
    assert [id for id, _ in tokens[0].top] == best.indices.tolist()
    assert [logprob for _, logprob in tokens[0].top] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_repetition_penalty(decoder, cases, oracle):
    prompt, plain = cases[2]
    [events] = run(real_engine(decoder, overlap=True), submit(prompt, NEW, Sampling(repetition_penalty=1.5)))
    assert ids(events) == oracle.greedy(prompt, NEW, repetition_penalty=1.5) != plain


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.5)])
def test_16_bit_weights_stay_close(smol, cases, oracle, dtype, tolerance):
    prompt = cases[1][0] + cases[1][1]
    [events] = run(real_engine(load(smol, dtype)), submit(prompt, 1, score_prompt=True))
    [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
    assert scores == pytest.approx(oracle.scores(prompt), abs=tolerance)
