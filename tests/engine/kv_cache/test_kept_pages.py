"""One engine is abandoned in the middle of its work, and another goes on from its memory."""

import random

import msgspec
import pytest

from mainstay.engine.core.resumption import ARRIVAL_SECONDS, ARRIVAL_TURNS
from mainstay.engine.kv_cache.record_ring import RecordRing
from mainstay.engine.protocol.messages import Sampling, Scope, Started
from tests.engine.fakes import ECHOING, PLAIN, FakeMemory, audit, expected, fake_engine, ids, run, submit

PAGES = 32
PAGE_TOKENS = 4


class Engines:
    """One engine after another, on the same memory."""

    def __init__(self, **options):
        self.memory = FakeMemory(PAGES, PAGE_TOKENS, options.get("layers", PLAIN))
        self.options = options
        self.now = 0.0
        self.replace()

    def replace(self):
        self.engine = fake_engine(PAGES, PAGE_TOKENS, memory=self.memory, clock=lambda: self.now, **self.options)
        self.engine.connect(0)

    def interrupt(self, *requests, steps):
        """Run for some steps, replace the engine, and return the requests as they would be resumed."""
        self.engine.receive(0, list(requests))
        events = [event for _ in range(steps) for event in self.engine.step().get(0, [])]
        running = self.engine.scheduler.running
        self.pages = {sequence.request.key: sequence.tables[0].pages for sequence in running}
        self.replace()
        return [resumed(request, events) for request in requests]

    def finish(self, request):
        """Return how many tokens it found in the cache. Its answer must be the right one."""
        [events] = run(self.engine, request)
        assert request.tokens[request.prompt_length :] + ids(events) == expected(request)
        return next(event.cached_tokens for event in events if isinstance(event, Started))


def resumed(request, events):
    own = [event for event in events if getattr(event, "ticket", None) == request.ticket]
    salts = next((event.salts for event in own if isinstance(event, Started)), {})
    return msgspec.structs.replace(request, tokens=request.tokens + ids(own), salts=salts)


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True}, {"speculate": 3}, {"prefix_caching": False}],
    ids=lambda options: "".join(options),
)
@pytest.mark.parametrize("steps", range(3, 9))
def test_a_resumed_request_computes_only_its_newest_token(options, steps):
    engines = Engines(**options)
    [request] = engines.interrupt(submit(range(10), 60, Sampling(seed=ECHOING)), steps=steps)
    assert engines.finish(request) == len(request.tokens) - 1 > 10


def test_a_prompt_goes_on_from_its_last_chunk():
    engines = Engines(step_tokens=7)
    [request] = engines.interrupt(submit(range(40), 5), steps=3)
    assert engines.finish(request) == 21


@pytest.mark.parametrize("lost", range(1, 9))
def test_tokens_that_never_reached_the_caller_cost_at_most_a_page(lost):
    engines = Engines()
    [request] = engines.interrupt(submit(range(10), 40), steps=12)
    del request.tokens[-lost:]
    assert 0 <= len(request.tokens) - 1 - engines.finish(request) < PAGE_TOKENS


def test_a_tail_is_not_reused_for_other_tokens():
    engines = Engines()
    [request] = engines.interrupt(submit(range(11), 40), steps=1)
    request.tokens[9] = 33
    request.prompt_length = len(request.tokens)
    assert engines.finish(request) == 9


def test_a_tail_is_its_owner_s_alone():
    engines = Engines()
    [request] = engines.interrupt(submit(range(11), 40), steps=1)
    assert (engines.finish(submit(request.tokens, 3)), engines.finish(request)) == (8, 11)


def test_the_prefix_cache_outlasts_several_heals_and_keeps_its_scopes():
    engines = Engines()
    engines.finish(submit(range(21), 1, scope=Scope(tenant=b"a")))
    engines.replace()
    engines.replace()
    assert [engines.finish(submit(range(21), 1, scope=Scope(tenant=tenant))) for tenant in (b"b", b"a")] == [0, 20]


def test_without_prefix_caching_nobody_else_finds_a_kept_page():
    engines = Engines(prefix_caching=False)
    [request] = engines.interrupt(submit(range(21), 9), steps=3)
    assert [engines.finish(each) for each in (submit(range(21), 1), request, request)] == [0, 22, 0]


def anonymous(prompt, tokens):
    request = submit(prompt, tokens)
    request.scope = Scope(own=request.key.to_bytes(8), anonymous=True)
    return request


def test_an_anonymous_conversation_is_continued_after_a_heal():
    engines, first = Engines(), anonymous(range(12), 6)
    engines.finish(first)
    engines.replace()
    assert engines.finish(anonymous([*range(12), 1, 1, 1, 1, 1, 1, 1], 1)) == 0
    assert engines.finish(anonymous([*range(12), *expected(first), 7], 1)) == 16


def test_a_resumed_turn_finds_its_pages_though_the_same_conversation_has_since_been_had_by_another():
    engines, first = Engines(), anonymous(range(12), 6)
    engines.finish(first)
    [turn] = engines.interrupt(anonymous([*range(12), *expected(first), *range(9)], 9), steps=3)
    engines.finish(anonymous(range(12), 6))
    assert engines.finish(turn) == len(turn.tokens) - 1


