"""Penalties, and the counts that the device keeps for them."""

import random

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.protocol.messages import Failure, Sampling
from mainstay.engine.sampling import operators, penalties, token_counts
from mainstay.engine.sampling.token_counts import TokenCounts
from tests.engine.checkpoints import CPU, Oracle, load, real_engine, save_tiny
from tests.engine.fakes import drain, ids, run, submit
from tests.engine.sampling.rows import penalized_by_definition, rows, sequence

VOCAB = 37
KINDS = [
    Sampling(repetition_penalty=1.3),
    Sampling(repetition_penalty=0.8, presence_penalty=-0.5, frequency_penalty=0.25),
    Sampling(presence_penalty=0.5, share_penalty=1.5),
]


def penalize(logits, own_rows, counts, step_rows=None, used=operators.REFERENCE):
    indices = penalties.penalized(own_rows)
    chosen = [own_rows[index] for index in indices]
    slots = counts.update(chosen, step_rows or own_rows)
    used.penalize(logits, counts.table, penalties.plan(chosen, indices, slots, logits.device))
    return logits


def dirty_counts(slots):
    counts = TokenCounts(slots, VOCAB, CPU.device)
    counts.table.fill_(-1)
    return counts


@pytest.fixture
def uploaded(monkeypatch):
    """The size of each copy of tokens to the device."""
    sizes, upload = [], token_counts.upload
    monkeypatch.setattr(token_counts, "upload", lambda ids, *rest: (sizes.append(len(ids)), upload(ids, *rest))[1])
    return sizes


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        (Sampling(repetition_penalty=2), [1, -4, 1, 2]),
        (Sampling(presence_penalty=0.5), [2, -2.5, 1.5, 2]),
        (Sampling(frequency_penalty=0.5), [2, -2.5, 1, 2]),
        (Sampling(share_penalty=1), [1.8, -2.4, 1.6, 2]),
    ],
    ids=str,
)
def test_each_penalty(sampling, wanted):
    sequences = [sequence(each, prompt=[0, 1], output=[1, 2, 2]) for each in (sampling, Sampling(), sampling)]
    logits = penalize(torch.tensor([[2.0, -2.0, 2.0, 2.0]] * 3), rows(sequences), TokenCounts(2, 4, CPU.device))
    assert logits.flatten().tolist() == pytest.approx([*wanted, 2, -2, 2, 2, *wanted])


def test_compiled_penalties_equal_the_reference_to_the_bit(build):
    own_rows = rows(sequence(each, [0, 36, 5, 5], [5, 33, 33, 8]) for each in [Sampling(), *KINDS])
    logits = torch.randn(len(own_rows), VOCAB, generator=torch.Generator().manual_seed(0))
    compiled = penalize(logits.clone(), own_rows, dirty_counts(3), used=operators.COMPILED)
    assert torch.equal(compiled, penalize(logits, own_rows, dirty_counts(3)))


@pytest.mark.parametrize("slots", [5, 9, 40])
def test_counts_stay_right_as_sequences_come_go_pause_and_draft(slots):
    """A slice has 4 rows, so with 5 slots each one takes those of the slice before."""
    rng, counts = random.Random(slots), dirty_counts(slots)

    def tokens(most):
        return rng.choices(range(VOCAB), k=rng.randint(1, most))

    def arrival():
        return sequence(rng.choice(KINDS), tokens(20), tokens(6)[1:])

    live = [arrival() for _ in range(7)]
    for step in range(40):
        live[rng.randrange(len(live))] = arrival()
        batch = rng.sample(live, rng.randint(1, len(live)))
        for each in batch:
            each.draft_tokens = tuple(tokens(4)[1:])
        step_rows = rows(batch)
        logits = torch.randn(len(step_rows), VOCAB, generator=torch.Generator().manual_seed(step))
        wanted = torch.stack(list(map(penalized_by_definition, logits, step_rows)))
        for start in range(0, len(step_rows), 4):
            penalize(logits[start : start + 4], step_rows[start : start + 4], counts, step_rows)
        torch.testing.assert_close(logits, wanted)
        for each in batch:
            each.tokens += tokens(3)[1:]


