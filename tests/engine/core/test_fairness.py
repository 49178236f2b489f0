"""No request starves another of the step's budget, of rows or of pages."""

from itertools import count

import pytest

from mainstay.engine.core import token_budget
from mainstay.engine.protocol.messages import ActiveRequests, Token
from tests.engine.fakes import audit, drain, expected, fake_engine, ids, submit


@pytest.fixture(params=[False, True], ids=["plain", "overlapped"])
def make(request):
    def engine(**sizes):
        made = fake_engine(**{"pages": 2000} | sizes, overlap=request.param, clock=count().__next__)
        made.connect(0)
        return made

    return engine


def steps_to_finish(engine, request, beside=lambda: None):
    engine.submit(0, request)
    tokens, before = [], len(engine.runner.steps)
    while not (tokens and tokens[-1].last):
        assert len(engine.runner.steps) < before + 2000
        beside()
        events = engine.step().get(0, [])
        assert not any(each.starved for each in events if isinstance(each, ActiveRequests))
        tokens += [each for each in events if isinstance(each, Token) and each.ticket == request.ticket]
        audit(engine)
    assert ids(tokens) == expected(request)
    return len(engine.runner.steps) - before


@pytest.mark.parametrize(
    ("gaps", "sizes"),
    [
        ([1, 1, 5], [1, 1, 5]),
        ([1, 1, 100, 1, 3], [1, 1, 10, 1, 3]),
        ([100, 40, 20], [8, 0, 8]),
        ([20, 18, 11], [16, 0, 0]),
        ([10, 10, 0, 1], [10, 5, 0, 1]),
        ([1] * 17, [1] * 16 + [0]),
    ],
)
def test_shares_of_a_budget_of_16(gaps, sizes):
    assert token_budget.share(gaps, len(gaps), 16) == sizes


@pytest.mark.parametrize("long_prompts", [1, 5])
@pytest.mark.parametrize(("prompt_tokens", "new_tokens", "most_steps"), [(1, 1, 2), (5, 20, 21), (80, 1, 11)])
def test_a_short_request_overtakes_long_prompts(make, long_prompts, prompt_tokens, new_tokens, most_steps):
    engine = make()
    engine.receive(0, [submit([n] * 1000, 1) for n in range(long_prompts)])
    engine.step()
    assert steps_to_finish(engine, submit([9] * prompt_tokens, new_tokens)) <= most_steps


def test_a_cached_prompt_counts_as_short(make):
    engine = make()
    steps_to_finish(engine, submit([9] * 900, 1))
    engine.submit(0, submit([1] * 1000, 1))
    assert steps_to_finish(engine, submit([9] * 902, 1)) <= 2


def test_a_long_prompt_keeps_half_of_each_step_among_any_number_of_short_ones(make):
    engine = make()
    assert (
        steps_to_finish(engine, submit([1] * 800, 1), lambda: engine.receive(0, [submit([2] * 3, 4) for _ in "abcd"]))
        <= 101
    )


@pytest.mark.parametrize("sizes", [{"max_batch_size": 8}, {"pages": 40}, {"step_tokens": 4}], ids=str)
@pytest.mark.parametrize("beside_a_long_prompt", [False, True])
def test_one_call_s_many_answers_leave_room_for_another_and_all_end(make, sizes, beside_a_long_prompt):
    engine, answers = make(**sizes), [submit([n % 40] * 3, 30, group=7) for n in range(64)]
    engine.receive(0, answers)
    for _ in range(12):
        engine.step()
    if beside_a_long_prompt:
        engine.submit(0, submit([41] * 100, 1))
    assert steps_to_finish(engine, submit([42] * 2, 1)) <= 4
    drain(engine)
    assert engine.heartbeat.read().finished == 65 + beside_a_long_prompt


def test_a_call_s_last_answer_is_served_though_other_calls_never_cease(make):
    engine = make(max_batch_size=2)
    engine.receive(0, [submit([1], 5, group=7) for _ in range(5)])
    later = count(1)
    last = submit([1], 5, group=7)
    assert steps_to_finish(engine, last, lambda: engine.submit(0, submit([2], 5, since=next(later)))) <= 6 * 7


def test_short_requests_pass_a_prompt_that_waits_for_pages_and_do_not_keep_it_waiting(make):
    engine = make(pages=100)
    engine.submit(0, submit([1] * 60, 200))
    large, waits = submit([2] * 360, 1), []

    def short_ones():
        if not waits:
            waits.append(steps_to_finish(engine, submit([3] * 3, 20)))
        engine.submit(0, submit([4] * 3, 300))

    for _ in range(10):
        engine.step()
    assert steps_to_finish(engine, large, short_ones) <= 200 + 360 // 8
    assert waits[0] <= 22


def test_a_prompt_that_fills_the_pool_lends_the_pages_that_it_has_yet_to_compute(make):
    engine = make(pages=250)
    whole = submit([1] * 998, 2)
    engine.submit(0, whole)
    engine.step()
    assert steps_to_finish(engine, submit([2] * 12, 5)) <= 8
    outlasting = submit([3] * 12, 400)
    engine.submit(0, outlasting)
    events = drain(engine)
    for request in (whole, outlasting):
        assert ids(each for each in events if getattr(each, "ticket", None) == request.ticket) == expected(request)