@pytest.mark.parametrize(("position", "found"), [(0, 0), (9, 8), (19, 16), (21, 21)])
def test_a_request_is_recomputed_from_its_first_damaged_token_or_page(logs, position, found):
    engines = Engines()
    hurt, whole = engines.interrupt(submit(range(21), 9), submit(range(30, 40), 9), steps=3)
    page, offset = divmod(position, PAGE_TOKENS)
    engines.memory.slots[engines.pages[hurt.key][page], offset] = 49
    assert (engines.finish(hurt), engines.finish(whole)) == (found, len(whole.tokens) - 1)


def test_no_page_that_may_have_been_computed_from_a_damaged_one_is_ever_reused(logs):
    engines = Engines(step_tokens=64)
    engines.finish(submit([*range(4), *range(20, 33)], 1))
    first, second = engines.interrupt(submit(range(13), 9), submit([*range(4), *range(40, 49)], 9), steps=2)
    engines.memory.slots[engines.pages[first.key][0], 0] = 49
    assert engines.finish(first) == 0
    assert [engines.finish(each) for each in (second, submit([*range(4), *range(20, 33)], 1))] == [4, 4]
    assert [line["event"] for line in logs] == ["A kept page of the KV cache is damaged"]


@pytest.mark.parametrize("route", ["recomputed unseen", "a good copy", "found, and another heal"])
def test_nor_is_it_where_a_good_page_has_come_to_stand_in_for_the_damaged_one(logs, route):
    engines = Engines(step_tokens=64)
    others = [submit(range(4), 9)] if route == "a good copy" else []
    victim = submit(range(13), 9)
    engines.engine.submit(0, victim)
    engines.engine.step()
    engines.interrupt(*others, steps=2)
    engines.memory.slots[engines.pages[victim.key][0], 0] = 49
    if route != "a good copy":
        engines.finish(submit(range(4 if route == "recomputed unseen" else 5), 1))
    if route == "found, and another heal":
        engines.replace()
    assert engines.finish(victim) <= 4


def test_identical_requests_each_find_their_whole_context():
    engines = Engines()
    twins = engines.interrupt(submit(range(4), 30), submit(range(4), 30), steps=11)
    engines.engine.receive(0, twins)
    assert [event.cached_tokens for event in engines.engine.step()[0] if isinstance(event, Started)] == [14, 14]


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_written_over_the_journal_the_answers_are_right(logs, seed):
    engines, rng = Engines(), random.Random(seed)
    requests = engines.interrupt(*(submit(rng.choices(range(50), k=9), 12) for _ in range(4)), steps=7)
    journal = engines.memory.journal
    size = rng.choice([16, 256, len(journal)])
    at = rng.randrange(0, min(2000, len(journal) - size + 1), 16)
    journal[at : at + size] = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), journal[-size:][::-1]])
    engines.replace()
    for request in requests:
        engines.finish(request)


def test_the_pages_of_a_request_that_comes_back_late_are_not_given_to_an_early_one():
    engines = Engines(step_tokens=128)
    [late] = engines.interrupt(submit([1] * 100, 9), steps=2)
    engines.engine.submit(0, submit([2] * 100, 9))
    engines.engine.step()
    assert not engines.engine.busy
    engines.engine.submit(0, msgspec.structs.replace(late, since=-1))
    assert [event.cached_tokens for event in engines.engine.step()[0] if isinstance(event, Started)] == [101]


def test_and_those_of_one_that_never_comes_back_are_soon_free():
    engines = Engines(step_tokens=128)
    engines.interrupt(submit([1] * 100, 9), steps=2)
    engines.engine.step()
    engines.now += ARRIVAL_SECONDS
    for _ in range(ARRIVAL_TURNS - 1):
        assert engines.engine.kv_cache.kept.pages.reserved
        engines.engine.step()
    audit(engines.engine)
    assert (engines.engine.kv_cache.pool.free, engines.finish(submit([1] * 100, 1))) == (PAGES, 96)


def test_the_least_recently_used_pages_still_go_first():
    engines = Engines()
    for token in (1, 2, 1):
        engines.finish(submit([token] * 49, 1))
    engines.replace()
    engines.finish(submit([3] * 77, 1))
    assert [engines.finish(submit([token] * 49, 1)) for token in (1, 2)] == [48, 0]


def test_a_ring_gives_back_its_latest_whole_records_and_goes_on_after_them():
    buffer = memoryview(bytearray(200))
    for number in range(50):
        ring = RecordRing(buffer)
        found = [int(record) for record in ring.recover()]
        assert found == list(range(number - len(found), number))
        assert len(found) >= min(number, 7)
        ring.append(b"%d" % number)
    ring.append(b"x" * 200)
    buffer[bytes(buffer).index(b"49\n")] = ord("5")
    assert RecordRing(buffer).recover()[-1] == b"48"
