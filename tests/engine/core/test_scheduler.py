"""The real scheduler and pool, against a fake model."""

import random
from collections import defaultdict
from itertools import count

import pytest

from mainstay.engine.kv_cache import layout
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.kv_cache.state_slots import StateSlots
from mainstay.engine.protocol.config import RestartState, Suspect
from mainstay.engine.protocol.messages import (
    ActiveRequests,
    Cancel,
    Failure,
    PromptScores,
    Sampling,
    Scope,
    Started,
    Token,
)
from tests.engine.fakes import (
    PLAIN,
    TOKEN_IDS,
    Layers,
    audit,
    drain,
    expected,
    fake_engine,
    ids,
    is_all_free,
    run,
    samples_of,
    submit,
)


def simulate(seed, hybrid=False):
    rng = random.Random(seed)
    layers = Layers.drawn(rng) if hybrid else PLAIN
    pages, page_tokens, budget, max_batch_size = (
        rng.randint(12, 40),
        rng.choice([1, 4, 8]),
        rng.randint(1, 40),
        rng.randint(1, 9),
    )

    def run_out_of_memory(rows):
        if rng.random() < 0.002 and sum(row.size for row in rows) > 1:
            raise MemoryError

    clock = count(0, 0.1).__next__  # a roll call every few steps
    engine = fake_engine(
        *(pages, page_tokens, budget, max_batch_size),
        clock=clock,
        overlap=seed % 2,
        speculate=rng.choice([0, 1, 5]),
        layers=layers,
        prefix_caching=seed % 5 > 0,
        grown_step_tokens=1 + (budget - 1) * rng.choice([1, 3]),  # a budget of 1 could not shrink if that failed
    )
    engine.connect(0)
    engine.runner.before_step = engine.runner.before_sample = run_out_of_memory
    room = max(tokens for tokens in range(81) if engine.kv_cache.most_pages(tokens) <= engine.kv_cache.pool.pages)
    prefixes = [rng.choices(range(TOKEN_IDS), k=rng.randint(0, room // 2)) for _ in range(3)]
    requests, cancelled, received = [], set(), defaultdict(list)
    late_samples, scores = [], defaultdict(list)
    while len(requests) < 30 or late_samples or engine.scheduler.running or engine.scheduler.waiting:
        while len(requests) < 30 and rng.random() < 0.4:
            prompt = rng.choice(prefixes) + rng.choices(range(TOKEN_IDS), k=rng.randint(1, room // 4))
            new_tokens = rng.choice([1, room - len(prompt), rng.randint(1, room - len(prompt))])
            requests.append(submit(prompt, new_tokens, Sampling(seed=rng.randrange(3)), stop_ids=frozenset({0})))
            requests[-1].since = len(requests) - rng.choice([0, 0, 0, 10])  # a resumed one is older than it looks
            requests[-1].group = rng.choice([0, 0, 1, 2])
            requests[-1].scope = Scope(b"", rng.randrange(len(prompt)), rng.choice([b"a", b"b"]), rng.random() < 0.5)
            requests[-1].score_prompt = rng.random() < 0.2
            first, *others = samples_of(requests[-1], rng.randint(2, 4)) if rng.random() < 0.2 else requests[-1:]
            engine.submit(0, first)
            late_samples += others
        while late_samples and rng.random() < 0.7:
            requests.append(late_samples.pop(0))
            engine.submit(0, requests[-1])
        if requests and rng.random() < 0.05:
            cancelled.add(ticket := rng.choice(requests).ticket)
            engine.receive(0, [Cancel(ticket)])
        for event in engine.step().get(0, []):
            assert not (isinstance(event, ActiveRequests) and event.starved)
            if isinstance(event, Token):
                assert event.ticket not in cancelled
                received[event.ticket].append(event)
            elif isinstance(event, PromptScores):
                scores[event.ticket].append(event.logprobs)
        audit(engine)
        assert engine.busy or not (engine.scheduler.running or engine.scheduler.waiting)
    for rows in engine.runner.steps:
        assert sum(row.size for row in rows) <= (3 * budget if len(rows) == 1 else budget)
        assert len(rows) <= max_batch_size
    assert is_all_free(engine)
    for request in requests:
        tokens, wanted = received[request.ticket], expected(request)
        assert ids(tokens) == (wanted[: len(tokens)] if request.ticket in cancelled else wanted)
        assert [token.position for token in tokens] == [request.prompt_length + at for at in range(len(tokens))]
        assert [token.last for token in tokens] == [at == len(wanted) - 1 for at in range(len(tokens))]
        if tokens and request.score_prompt and request.prompt_length > 1:
            assert scores[request.ticket] == [[-token for token in request.tokens[1:]]]


def simulate_all(seeds, hybrid=False):
    for seed in seeds:
        try:
            simulate(seed, hybrid)
        except Exception as error:
            error.add_note(f"replay with --seed {seed}")
            raise


def test_pages_are_conserved_and_each_request_ends_once(seeds):
    simulate_all(seeds)


def test_the_same_holds_with_windows_and_recurrent_states(seeds):
    simulate_all(seeds[: len(seeds) // 10 + 1], hybrid=True)


def test_a_window_that_is_freed_a_page_too_soon_is_caught(monkeypatch):
    window_pages = layout.window_pages
    monkeypatch.setattr(layout, "window_pages", lambda window, size: window and max(window_pages(window, size) - 1, 1))
    with pytest.raises((AssertionError, KeyError), match="replay with --seed"):
        simulate_all(range(60), hybrid=True)


def test_a_state_that_leaves_out_the_accepted_drafts_is_caught(monkeypatch):
    on_written = StateSlots.on_written

    def without_drafts(states, sequence, end, checksums):
        on_written(states, sequence, min(end, len(sequence.tokens)), checksums)

    monkeypatch.setattr(StateSlots, "on_written", without_drafts)
    with pytest.raises(AssertionError, match=r"^assert \[.*\] == \["):
        simulate_all(range(60), hybrid=True)


def test_the_audit_notices_a_leak(monkeypatch):
    release = PagePool.release
    monkeypatch.setattr(PagePool, "release", lambda pool, pages: release(pool, pages[1:]))
    with pytest.raises(AssertionError):
        simulate(0)


@pytest.fixture
def engine():
    engine = fake_engine()
    engine.connect(0)
    return engine


def test_a_long_prompt_does_not_stall_running_streams(engine):
    stream = submit([1], 30)
    engine.submit(0, stream)
    engine.step()
    engine.submit(0, submit([2] * 90, 1))
    drain(engine)
    assert [[row.size for row in rows] for rows in engine.runner.steps[1:7]] == [[1, 15]] * 6


def test_a_page_is_reused_only_after_the_same_tokens(engine):
    def cached(prompt):
        return next(event.cached_tokens for event in run(engine, submit(prompt, 1))[0] if isinstance(event, Started))

    a, b, c = [1] * 4, [2] * 4, [3] * 4
    assert [cached(each) for each in ([*a, *b, 9], [*a, *b, 8], [*c, *b, 9], [*a, *c, 9], a + b)] == [0, 8, 0, 4, 4]


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(overlap):
    engine, requests = fake_engine(overlap=overlap), [submit([7] * 40 + [n], 1) for n in range(4)]
    engine.connect(0)
    assert [ids(events) for events in run(engine, *requests)] == [expected(each) for each in requests]
    assert sum(row.size for rows in engine.runner.steps for row in rows) == 40 + 4


def test_a_client_that_leaves_gives_back_its_pages(engine):
    engine.receive(0, [submit([n] * 40, 30) for n in range(5)])
    engine.step()
    engine.disconnect(0)
    assert engine.step() == {}
    assert (engine.busy, engine.kv_cache.pool.free) == (False, 32)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (submit([40, -7], 5), "token ids must be"),
        (submit([TOKEN_IDS], 5), "token ids must be"),
        (submit([], 5), "nothing to generate from"),
        (submit([1], 0), "nothing to generate"),
        (submit([1] * 100, 29), "129 tokens cannot fit a KV pool of 128"),
    ],
)
def test_what_slips_past_validation_fails_alone(engine, bad, message):
    good = submit([1, 2], 5)
    [failure], events = run(engine, bad, good)
    assert isinstance(failure, Failure)
    assert message in failure.message
    assert ids(events) == expected(good)


def test_with_overlap_a_step_is_launched_before_the_one_before_has_landed():
    engine, request, known = fake_engine(overlap=True), submit([1, 2], 4), []
    engine.connect(0)
    engine.runner.before_step = lambda rows: known.append((rows[0].end, len(rows[0].sequence.tokens)))
    assert ids(run(engine, request)[0]) == expected(request)
    assert known == [(2, 2), (3, 2), (4, 3), (5, 4)]


def test_a_request_that_is_preempted_in_flight_keeps_its_token():
    """Or it would fit again at once, and be computed and preempted over and over."""
    engine, requests = fake_engine(pages=6, overlap=True), [submit([1] * 9, 12), submit([2] * 12, 9)]
    engine.connect(0)
    assert [ids(events) for events in run(engine, *requests)] == [expected(each) for each in requests]
    sampled = [row.end for rows in engine.runner.steps for row in rows if row.sequence.tokens[0] == 2 and row.end >= 12]
    assert sampled == sorted(set(sampled))


def test_the_board_names_the_members_of_both_steps_in_flight():
    engine, ending, coming = fake_engine(overlap=True), submit([1], 1), submit([2], 5)
    engine.connect(0)
    engine.submit(0, ending)
    engine.step()
    engine.submit(0, coming)
    seen = []
    engine.runner.before_step = engine.runner.before_sample = lambda rows: seen.append(engine.heartbeat.members())
    engine.step()
    assert [[each.key for each in members] for members in seen] == [[ending.key, coming.key], [coming.key]]
    assert (engine.heartbeat.read().steps, engine.heartbeat.read().members) == (1, 1)


@pytest.mark.parametrize("overlap", [False, True])
def test_suspects_of_one_failure_go_on_together(overlap):
    requests = [submit([token], 5) for token in range(6)]
    suspects = {request.key: Suspect(request.fingerprint, 2) for request in requests[1:]}
    engine = fake_engine(restart_state=RestartState(suspects=suspects), overlap=overlap)
    engine.connect(0)
    assert [ids(events) for events in run(engine, *requests)] == list(map(expected, requests))
    assert [len(rows) for rows in engine.runner.steps] == [6] * 5
    assert sorted(engine.heartbeat.cleared()) == list(suspects)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_cohort_runs_by_halves_until_past_the_point_and_takes_turns_with_the_rest(overlap):
    other, *cohort = requests = [submit([token], 20) for token in range(13)]
    other.computed = 1  # as one that is resumed
    suspects = {request.key: Suspect(request.fingerprint, 1, cohort=1) for request in cohort}
    engine = fake_engine(restart_state=RestartState(suspects=suspects), overlap=overlap)
    published = []
    engine.runner.before_step = lambda rows: published.append(engine.heartbeat.members())
    engine.connect(0)
    assert [ids(events) for events in run(engine, *requests)] == list(map(expected, requests))
    trials = [members for members in published if any(each.suspect_key for each in members)]
    assert [len(members) for members in trials] == [6, 3, 1, 1, 1]
    assert [each.suspect_key for members in trials for each in members] == list(suspects)
    steps = [[row.sequence.request.key for row in rows] for rows in engine.runner.steps]
    assert [other.key in step for step in steps[:10]] == [True, False] * 5
    assert len(steps[10]) == 13
