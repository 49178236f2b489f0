"""Guesses save steps and change nothing else."""

import random

import pytest
import torch

from mainstay.engine.core.ngram_proposer import NgramProposer
from mainstay.engine.protocol.messages import Sampling, Started, Token
from tests.engine.checkpoints import load, real_engine
from tests.engine.fakes import ECHOING, expected, fake_engine, ids, run, submit


def test_the_longest_ending_decides_the_guess():
    assert NgramProposer().propose([1, 2, 3, 4, 5, 60, 61, 9, 3, 4, 5, 70, 71, 1, 2, 3, 4, 5], 8) == [60, 61]
    assert NgramProposer().propose([1, 2, 3, 4, 2, 3], 8) == NgramProposer().propose([5], 8) == []


def test_guesses_that_miss_are_soon_made_seldom():
    rng, guesser, tokens, tried = random.Random(0), NgramProposer(), [], 0
    for _ in range(400):  # three tokens that it has seen, and then never the same one
        for token in (1, 2, 3, rng.randrange(10, 10**6)):
            guess = guesser.propose(tokens, 8) if tokens[-1:] == [3] else []
            tokens.append(token)
            if guess:
                tried += len(guess)
                guesser.record(len(guess), 0, len(tokens))
    assert 0 < tried < len(tokens) / 20


@pytest.mark.parametrize("overlap", [False, True])
def test_right_guesses_save_steps_and_their_pages_are_reused(overlap):
    engine, request = (
        fake_engine(page_tokens=16, overlap=overlap, speculate=8),
        submit([1, 2, 3, 4], 200, Sampling(seed=ECHOING)),
    )
    engine.connect(0)
    answer = ids(run(engine, request)[0])
    assert answer == expected(request)
    assert len(engine.runner.steps) < 170
    [events] = run(engine, submit(request.tokens + answer, 1))
    assert [event.cached_tokens for event in events if isinstance(event, Started)] == [192]


@pytest.mark.parametrize("back_end", [None, "in-place"])
def test_the_real_model_gives_the_same_tokens_greedy_or_sampled(smol, tokenizer, back_end):
    decoder = load(smol, torch.float32)
    prompt = tokenizer.encode("The boats left at six and came back at nine with full nets.\n" * 3 + "The")
    settings = [Sampling(top_tokens=2), Sampling(0.8, top_p=0.95, frequency_penalty=0.3, seed=3, logprobs=True)]
    answers, steps = [], []
    for speculate in (0, 6):
        engine = real_engine(decoder, back_end=back_end, speculate=speculate, overlap=True)
        results = run(engine, *(submit(prompt, 24, each) for each in settings))
        answers.append([event for events in results for event in events if isinstance(event, Token)])
        steps.append(engine.heartbeat.read().steps)
    plain, guessed = answers
    assert ids(guessed) == ids(plain)
    assert [each.logprob for each in guessed] == pytest.approx([each.logprob for each in plain], abs=1e-3)
    assert steps[1] < steps[0]
