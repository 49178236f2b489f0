import math
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers import TypicalLogitsWarper as TypicalWarper

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling import operators
from mainstay.engine.sampling.draw import draw
from mainstay.engine.sampling.filters import filter_logits
from mainstay.engine.sampling.masks import add_biases, forbid
from tests.engine.checkpoints import CPU
from tests.engine.fakes import submit
from tests.engine.sampling import rows as sampled
from tests.engine.sampling.rows import sequence

SETTINGS = [
    Sampling(temperature=0.7),
    Sampling(temperature=1, top_k=1),
    Sampling(temperature=1, top_k=40),
    Sampling(temperature=2, top_k=1000),
    Sampling(temperature=1, top_k=10**6),
    Sampling(temperature=0.8, top_p=0.5),
    Sampling(temperature=3, top_p=0.9),
    Sampling(temperature=1, min_p=0.05),
    Sampling(temperature=1, typical_p=0.6),
    Sampling(temperature=1.3, top_k=600, top_p=0.8),
    Sampling(temperature=1.5, min_p=0.001, top_k=300, top_p=0.95, typical_p=0.9),
]
EDGES = [
    Sampling(temperature=1, top_p=1e-300),
    Sampling(temperature=1, typical_p=1e-300),
    Sampling(temperature=1e-5, top_k=9, top_p=0.5),
]


def random_logits(rows, seed=0):
    return 3 * torch.randn(rows, 5000, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(params=["reference", "best"])
def choose(request):
    return partial(sampled.choose, operators.choose(CPU, ()) if request.param == "best" else operators.REFERENCE)


def test_each_row_gets_its_own_biases_at_every_step():
    biases = [{7: 2.0, 3: -1.5}, {}, {id: id / 8 for id in range(5000)}]
    sequences = [Sequence(submit([1], 9, bias=each), [1]) for each in biases]
    for order in ([0, 1, 2], [2, 0]):
        logits = torch.zeros(len(order), 5000)
        add_biases(logits, sampled.rows(sequences[each] for each in order))
        assert logits.tolist() == [[biases[each].get(id, 0) for id in range(5000)] for each in order]


def test_compiled_filters_keep_what_torch_keeps(build):
    settings = [*SETTINGS, *EDGES]
    for logits in (random_logits(len(settings)), random_logits(len(settings)).round()):  # the second has ties
        ours, theirs = operators.COMPILED.filter_logits(logits.clone(), settings), filter_logits(logits, settings)
        assert torch.equal(ours > 0, theirs > 0)
        torch.testing.assert_close(ours / ours.sum(1, keepdim=True), theirs / theirs.sum(1, keepdim=True))


def test_filters_in_one_batch_each_equal_transformers():
    logits = random_logits(len(SETTINGS))
    for row, ours, given in zip(logits, filter_logits(logits, SETTINGS), SETTINGS, strict=True):
        warpers = [
            TemperatureLogitsWarper(float(given.temperature)),
            given.min_p and MinPLogitsWarper(given.min_p),
            given.top_k and TopKLogitsWarper(given.top_k),
            given.top_p < 1 and TopPLogitsWarper(given.top_p),
            given.typical_p < 1 and TypicalWarper(given.typical_p),
        ]
        theirs = row[None]
        for warper in filter(None, warpers):
            theirs = warper(None, theirs)
        assert torch.equal(ours > 0, theirs[0].isfinite()), given
        torch.testing.assert_close(ours / ours.sum(), theirs[0].softmax(-1))


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    draws, weights = 20_000, {0: 0.3, 1: 0.05, 255: 0.1, 256: 0.2, 300: 0.02, 599: 0.33}
    probabilities = torch.zeros(600)
    probabilities[list(weights)] = torch.tensor(list(weights.values()))
    counting, fixed = list(range(draws)), [7] * draws
    seeds, positions = (counting, fixed) if varied == "seed" else (fixed, counting)
    counts = draw(probabilities.repeat(draws, 1), seeds, positions).bincount(minlength=600)
    assert counts[list(weights)].sum() == draws
    chi_squared = sum((counts[id] - draws * p) ** 2 / (draws * p) for id, p in weights.items())
    assert chi_squared < 20.5  # five degrees of freedom, one in a thousand


def test_neighbouring_seeds_are_not_one_stream_shifted():
    uniform, positions = torch.ones(500, 1000), list(range(501))
    first, second = draw(uniform, [1] * 500, positions[1:]), draw(uniform, [2] * 500, positions[:-1])
    assert (first == second).sum() < 5


def test_a_row_is_chosen_as_if_it_were_alone(choose):
    settings = [Sampling(), Sampling(top_tokens=2), *SETTINGS, Sampling(temperature=1, seed=2**64 - 1, logprobs=True)]
    logits, sequences = random_logits(len(settings)), [sequence(each) for each in settings]
    alone = [choose(row[None].clone(), [each])[0] for row, each in zip(logits, sequences, strict=True)]
    assert choose(logits, sequences) == alone


def test_rounding_in_the_logits_seldom_changes_a_draw():
    logits, seeds = random_logits(1000), list(range(1000))
    rounded = logits + 1e-3 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    assert (draw(logits.softmax(-1), seeds, seeds) != draw(rounded.softmax(-1), seeds, seeds)).sum() <= 5


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=1e-40),
        Sampling(temperature=1e-5),
        Sampling(temperature=1, top_p=1e-9),
        Sampling(temperature=1, top_p=1e-300),
        Sampling(temperature=1, min_p=1),
    ],
    ids=str,
)
def test_the_edge_of_a_range_is_greedy(choose, sampling):
    logits = random_logits(1)
    assert choose(logits.clone(), [sequence(sampling)])[0].id == logits.argmax()