def test_a_step_uploads_only_its_new_tokens_and_an_arrival_takes_an_unused_slot(uploaded):
    counts, batch = dirty_counts(4), [sequence(KINDS[1], [3] * 32_000) for _ in range(4)]

    def step():
        uploaded.clear()
        step_rows = rows(batch)
        for start in (0, 2):
            counts.update(step_rows[start : start + 2], step_rows)
        for each in batch:
            each.tokens.append(7)
        return list(uploaded)

    assert (step(), step()) == ([32_000] * 4, [2, 2])
    batch = [sequence(KINDS[0], [1] * 9), *batch[:3]]
    assert step() == [9, 1, 2]


def test_a_step_that_ran_out_of_memory_counts_nothing_twice_or_never(monkeypatch):
    counts, own_rows = dirty_counts(2), rows(sequence(each, [1, 2], [2, 3, 3]) for each in KINDS[1:])
    with monkeypatch.context() as patch:
        patch.setattr(TokenCounts, "_add", lambda *given: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(RuntimeError):
            counts.update(own_rows, own_rows)
    wanted = torch.stack([penalized_by_definition(torch.ones(VOCAB), row) for row in own_rows])
    for _ in range(2):
        torch.testing.assert_close(penalize(torch.ones(2, VOCAB), own_rows, counts), wanted)


@pytest.mark.parametrize(
    ("max_batch_size", "card_gib", "slots"), [(128, 16, 128), (1000, 80, 1000), (10_000, 80, 1638), (10_000, 0, 256)]
)
def test_a_huge_batch_limit_does_not_take_the_cache_s_memory(max_batch_size, card_gib, slots):
    card = Hardware(CPU.device, torch.float16, memory_bytes=card_gib << 30)
    assert token_counts.table_bytes(max_batch_size, 1 << 17, card) == slots << 19


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), vocab_size=VOCAB)


def test_a_repetition_penalty_gives_transformers_tokens(folder):
    oracle, tokens = Oracle(folder), [5, 6, 7]
    [events] = run(real_engine(load(folder)), submit(tokens, 20, Sampling(repetition_penalty=1.6)))
    processor = RepetitionPenaltyLogitsProcessor(1.6)
    assert ids(events) == oracle.greedy(tokens, 20, logits_processor=[processor]) != oracle.greedy(tokens, 20)


@pytest.mark.parametrize("way", [{"overlap": True}, {"speculate": 3}, {"pages": 14, "page_tokens": 8}], ids=str)
def test_seeded_tokens_are_the_same_alone_in_a_batch_and_resumed(folder, way, monkeypatch):
    decoder = load(folder)
    common = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.1}
    samplings = [Sampling(**common, frequency_penalty=0.2, seed=1), Sampling(**common, share_penalty=2, seed=2)] * 2
    requests = [submit([n, 9, 4, 9] * 2, 40, each) for n, each in enumerate(samplings)]
    wanted = [ids(run(real_engine(decoder), each)[0]) for each in requests]

    def propose(proposer, tokens, max_tokens):  # two that will be accepted, and one that will not
        right = wanted[tokens[0]][len(tokens) - 8 :]
        return [*right[:2], *((token + 1) % VOCAB for token in right[2:3])][:max_tokens]

    monkeypatch.setattr("mainstay.engine.core.ngram_proposer.NgramProposer.propose", propose)
    requests[0].tokens = [*requests[0].tokens, *wanted[0][:11]]
    engine, preempted = real_engine(decoder, **way), []
    preempt = engine.scheduler.preempt
    monkeypatch.setattr(engine.scheduler, "preempt", lambda each: (preempted.append(each), preempt(each)))
    engine.receive(0, requests)
    events = drain(engine)
    got = [ids(event for event in events if getattr(event, "ticket", 0) == each.ticket) for each in requests]
    assert got == [wanted[0][11:], *wanted[1:]]
    assert (bool(preempted), engine.heartbeat.read().steps < 30) == ("pages" in way, "speculate" in way)


def test_both_frequency_penalties_at_once_fail_alone(folder):
    both = Sampling(frequency_penalty=1, share_penalty=1)
    [refused], served = run(real_engine(load(folder)), submit([1], 2, both), submit([1], 2))
    assert isinstance(refused, Failure)
    assert len(ids(served)) == 2
