"""When the watchdog trusts the kept memory, how it finds poison among many, and its spare engine. On the fake clock."""

import pytest

from mainstay.container.watchdog.policy import MAX_RESUMPTION_SECONDS
from mainstay.handler.errors import GenerationFailed
from tests.container.watchdog.test_policy import (
    incidents,
    kill_from_outside,
    poisoned,
    seconds_to_notice_a_hang,
    started,
)
from tests.engine.fakes import NAN, expected, ids, submit
from tests.healing import world as worlds

pytestmark = pytest.mark.usefixtures("logs")


def stream(world, tokens=5):
    caller = world.call(submit(range(30), 100))
    world.run(until=lambda: len(caller.received) >= tokens)
    return caller


def finish(world, caller):
    """Return whether the last heal kept the cache, and the tokens that the caller had recomputed."""
    world.settle()
    world.run(until=lambda: not world.watchdog.incidents.resuming)
    assert ids(caller.received) == expected(caller.request)
    return "kv_cache" in incidents(world)[-1].kept, caller.entry.recomputed_tokens


@pytest.mark.parametrize(("fault", "pause_seconds"), [("crash", 0.5), ("freeze", 3.5)])
def test_a_heal_recomputes_nothing_and_its_incident_gives_the_pause(logs, fault, pause_seconds):
    world = started()
    caller = stream(world)
    getattr(world.engine, fault)()
    assert finish(world, caller) == (True, 0)
    [line] = [line for line in logs if line["event"] == "Incident"]
    assert (line["kept_tokens"], line["recomputed_tokens"]) == (34, 0)
    assert line["longest_pause_ms"] / 1000 == pytest.approx(pause_seconds, abs=0.3)


def device_fault(world):
    world.engine.heartbeat.set(device_fault=True)
    world.engine.crash()


def out_of_memory(world):
    world.killed_for_memory += 1
    world.engine.killed_or_stopped = True
    world.engine.crash()


def twice(world):
    world.on_engine = lambda engine: world.watchdog.engines_started == 1 and engine.crash()
    world.engine.crash()


def after_nan(world):
    world.memory.slots.update(dict.fromkeys(world.memory.slots, NAN))
    world.run(until=lambda: len(world.callers[0].received) == 6)
    world.engine.crash()


@pytest.mark.parametrize("spare", [False, True])
@pytest.mark.parametrize("fault", [device_fault, out_of_memory, twice, after_nan])
def test_the_cold_path_is_taken_when_the_memory_may_be_the_cause(logs, fault, spare):
    world = started(spare_engine=spare)
    world.run(1)
    caller = stream(world)
    fault(world)
    lost = 29 + len(caller.received)
    assert finish(world, caller) == (False, lost)
    assert (incidents(world)[-1].recomputed_tokens, incidents(world)[-1].kept_tokens) == (lost, 0)
    assert [line["event"] for line in logs].count("Dropping the kept memory") == 1
    caller = stream(world, tokens=40)
    world.engine.crash()
    assert finish(world, caller) == (True, 0)


def test_a_nan_of_long_ago_is_no_reason():
    world = started()
    caller = stream(world)
    world.memory.slots.update(dict.fromkeys(world.memory.slots, NAN))
    world.run(until=lambda: len(caller.received) == 50)
    world.engine.crash()
    assert finish(world, caller) == (True, 0)


def test_nor_is_a_kill_for_memory_of_long_ago():
    world = started()
    world.killed_for_memory += 1
    world.run(60)
    caller = stream(world)
    kill_from_outside(world.engine)
    assert finish(world, caller) == (True, 0)


def test_a_prompt_that_is_cut_short_on_the_cold_path_counts_only_what_had_been_computed():
    world = started()
    caller = world.call(submit([1] * 100, 5))
    world.on_step = lambda rows: rows[0].start == 48 and not incidents(world) and device_fault(world)
    assert finish(world, caller) == (False, 48)
    assert incidents(world)[0].longest_pause_ms == 0


def test_an_incident_is_not_held_back_for_ever_by_a_request_that_waits(logs):
    world = started()
    stream(world)
    world.on_engine = lambda engine: setattr(world, "on_stepped", lambda _: engine.heartbeat.set(resumed=False))
    world.engine.crash()
    world.run(MAX_RESUMPTION_SECONDS - 1)
    assert "Incident" not in [line["event"] for line in logs]
    world.run(5)
    assert "Incident" in [line["event"] for line in logs]


@pytest.fixture
def crowd(monkeypatch):
    monkeypatch.setattr(worlds, "ROWS", 129)
    monkeypatch.setattr(worlds, "CAPACITY", worlds.Capacity("cpu", "cpu", "float32", "fake", 4, 2000, 256, 159, 160))
    return started(token_seconds=0.0002)


