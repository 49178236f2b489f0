"""A step's rows are sampled a few at a time, so that its memory does not grow with them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mainstay.engine.protocol.messages import PromptScores, Sampling, Token
from mainstay.engine.sampling.sampler import Sampler
from mainstay.engine.worker import memory_profile, model_runner
from tests.engine.checkpoints import load, real_engine, save_tiny
from tests.engine.fakes import run, submit


class Largest(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options)
        sizes = [each.nbytes for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.bytes = max([self.bytes, *sizes])
        return result


def test_slices_change_no_answer(tmp_path, monkeypatch):
    decoder = load(save_tiny(tmp_path))
    samplings = [
        Sampling(),
        Sampling(1.0, top_p=0.9, seed=1, top_tokens=3),
        Sampling(logprobs=True, raw_logprobs=True, repetition_penalty=1.5),
        Sampling(1.3, top_k=20, presence_penalty=1.0, seed=2),
    ]

    def answers():
        requests = [submit(range(n, 2 * n + 2), 6, samplings[n % 4], score_prompt=n % 3 == 0) for n in range(11)]
        events = [event for own in run(real_engine(decoder, overlap=True), *requests) for event in own]
        tokens = [event for event in events if isinstance(event, Token)]
        scores = [score for event in events if isinstance(event, PromptScores) for score in event.logprobs]
        chosen = [(each.id, [token for token, _ in each.top]) for each in tokens]
        return chosen, torch.tensor([*scores, *(each.logprob for each in tokens)])

    whole = answers()
    monkeypatch.setattr(model_runner, "HEAD_ROWS", 5)
    monkeypatch.setattr(model_runner, "CPU_SLICE_LOGITS", 2 * 300)
    sliced = answers()
    assert sliced[0] == whole[0]
    torch.testing.assert_close(sliced[1], whole[1])


def test_the_largest_tensor_of_a_step_is_one_call_of_the_head_however_many_rows_sample(tmp_path, monkeypatch):
    vocabulary = 4000
    monkeypatch.setattr(model_runner, "HEAD_ROWS", 16)
    monkeypatch.setattr(model_runner, "CPU_SLICE_LOGITS", 4 * vocabulary)
    steps = real_engine(load(save_tiny(tmp_path, vocab_size=vocabulary)), back_end="gather").runner
    rows = memory_profile.worst_step(128, 64, 100, 32)
    scored = steps.forward(rows)
    with Largest() as largest:
        assert len(steps.sample(rows, scored)()) == 64
    assert largest.bytes < 1.1 * 16 * vocabulary * 4


def test_sampling_shows_progress(tiny, monkeypatch):
    engine, beats_and_rows = real_engine(load(tiny)), []
    sample = Sampler.sample

    def noting(sampler, logits, *rest):
        beats_and_rows.append((engine.heartbeat.read().beats, len(logits)))
        return sample(sampler, logits, *rest)

    monkeypatch.setattr(Sampler, "sample", noting)
    run(engine, *(submit([5], 1, Sampling(1.0, typical_p=0.9)) for _ in range(60)))
    beats, rows = zip(*beats_and_rows, strict=True)
    assert (rows, len(set(beats))) == ((21, 21, 18), 3)