@pytest.mark.parametrize("temperature", [0, 1e-5, 1e300])
@pytest.mark.parametrize("penalty", [1e-300, 1, 1e300])
def test_extremes_never_give_nan(choose, temperature, penalty):
    sampling = Sampling(temperature, top_p=0.9, typical_p=1e-300, repetition_penalty=penalty, top_tokens=3)
    [pick] = choose(random_logits(1), [sequence(sampling, range(50))])
    assert all(map(math.isfinite, [pick.logprob, *(logprob for _, logprob in pick.top)]))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_fail_their_row_alone(choose, bad):
    logits, sequences = random_logits(3), [sequence(Sampling(temperature=1, top_p=0.9))] * 3
    sound = choose(logits.clone(), sequences)
    logits[1, 77] = bad
    assert choose(logits, sequences) == [sound[0], None, sound[2]]


def test_a_draft_counts_towards_the_minimum_length():
    drafted = Sequence(submit([1, 2], 9, stop_ids=frozenset({0}), min_length=4), [1, 2], draft_tokens=(3, 3))
    logits = torch.zeros(3, 4)
    forbid(logits, sampled.rows([drafted]))
    assert logits[:, 0].tolist() == [-math.inf, -math.inf, 0]


def test_nothing_is_sorted_but_the_top_logprobs_that_are_returned(choose):
    sorted_sizes = []

    class Sorts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options)
            if any(word in str(operator) for word in ("sort", "topk", "unique")):
                sorted_sizes.append(result[0].shape[-1])
            return result

    settings = [*SETTINGS, Sampling(top_tokens=5, repetition_penalty=1.2)]
    with Sorts():
        choose(random_logits(len(settings)), list(map(sequence, settings)))
    assert sorted_sizes == [5]


def test_logprobs_come_after_the_filters_and_leave_out_what_they_dropped(choose):
    logits = torch.tensor([[0.1, 0.6, 0.2, 0.1]]).log()
    [pick] = choose(logits, [sequence(Sampling(temperature=1, top_k=2, top_tokens=4))])
    assert dict(pick.top) == pytest.approx({1: math.log(0.75), 2: math.log(0.25)})
    assert pick.logprob == dict(pick.top)[pick.id]
