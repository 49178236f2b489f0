"""The watchdog's decisions one at a time, on the fake clock."""

import pytest

from mainstay.container.watchdog.quarantine import REMEMBER_SECONDS
from mainstay.handler.errors import GenerationFailed, Incomplete
from tests.engine.fakes import expected, ids, submit
from tests.healing.world import World

pytestmark = pytest.mark.usefixtures("logs")


def started(**options):
    world = World(**options)
    world.settle()
    return world


def incidents(world):
    return [incident for incident in world.watchdog.incidents.latest if incident.process == "engine"]


def seconds_to_notice_a_hang(world):
    world.engine.freeze()
    began = world.now
    world.run(until=lambda: incidents(world))
    assert incidents(world)[0].cause == "hang"
    return world.now - began


def test_the_hang_timeout_grows_with_what_a_restart_costs():
    assert 2.5 < seconds_to_notice_a_hang(started()) < 3
    assert 32 < seconds_to_notice_a_hang(started(engine_seconds=60)) < 33
    assert 12 < seconds_to_notice_a_hang(started(standby=False, standby_seconds=20)) < 13


def test_but_not_with_the_compiling_that_only_the_first_engine_does():
    world = World(engine_seconds=60)
    world.on_engine = lambda engine: engine.heartbeat.set(once_ms=50_000)
    world.settle()
    assert seconds_to_notice_a_hang(world) == pytest.approx(2.5 + 10 / 2, abs=0.3)


def test_the_imports_of_a_standby_s_head_start_count_toward_its_replacement_s_timeout():
    world = World(standby_seconds=0.2)
    world.run(until=lambda: world.standby)
    world.standby.heartbeat.set(head_start_ms=9_800)
    world.settle()
    world.standby_seconds = 10
    world.standby.crash()
    world.run(12)
    assert world.watchdog.standby_ready
    assert [incident.cause for incident in world.watchdog.incidents.latest] == ["crash"]


def test_the_hang_timeout_follows_the_size_of_the_step():
    def notice(prompt_tokens):
        world = started(token_seconds=0.1)  # 1.1 s for one token, 2.6 s for a full step
        world.call(submit([1] * 40, 5))
        world.settle()
        world.call(submit([2] * prompt_tokens, 5))
        world.on_step = lambda rows: world.engine.freeze()
        world.run(until=lambda: incidents(world))
        return incidents(world)[0].detect_ms / 1000

    assert notice(1) == pytest.approx(5 * 1.1, abs=0.3)
    assert notice(16) == pytest.approx(5 * 2.6, abs=0.3)


def test_a_machine_that_grows_a_hundred_times_slower_is_no_hang():
    world = started(token_seconds=0.02)

    def slow_down(rows):
        world.token_seconds = min(world.token_seconds * 1.3, 2)

    world.on_step = slow_down
    caller = world.call(submit([1], 60))
    world.settle()
    assert (ids(caller.received), incidents(world)) == (expected(caller.request), [])


def test_a_pause_is_no_hang_and_does_not_lengthen_the_hang_timeout():
    world = started()
    world.call(submit([1], 1))
    world.on_step = lambda rows: world.pause(3600)
    world.run(7200, until=lambda: world.callers[0].done)
    world.run(1)
    assert incidents(world) == []
    world.call(submit([1], 1))
    world.on_step = lambda rows: world.engine.freeze()
    world.run(4, until=lambda: incidents(world))


def test_an_idle_engine_is_probed_and_a_busy_one_is_not():
    world = started(token_seconds=0.05)
    world.run(100)
    assert world.probes == 3
    world.call(submit([1], 150))
    world.settle()
    assert (world.probes, incidents(world)) == (3, [])


def wedge(world):
    world.engine.faulted = True
    world.engine.core.scheduler.schedule = list


def test_a_loop_that_turns_but_serves_nobody_is_found_before_a_caller_comes():
    world = started()
    wedge(world)
    world.run(40)
    assert [(incident.cause, incident.recover_ms is not None) for incident in incidents(world)] == [("probe", True)]


def test_and_in_time_for_a_caller_who_comes_first():
    world = started()
    wedge(world)
    caller = world.call(submit([1], 5))
    world.run(6, until=lambda: caller.done)
    assert ids(caller.received) == expected(caller.request)


def test_an_engine_that_cannot_be_killed_ends_the_server(logs):
    world = started()
    world.engine.unkillable = True
    world.engine.freeze()
    world.run(20)
    assert (world.watchdog.state, world.watchdog.healthy(), world.watchdog.engines_started) == ("failed", False, 1)
    assert "after SIGKILL" in logs[-1]["event"]


