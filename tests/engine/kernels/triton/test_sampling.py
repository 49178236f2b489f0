"""The sampler's kernels: their numbers, their self-check, and an engine that uses them."""

import math

import pytest
import torch

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.triton import sampling as kernels
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling import operators
from mainstay.engine.sampling.operators import REFERENCE, SAMPLER
from mainstay.engine.worker.worker import Worker
from tests.engine.checkpoints import load, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit
from tests.engine.sampling.rows import choose, sequence
from tests.engine.sampling.test_sampling import EDGES, SETTINGS, random_logits

pytestmark = pytest.mark.slow
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="these run the interpreter; a GPU has bench.gpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return load(save_tiny(tmp_path_factory.mktemp("tiny"), num_hidden_layers=1))


def test_filters_keep_what_the_reference_keeps(monkeypatch):
    monkeypatch.setattr(kernels, "FILTER_BLOCK", 4096)  # a whole block, and part of one
    settings = [*SETTINGS, *EDGES]
    logits = random_logits(len(settings)).to(DEVICE)
    logits[:, 100:900] = -math.inf
    ours, theirs = kernels.filter_logits(logits.clone(), settings), REFERENCE.filter_logits(logits, settings)
    assert torch.equal(ours > 0, theirs > 0)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("rows", "size"), [(12, 700), (4, 151_665)])
def test_draws_are_the_reference_s(rows, size):
    weights = torch.rand(rows, size, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    weights[0, :-1] = 0
    seeds, positions = [-(7**row) % 2**64 for row in range(rows)], [3**row for row in range(rows)]
    assert torch.equal(kernels.draw(weights, seeds, positions), REFERENCE.draw(weights, seeds, positions))


@interpreted
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_that_is_not_finite_or_allows_nothing_gives_an_id_and_leaves_the_others_alone(decoder):
    fused = operators.choose(decoder.hardware, (SAMPLER,))
    sequences = [sequence(Sampling(1.0, min_p=0.01, repetition_penalty=1e300, seed=seed)) for seed in range(2)]
    logits = random_logits(2)
    logits[0, 77] = math.nan
    assert choose(fused, logits.clone(), sequences) == [None, choose(REFERENCE, logits, sequences)[1]]
    nothing = fused.filter_logits(torch.full((1, 300), -math.inf), [Sampling(1.0)])
    assert fused.draw(nothing, [1], [1]).tolist() == [0]


@interpreted
@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("penalize", lambda logits, counts, penalties: REFERENCE.penalize(logits, counts & ~2, penalties)),
        ("filter_logits", lambda logits, params: REFERENCE.filter_logits(logits, [params[0], *params[2:] * 2])),
        ("draw", lambda weights, seeds, positions: REFERENCE.draw(weights, seeds, [0] * len(seeds))),
    ],
    ids=["no presence", "no typical-p", "no position"],
)
def test_the_self_check_sees_each_kernel_s_mistake(decoder, monkeypatch, name, wrong):
    for each, reference in REFERENCE._asdict().items():
        monkeypatch.setattr(kernels, each, reference)
    worker = Worker(decoder, TensorParallelGroup(), 8, lambda: None)
    assert worker.passes_self_check(SAMPLER, ())
    monkeypatch.setattr(kernels, name, wrong)
    assert not worker.passes_self_check(SAMPLER, ())


def test_the_kernels_pass_their_self_check_on_a_vocabulary_of_several_blocks():
    assert selfcheck.error_of_sampler(Hardware(DEVICE, torch.float16), 9001) <= selfcheck.tolerance(torch.float32)


@interpreted
def test_an_engine_gives_the_same_tokens_with_the_kernels(decoder, monkeypatch):
    drawn, draw = [], kernels.draw
    monkeypatch.setattr(kernels, "draw", lambda *given: (drawn.append(len(given[0])), draw(*given))[1])
    samplings = [
        Sampling(0.8, top_p=0.9, repetition_penalty=1.5, frequency_penalty=1, seed=3),
        Sampling(presence_penalty=2, share_penalty=1),
        Sampling(1.2, seed=4),
    ]
    requests = [submit([5, 6, 7], 5, each) for each in samplings]
    wanted = list(map(ids, run(real_engine(decoder), *requests)))
    assert not drawn
    assert list(map(ids, run(real_engine(decoder, overlap=True, fused_kernels=(SAMPLER,)), *requests))) == wanted
    assert drawn == [2] * 5