@pytest.mark.parametrize("place", [0, 1, 77, 128])
@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_poison_among_128_bystanders_is_found_by_halving_on_kept_pages(crowd, place, fault):
    requests = [submit([number % 50, number // 50], 30) for number in range(129)]
    steps, pings = [], []

    def step(rows):
        steps.append(len(rows))
        if any(row.sequence.request.key == requests[place].key and row.end == 8 for row in rows):
            getattr(crowd.engine, fault)()

    crowd.on_step = step
    crowd.on_engine = lambda engine: pings.append(crowd.watchdog.healthy())
    bystanders = [crowd.call(request) for request in requests]
    guilty = bystanders.pop(place)
    crowd.settle()
    assert isinstance(guilty.error, GenerationFailed)
    assert all(ids(caller.received) == expected(caller.request) for caller in bystanders)
    assert sum(caller.entry.recomputed_tokens for caller in bystanders) == 0
    assert 4 <= len(pings) <= 10
    assert all(pings)
    assert steps.count(1) <= 20


def keep_calling(world, seconds, every, first_token):
    """Each caller sends a request of its own, and leaves at SageMaker's limit."""

    def call(number):
        world.after(58, world.call(submit([first_token, number % 50, number // 50 % 50], 5)).leave)

    for number in range(int(seconds / every)):
        world.after(number * every, lambda number=number: call(number))


@pytest.mark.parametrize(("fault", "every"), [("freeze", 2), ("crash", 0.5)])
def test_an_engine_that_every_request_breaks_ends_the_server_however_they_keep_coming(fault, every):
    world = started()
    poisoned(world, fault, lambda request: request.key)
    keep_calling(world, 700, every, first_token=1)
    world.run(700)
    assert world.watchdog.state == "failed"


def test_streams_go_on_and_poison_is_blamed_while_more_keeps_coming():
    world = started()
    streams = [world.call(submit([token], 20)) for token in range(4)]
    world.run(until=lambda: all(caller.received for caller in streams))
    poisoned(world, "freeze", lambda request: request.tokens[0] == 49)
    keep_calling(world, 200, every=3, first_token=49)
    world.run(200)
    assert all(ids(caller.received) == expected(caller.request) for caller in streams)
    assert sum(isinstance(caller.error, GenerationFailed) for caller in world.callers) >= 5


def test_in_a_crowd_that_is_all_poison_the_first_is_soon_blamed(crowd):
    poisoned(crowd, "crash", lambda request: request.key)
    callers = [crowd.call(submit([number % 50, number // 50], 5)) for number in range(128)]
    crowd.run(until=lambda: any(caller.error for caller in callers))
    assert crowd.watchdog.engines_started <= 13


def test_a_device_fault_that_a_suspect_explains_keeps_the_pages():
    world = started()
    caller = stream(world)
    poisoned(world, "crash", lambda request: request.tokens == [7] and not device_fault(world))
    world.call(submit([7], 5))
    finish(world, caller)
    assert ["kv_cache" in incident.kept for incident in incidents(world)] == [False, True, True, True]


def with_spare(**options):
    world = started(spare_engine=True, **options)
    world.run(until=lambda: world.watchdog.spare.ready)
    return world


def test_a_spare_takes_over_at_once_and_gets_a_successor():
    world = with_spare(engine_seconds=20)
    for _ in range(2):
        spare, caller = world.spare, stream(world)
        world.engine.crash()
        assert finish(world, caller) == (True, 0)
        assert (world.engine, "spare" in incidents(world)[-1].kept) == (spare, True)
        assert incidents(world)[-1].longest_pause_ms < 500
        world.run(until=lambda: world.watchdog.spare.ready)


def test_a_spare_that_is_still_starting_is_a_head_start():
    world = started(spare_engine=True, engine_seconds=20)
    world.run(15)
    world.engine.crash()
    world.settle()
    assert incidents(world)[0].recover_ms / 1000 == pytest.approx(5, abs=0.5)


def test_a_ready_spare_shortens_the_hang_timeout():
    assert 2.5 < seconds_to_notice_a_hang(with_spare(engine_seconds=60)) < 3


def test_but_not_the_wait_for_a_large_engine_to_end():
    world = with_spare(engine_seconds=60)
    world.engine.unkillable = True
    world.engine.freeze()
    world.run(100)
    assert world.watchdog.state == "healing"


def test_a_spare_needs_no_standby_to_take_over():
    world = with_spare(standby_seconds=30)
    world.standby.crash()
    world.run(1)
    world.engine.crash()
    world.run(1, until=lambda: world.ready)


@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_a_spare_that_fails_is_replaced_and_the_engine_goes_on(fault):
    world = with_spare()
    first = world.spare
    getattr(first, fault)()
    world.run(5)
    [incident] = world.watchdog.incidents.latest
    assert (incident.process, incident.pid, incident.recover_ms > 0) == ("spare", first.pid, True)
    assert (world.watchdog.spare.ready, world.watchdog.engines_started) == (True, 1)


def test_spares_that_keep_failing_are_given_up_and_the_server_is_not():
    world = started(spare_engine=True)
    for _ in range(600):
        if world.spare:
            world.spare.crash()
        world.run(0.1)
    assert (world.watchdog.incidents.process_counts["spare"], world.watchdog.healthy()) == (5, True)


def test_a_spare_that_cannot_be_killed_ends_the_server_when_its_memory_is_needed(logs):
    world = with_spare()
    world.spare.unkillable = True
    device_fault(world)
    world.run(20)
    assert world.watchdog.state == "failed"
    assert "the spare engine" in logs[-1]["event"]
