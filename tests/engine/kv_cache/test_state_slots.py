"""Where snapshots are taken, and who can start from them. The fake model's answers depend on what the slots hold."""

import pytest

from mainstay.engine.protocol.messages import Sampling, Scope
from tests.engine.fakes import ECHOING, NAN, Layers, expected, fake_engine, ids, is_all_free, run, submit
from tests.engine.kv_cache.test_kept_pages import PAGE_TOKENS, Engines

STATES = Layers(state_slots=16)
SHARED = list(range(22))


def computed_tokens(engine):
    return sum(row.size for rows in engine.runner.steps for row in rows)


@pytest.fixture(params=[False, True], ids=["plain", "overlapped"])
def engines(request):
    return Engines(layers=STATES, overlap=request.param, step_tokens=64)


def test_a_repeated_prompt_starts_from_its_last_page(engines):
    assert [engines.finish(submit(range(30), 20)) for _ in range(2)] == [0, 28]


def test_the_next_turn_starts_from_the_end_of_the_answer(engines):
    first = submit(range(30), 20)
    engines.finish(first)
    assert engines.finish(submit([*first.tokens, *expected(first), 1, 2], 3)) == 48


def test_a_turn_whose_template_drops_the_end_of_the_last_prompt_starts_just_before_that(engines):
    engines.finish(submit(range(30), 60))
    assert engines.finish(submit([*range(25), *[7] * 20], 3)) == 20


def test_a_common_prefix_is_found_from_the_third_request_on(engines):
    assert [engines.finish(submit(SHARED + [own] * 20, 3)) for own in (30, 31, 32, 33)] == [0, 0, 20, 20]


def test_a_system_message_is_found_from_the_second_on_and_only_by_its_tenant(engines):
    def found(tenant, user):
        return engines.finish(submit(SHARED + [30] * 20, 3, scope=Scope(tenant, len(SHARED), user)))

    assert [found(b"a", b"1"), found(b"a", b"2"), found(b"b", b"1"), found(b"a", b"1")] == [0, 20, 0, 40]


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_arrive_together_compute_their_common_prefix_at_most_twice(overlap):
    engine = fake_engine(pages=200, overlap=overlap, layers=Layers(state_slots=40))
    engine.connect(0)
    requests = [submit([7] * 40 + [own] * 20, 1) for own in range(6)]
    assert [ids(events) for events in run(engine, *requests)] == list(map(expected, requests))
    assert computed_tokens(engine) <= 2 * 40 + 6 * 20


def test_a_long_answer_does_not_push_other_snapshots_out():
    engines = Engines(layers=Layers(state_slots=10))
    engines.finish(submit([1] * 9, 1))
    engines.finish(submit([2] * 9, 100))
    assert engines.finish(submit([1] * 9, 1)) == 8


def test_without_prefix_caching_nobody_finds_a_snapshot():
    engines = Engines(layers=STATES, prefix_caching=False)
    request = submit(range(30), 9)
    assert [engines.finish(each) for each in (request, request, submit(range(30), 9))] == [0, 0, 0]


def test_only_as_many_run_as_have_slots():
    engine = fake_engine(layers=Layers(state_slots=7), overlap=True)
    engine.connect(0)
    requests = [submit([own], 9) for own in range(5)]
    assert [ids(events) for events in run(engine, *requests)] == list(map(expected, requests))
    assert max(map(len, engine.runner.steps)) == 2


def test_a_preempted_request_goes_on_from_its_last_snapshot(engines):
    engine, request = engines.engine, submit(range(10), 30)
    engine.submit(0, request)
    events = [event for _ in range(13) for event in engine.step().get(0, [])]
    engine.scheduler.preempt(engine.scheduler.running[0])
    while engine.scheduler.waiting or engine.scheduler.running:
        events += engine.step().get(0, [])
    assert (ids(events), computed_tokens(engine)) == (expected(request), 39 + 2)


@pytest.mark.parametrize("stage", ["before_step", "before_sample"])
def test_a_step_that_runs_out_of_memory_is_retried_from_the_same_state(engines, logs, stage):
    engine, requests = engines.engine, [submit([own] * 3, 12) for own in range(4)]

    def once(rows):
        if len(engine.runner.steps) == 5:
            raise MemoryError

    setattr(engine.runner, stage, once)
    assert [ids(events) for events in run(engine, *requests)] == list(map(expected, requests))
    assert computed_tokens(engine) == 4 * 14 + 4  # only that step's tokens twice


def test_nan_in_a_snapshot_costs_one_retry_and_spoils_nobody_after(engines, logs):
    engines.finish(submit(range(30), 1))
    engines.memory.states.update(dict.fromkeys(engines.memory.states, NAN))
    assert [engines.finish(submit(range(30), 5)) for _ in range(2)] == [28, 28]
    assert [line["event"] for line in logs] == ["Logits are not finite"]
    assert is_all_free(engines.engine)


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True}, {"speculate": 3}, {"prefix_caching": False}],
    ids=lambda options: "".join(options),
)
@pytest.mark.parametrize("lost", [0, 1])
def test_a_heal_redoes_less_than_a_page(options, lost):
    for steps in range(5, 10):
        engines = Engines(layers=STATES, **options)
        [request] = engines.interrupt(submit(range(10), 60, Sampling(seed=ECHOING)), steps=steps)
        del request.tokens[len(request.tokens) - lost :]
        assert engines.finish(request) == (len(request.tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS


def test_a_prompt_goes_on_from_the_last_page_of_its_last_chunk():
    engines = Engines(layers=STATES, step_tokens=7)
    [request] = engines.interrupt(submit(range(45), 5), steps=3)
    assert engines.finish(request) == 20


def test_no_snapshot_after_a_damaged_page_is_ever_reused(logs):
    engines = Engines(layers=STATES)
    [request] = engines.interrupt(submit(range(21), 19), steps=9)
    engines.memory.slots[engines.pages[request.key][0], 0] = 49
    assert engines.finish(request) == 0


def test_a_damaged_snapshot_costs_only_its_own_request(logs):
    engines = Engines(layers=STATES, step_tokens=64)
    requests = [submit(range(21), 19), submit(range(25, 46), 19)]
    engines.engine.receive(0, requests)
    engines.engine.step()
    engines.memory.states[engines.engine.scheduler.running[0].state.snapshot] = 49
    engines.replace()
    assert [engines.finish(request) for request in requests] == [0, 20]
    assert [line["event"] for line in logs] == ["A kept snapshot of a recurrent state is damaged"]