def test_repeated_failures_back_off_and_then_give_up():
    world, starts = started(), []
    world.on_engine = lambda engine: (starts.append((world.now, world.watchdog.healthy())), engine.crash())
    world.engine.crash()
    world.run(60)
    assert world.watchdog.state == "failed"
    assert [healthy for _, healthy in starts] == [True, True, False, False]
    assert [round(time - starts[0][0]) for time, _ in starts] == [0, 0, 1, 3]


@pytest.mark.parametrize("between", ["a request", "a quiet minute"])
def test_failures_with_service_between_them_never_add_up(between):
    world = started()
    for _ in range(12):
        world.engine.crash()
        if between == "a request":
            world.call(submit([1], 2))
        world.settle()
        world.run(0 if between == "a request" else 61)
    assert (world.watchdog.state, world.watchdog.engines_started) == ("ready", 13)


def test_ping_is_good_during_a_heal_for_twice_the_first_start():
    world = World(standby_seconds=5, engine_seconds=5)
    world.run(9)
    assert not world.watchdog.healthy()
    world.settle()
    world.engine_seconds = 24
    world.engine.crash()
    world.run(19)
    assert (world.watchdog.state, world.watchdog.healthy()) == ("healing", True)
    world.run(3)
    assert (world.watchdog.state, world.watchdog.healthy()) == ("healing", False)
    world.settle()
    assert world.watchdog.healthy()


def poisoned(world, fault, is_poison):
    world.on_step = lambda rows: any(is_poison(row.sequence.request) for row in rows) and getattr(world.engine, fault)()


@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_poison_fails_alone_and_its_repeats_are_refused_for_a_while(fault):
    world = started()
    bad = submit([7] * 3, 5)
    poisoned(world, fault, lambda request: request.fingerprint == bad.fingerprint)
    before, guilty, after = (world.call(request) for request in (submit([1], 30), bad, submit([2], 30)))
    world.settle()
    assert isinstance(guilty.error, GenerationFailed)
    assert [ids(before.received), ids(after.received)] == [expected(before.request), expected(after.request)]
    assert [incident.blamed for incident in incidents(world)] == [[], [], [], [f"{bad.key:016x}"]]

    def repeat():
        caller = world.call(again(bad))
        world.settle()
        return caller

    assert isinstance(repeat().error, GenerationFailed)
    assert len(incidents(world)) == 4
    world.on_step = lambda rows: None
    world.run(REMEMBER_SECONDS)
    assert repeat().error is None


def kill_from_outside(engine):
    engine.killed_or_stopped = True
    engine.crash()


@pytest.mark.parametrize(("kills", "blamed"), [(6, False), (7, True)])
def test_kills_from_outside_blame_a_request_only_when_they_keep_falling_on_it(kills, blamed):
    world = started()
    world.on_step = lambda rows: len(incidents(world)) < kills and kill_from_outside(world.engine)
    caller = world.call(submit([1], 5))
    world.settle()
    assert isinstance(caller.error, GenerationFailed) == blamed


@pytest.mark.parametrize(("fault", "state"), [(kill_from_outside, "ready"), (lambda engine: engine.crash(), "failed")])
def test_a_few_tokens_between_failures_are_service_only_if_the_failures_come_from_outside(fault, state):
    world = started()
    world.on_step = lambda rows: world.engine.heartbeat.read().steps == 3 and fault(world.engine)
    world.call(submit([1], 40))
    world.run(60)
    assert world.watchdog.state == state


def test_a_lone_stream_that_gets_further_each_time_is_never_blamed():
    world = started(max_failures=20)
    caller = world.call(submit([1], 100))
    for point in range(5, 45, 5):
        world.run(until=lambda point=point: len(caller.received) >= point)
        world.after(0.01, world.engine.crash)
    world.settle()
    assert (ids(caller.received), caller.entry.resumes) == (expected(caller.request), 8)


def test_nobody_is_blamed_when_no_engine_can_start():
    world = started()
    caller = world.call(submit([1], 5))
    poisoned(world, "crash", lambda request: True)
    world.on_engine = lambda engine: world.watchdog.engines_started >= 3 and engine.crash()
    world.run(60)
    assert (world.watchdog.state, caller.error) == ("failed", None)


def test_a_batch_of_poison_does_not_end_the_server_or_a_bystander():
    world = started()
    poisoned(world, "crash", lambda request: request.key and request.tokens[0] < 8)
    *guilty, bystander = (world.call(submit([token], 100)) for token in range(9))
    world.settle()
    assert [type(caller.error) for caller in guilty] == [GenerationFailed] * 8
    assert ids(bystander.received) == expected(bystander.request)


