"""The troubles that an engine mends or reports without being replaced."""

import select
import socket
from contextlib import ExitStack

import pytest
import torch

from mainstay.engine.core import engine as core
from mainstay.engine.core import server
from mainstay.engine.device.hardware import as_memory_error
from mainstay.engine.protocol.messages import ActiveRequests, Event, Failure, Frames, frame
from tests.engine.checkpoints import fill_cache, load, real_engine, save_tiny
from tests.engine.fakes import NAN, drain, expected, fake_engine, ids, run, submit


@pytest.fixture(params=[False, True], ids=["plain", "overlapped"])
def engine(request):
    engine = fake_engine(overlap=request.param)
    engine.connect(0)
    return engine


def test_nan_in_a_shared_page_is_evicted_and_all_its_holders_recover(engine):
    first, second = submit([5] * 8 + [1], 10), submit([5] * 8 + [2], 10)
    run(engine, submit([5] * 9, 1))

    def corrupt(rows):
        if len(engine.runner.steps) == 4:
            assert rows[0].sequence.tables[0].pages[0] == rows[1].sequence.tables[0].pages[0]
            engine.runner.slots[engine.runner.slot(rows[0].sequence, 1)] = NAN

    engine.runner.before_step = corrupt
    assert [ids(events) for events in run(engine, first, second)] == [expected(first), expected(second)]
    assert len(engine.runner.steps) > 11
    assert NAN not in engine.runner.slots.values()


def test_no_page_of_two_spoilt_rows_stays_in_the_pool_though_they_share_one():
    engine = fake_engine()
    engine.connect(0)
    run(engine, submit([5] * 5, 1))

    def corrupt(rows):
        for row in rows if len(engine.runner.steps) == 4 else []:
            engine.runner.slots[engine.runner.slot(row.sequence, 5)] = NAN

    engine.runner.before_step = corrupt
    engine.receive(0, [submit([5] * 4 + [own] * 5, 10) for own in (1, 2)])
    assert [len(ids(engine.step()[0])) for _ in range(3)] == [2, 2, 0]
    assert NAN not in engine.runner.slots.values()


def test_a_retry_after_nan_does_not_wait_for_a_younger_long_prompt():
    engine = fake_engine(pages=100, clock=iter(range(10**6)).__next__)
    engine.connect(0)
    engine.submit(0, first := submit([1] * 4, 30))
    events = engine.step()[0]
    engine.runner.slots[engine.runner.slot(engine.scheduler.running[0], 0)] = NAN
    engine.submit(0, submit([2] * 300, 1))
    events += drain(engine)
    assert starved_in(events) == []
    assert ids(event for event in events if getattr(event, "ticket", 0) == first.ticket) == expected(first)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_token_that_always_gives_nan_fails_alone_and_leaves_the_pool_clean(tmp_path, overlap):
    decoder = load(save_tiny(tmp_path))
    [undisturbed] = run(real_engine(decoder), submit(range(40), 30))
    cursed = max(set(range(300)) - set(ids(undisturbed)))
    decoder.embedding.weight[cursed] = torch.nan
    engine = real_engine(decoder, overlap=overlap)
    attention = engine.runner.worker.attention
    fill_cache(attention, 0)
    bad, good = run(engine, submit([*range(40), cursed], 30), submit(range(40), 30))
    assert [type(event) for event in bad[1:]] == [Failure]
    assert ids(good) == ids(undisturbed)
    assert all(tensor.isfinite().all() for tensor in attention.cache.tensors())


def test_out_of_memory_shrinks_the_step_and_it_grows_back(engine, monkeypatch):
    def too_large(rows):
        if sum(row.size for row in rows) > 3:
            raise MemoryError

    engine.runner.before_step = too_large
    requests = [submit([n] * 10, 10) for n in range(6)]
    assert [ids(events) for events in run(engine, *requests)] == [expected(each) for each in requests]
    assert engine.scheduler.step_tokens == 2
    engine.runner.before_step = lambda rows: None
    monkeypatch.setattr(core, "STEPS_BEFORE_REGROWTH", 5)
    run(engine, submit([1], 40))
    assert engine.scheduler.step_tokens == 16


def test_out_of_memory_on_a_single_token_ends_the_engine(engine):
    def always(rows):
        raise MemoryError

    engine.runner.before_step = always
    with pytest.raises(MemoryError):
        run(engine, submit([1] * 10, 1))


def test_the_cpu_allocator_s_failure_is_recognised():
    with pytest.raises(MemoryError), as_memory_error():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError), as_memory_error():
        torch.ones(2) @ torch.ones(3)


def starved_in(events):
    return [ticket for event in events if isinstance(event, ActiveRequests) for ticket in event.starved]


def test_waiting_behind_older_requests_is_not_starving():
    engine = fake_engine(max_batch_size=1, clock=iter(range(10**6)).__next__)
    engine.connect(0)
    engine.receive(0, [submit([1], 50) for _ in range(3)])
    events = drain(engine)
    assert (len(ids(events)), starved_in(events)) == (150, [])


@pytest.mark.parametrize("others", [0, 2])
def test_a_request_that_the_scheduler_forgot_is_reported(others):
    engine = fake_engine(clock=iter(range(10**6)).__next__)
    engine.connect(0)
    engine.submit(0, forgotten := submit([1], 50))
    engine.scheduler.waiting.clear()
    engine.receive(0, [submit([2], 50) for _ in range(others)])
    assert starved_in([event for _ in range(6) for event in engine.step()[0]]) == [forgotten.ticket]


def test_a_client_that_does_not_read_is_dropped_and_blocks_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "MAX_UNSENT_BYTES", 1000)
    monkeypatch.setattr(server, "UNREAD_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    engine = fake_engine(pages=1000)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as deaf:
        listener.bind("engine.sock")
        listener.listen()
        serving = server.EngineServer(engine, listener)
        deaf.connect("engine.sock")
        deaf.sendall(frame([submit([1], 3000)]))
        serving.turn()
        serving.turn()
        while engine.busy:
            serving.turn()
        assert engine.kv_cache.pool.free == 1000
        frames, events = Frames(list[Event]), []
        while data := deaf.recv(7):
            events += frames.feed(data)
    assert 0 < len(ids(events)) < len(engine.runner.steps) < 3000


def test_a_client_that_falls_behind_and_then_reads_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "MAX_UNSENT_BYTES", 1000)
    monkeypatch.setattr(server, "UNREAD_SECONDS", 3600)
    monkeypatch.chdir(tmp_path)
    engine = fake_engine(pages=1000)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as late:
        listener.bind("engine.sock")
        listener.listen()
        serving = server.EngineServer(engine, listener)
        late.connect("engine.sock")
        late.sendall(frame([submit([1], 3000)]))
        serving.turn()
        serving.turn()
        while engine.busy:
            serving.turn()
        frames, events = Frames(list[Event]), []
        while len(ids(events)) < 3000 and (data := late.recv(1 << 20)):
            events += frames.feed(data)
            serving.turn()
    assert len(ids(events)) == 3000


def test_every_waiting_client_has_its_handshake_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine, greeted = fake_engine(), []
    with ExitStack() as stack:
        listener, *clients = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(4))
        listener.bind("engine.sock")
        listener.listen()
        for client in clients:
            client.connect("engine.sock")
        monkeypatch.setattr(engine, "step", lambda: greeted.extend(select.select(clients, [], [], 0)[0]) or {})
        server.EngineServer(engine, listener).turn()
    assert len(greeted) == 3