def test_an_engine_that_every_request_breaks_for_ten_minutes_ends_the_server():
    world = started()
    poisoned(world, "crash", lambda request: request.key)
    for number in range(30):
        world.after(30 * number, lambda number=number: world.call(submit([number], 5)))
    world.run(590)
    assert world.watchdog.state != "failed"
    world.run(60)
    assert world.watchdog.state == "failed"


def again(request):
    repeat = submit(request.tokens, request.max_length - request.prompt_length)
    repeat.fingerprint = request.fingerprint
    return repeat


def test_poison_is_blamed_across_retries_when_a_heal_outlasts_its_caller():
    world, bad = started(engine_seconds=60), submit([7], 5)
    poisoned(world, "crash", lambda request: request.fingerprint == bad.fingerprint)
    for _ in range(5):
        caller = world.call(again(bad))
        world.run(58)
        caller.leave()
    assert isinstance(caller.error, GenerationFailed)
    assert (world.watchdog.state, len(incidents(world))) == ("ready", 3)


def test_a_request_that_got_past_its_point_leaves_no_suspicion_on_its_repeats():
    world, request = started(), submit([1], 20)
    for _ in range(6):
        caller = world.call(again(request))
        world.run(until=lambda caller=caller: len(caller.received) == 5)
        world.after(0.01, world.engine.crash)
        world.settle()
        world.engine.crash()
        world.settle()
        assert ids(caller.received) == expected(request)


def test_kills_that_fall_further_and_further_into_a_long_prompt_blame_nobody():
    world, points = started(), [16, 32, 48, 64]
    caller = world.call(submit([1] * 100, 5))
    world.on_step = lambda rows: points[:1] == [rows[0].end] and (points.pop(0), world.engine.crash())
    world.settle()
    assert (ids(caller.received), points) == (expected(caller.request), [])


def test_a_resumed_stream_keeps_its_place_ahead_of_another_worker_s_queue():
    world = started()
    stream = world.call(submit([1] * 30, 100), worker=1)
    world.run(until=lambda: len(stream.received) > 10)
    queue = [world.call(submit([token] * 100, 50), worker=0) for token in range(10)]
    world.engine.crash()
    world.run(until=lambda: stream.done)
    assert not any(caller.done for caller in queue)


def test_resumes_are_bounded():
    world = started(max_resumes=2)
    caller = world.call(submit([1], 100))
    for point in (5, 10, 15):
        world.run(until=lambda point=point: len(caller.received) >= point)
        world.engine.crash()
    world.settle()
    assert isinstance(caller.error, Incomplete)
    assert "after 2 resumes" in str(caller.error)


@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_a_standby_is_replaced_without_touching_the_engine(fault):
    world = started()
    first = world.standby
    getattr(first, fault)()
    world.run(8)
    assert world.standby is not first
    assert (world.watchdog.standby_ready, world.watchdog.engines_started) == (True, 1)
    [incident] = world.watchdog.incidents.latest
    assert (incident.process, incident.pid, incident.recover_ms > 0) == ("standby", first.pid, True)
    assert not any(world.watchdog.incidents.counts.values())


def test_an_engine_that_a_frozen_standby_never_forked_is_no_incident():
    world = started()
    first = world.engine
    first.crash()
    world.standby.heartbeat.beat()  # its last sign of life comes after the engine's
    world.standby.freeze()
    world.settle()
    assert [incident.engine_pid for incident in incidents(world)] == [first.pid]
    assert world.watchdog.engines_started == 2


def test_a_first_start_that_is_refused_is_not_tried_again():
    world = World()

    def refuse(engine):
        engine.heartbeat.set(start_refused=True)
        engine.crash()

    world.on_engine = refuse
    world.run(60)
    assert (world.watchdog.state, world.watchdog.engines_started, incidents(world)) == ("failed", 1, [])


def test_an_engine_whose_fork_fails_is_ordered_again_from_a_new_standby():
    def fail_once(engine):
        engine.pid, world.standby.faulted = 0, True
        engine.freeze()
        world.on_engine = lambda engine: None

    world = started()
    world.on_engine = fail_once
    world.engine.crash()
    caller = world.call(submit([1], 5))
    world.settle()
    assert ids(caller.received) == expected(caller.request)
    assert [incident.process for incident in world.watchdog.incidents.latest] == ["engine", "standby"]
