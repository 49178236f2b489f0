"""Faults drawn from a seed. Whatever happens, each caller gets exactly its tokens, or an error that it has earned."""

import random
from collections import Counter

import msgspec
import pytest

from mainstay.engine.core.engine import Engine
from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.protocol.messages import Sampling, Scope, Token
from mainstay.handler.errors import GenerationFailed
from mainstay.handler.generation.request_tracker import MAX_INCOMPLETE, RequestTracker
from tests.engine.fakes import NAN, PLAIN, TOKEN_IDS, Layers, expected, ids, is_all_free, samples_of, submit
from tests.healing.world import World

pytestmark = pytest.mark.usefixtures("logs")


class Simulation:
    def __init__(self, seed, hybrid=False):
        rng = self.rng = random.Random(seed)
        standby = rng.random() < 0.8
        world = self.world = World(
            step_growth=2,
            layers=Layers.drawn(rng) if hybrid else PLAIN,
            standby=standby,
            spare_engine=standby and rng.random() < 0.4,
            prefix_caching=rng.random() < 0.8,
            speculate=rng.choice([0, 0, 3]),
            token_seconds=rng.choice([0.002, 0.01, 0.04]),
            max_failures=12,  # more than the faults that are drawn
            probe_seconds=rng.choice([1, 30]),
            overlap=rng.random() < 0.5,
        )
        self.poison = {}
        self.corruptions = 0
        self.struck_alone = Counter()
        self.memory_errors = 0
        self.tamper = None
        self.journal_before = None
        self.tears = 0
        self.prefix = rng.choices(range(TOKEN_IDS), k=20)
        world.on_step, world.in_transit = self.step, self.transit
        world.on_interrupted, world.on_stepped = self.tear_pages, self.tear_journal
        world.settle()
        span = rng.choice([3, 15, 40])
        for _ in range(rng.randint(4, 24)):
            world.after(rng.uniform(0, span), self.arrive)
        kinds = [self.crash, self.hang, self.hurt_standby, self.pause, self.leave, self.cut, self.corrupt, self.squeeze]
        kinds += [self.die_committing, self.scribble, self.hurt_spare]
        if world.layers.state_slots:
            kinds += [self.scribble_states] * 2
        for fault in rng.choices(kinds, k=rng.randint(1, 10)):
            world.after(rng.uniform(0, span), fault)
        for fault in rng.choices([self.forget, self.garble], k=rng.randrange(MAX_INCOMPLETE)):
            world.after(rng.uniform(0, span), fault)

    def arrive(self):
        rng = self.rng
        prompt = self.prefix[: rng.choice([0, 20])] + rng.choices(range(TOKEN_IDS), k=rng.randint(1, 30))
        request = submit(prompt, rng.choice([1, 10, 60]), Sampling(seed=rng.randrange(9)), stop_ids=frozenset({0}))
        request.scope = Scope(own=rng.choice([b"a", b"b"]), shared_tokens=12, anonymous=rng.random() < 0.5)
        if rng.random() < 0.06:
            self.poison[request.key] = (
                len(prompt) + rng.randrange(len(expected(request))),
                rng.choice(["crash", "freeze"]),
            )
        worker = rng.randrange(2)
        has_samples = request.key not in self.poison and len(prompt) % 6 == 0
        for sample in samples_of(request, 3) if has_samples else [request]:
            self.world.call(sample, worker)

    def step(self, rows):
        engine = self.world.engine
        for sequence, _, end in rows:
            at, harm = self.poison.get(sequence.request.key, (None, None))
            if at and end <= at <= end + len(sequence.draft_tokens):
                getattr(engine, harm)()
        if self.memory_errors and engine.running and sum(row.size for row in rows) > 1:
            self.memory_errors -= 1
            raise MemoryError
        if self.tamper and engine.running:
            tamper, self.tamper = self.tamper, None
            tamper(engine.core, rows)
        self.journal_before = self.world.memory.journal[:] if self.tears else None

    def tear_pages(self, runner, rows):
        """The engine has ended in mid-step: each slot is written, half written or as it was."""
        for slot, token in runner.writes(rows):
            runner.slots[slot] = self.rng.choice([token, self.rng.randrange(TOKEN_IDS), runner.slots.get(slot, 0)])
        for slot, state in runner.state_writes(rows):
            runner.states[slot] = self.rng.choice([state, self.rng.randrange(TOKEN_IDS), runner.states.get(slot, 0)])

    def die_committing(self):
        self.tears += 1

    def tear_journal(self, engine):
        """End the engine when any of a step's writes to the journal have been made, and none of its tokens sent."""
        before, self.journal_before = self.journal_before, None
        if before is None:
            return
        self.tears -= 1
        journal, kept_share = self.world.memory.journal, self.rng.choice([0.5, 0.9, 1])
        for at in range(0, len(journal), 8):
            if journal[at : at + 8] != before[at : at + 8] and self.rng.random() > kept_share:
                journal[at : at + 8] = before[at : at + 8]
        self.strike(engine.crash)

    def scribble(self):
        """The engine writes where it should not, to the pages and to the journal, and dies of it."""
        rng, memory = self.rng, self.world.memory
        if not self.world.ready:
            return
        for slot in rng.sample(list(memory.slots), min(len(memory.slots), rng.choice([0, 1, 5, 100]))):
            memory.slots[slot] = rng.choice([NAN, rng.randrange(TOKEN_IDS)])
        for _ in range(rng.choice([0, 1, 20])):
            size = rng.choice([1, 16, 64])
            to, source = (rng.randrange(0, min(len(memory.journal), 4096) - size, 8) for _ in range(2))
            memory.journal[to : to + size] = rng.choice([rng.randbytes(size), memory.journal[source : source + size]])
        self.crash()

    def scribble_states(self):
        """The same for the state slots and their part of the journal, in the middle of a step."""

        def tamper(core, rows):
            rng, states = self.rng, core.runner.states
            for slot in rng.sample(list(states), min(len(states), rng.choice([1, 100]))):
                states[slot] = rng.choice([NAN, *states.values()])
            journal = core.kv_cache.states.pool.journal.buffer
            for _ in range(rng.choice([0, 0, 5])):
                to, source = (rng.randrange(0, 32 * self.world.layers.state_slots - 16, 8) for _ in range(2))
                journal[to : to + 16] = bytes(journal[source : source + 16])
            self.crash()

        self.tamper = tamper

    def hurt_spare(self):
        if spare := self.world.spare:
            spare.killed_or_stopped = True
            self.rng.choice([spare.crash, spare.freeze])()

    def transit(self, events):
        return events

    def strike(self, harm):
        engine = self.world.engine
        if engine.running:
            engine.killed_or_stopped = self.rng.random() < 0.5
        if engine.running and len(members := engine.heartbeat.members()) == 1:
            self.struck_alone[members[0].fingerprint] += 1 if engine.killed_or_stopped else 3
        harm()

    def crash(self):
        self.strike(self.world.engine.crash)

    def hang(self):
        self.strike(self.world.engine.freeze)

    def hurt_standby(self):
        self.rng.choice([self.world.standby.crash, self.world.standby.freeze])()

    def pause(self):
        self.world.pause(self.rng.uniform(1, 120))

    def leave(self):
        if self.world.callers:
            self.rng.choice(self.world.callers).leave()

    def cut(self):
        self.rng.choice(self.world.workers).reconnect()

    def squeeze(self):
        self.memory_errors += 2

    def corrupt(self):
        def tamper(core, rows):
            sequence, start, _ = self.rng.choice(rows)
            if start and sequence.request.key:
                core.runner.slots[core.runner.slot(sequence, self.rng.randrange(start))] = NAN
                self.corruptions += 1

        self.tamper = tamper

    def forget(self):
        def tamper(core, rows):
            if (sequence := next(iter(core.scheduler.waiting), None)) and sequence.request.key:
                self.rng.choice([core._drop, core.scheduler.remove])(sequence)

        self.tamper = tamper

    def garble(self):
        def once(events):
            tokens = [event for event in events if isinstance(event, Token) and event.position > 1]
            if not tokens:
                return events
            self.world.in_transit = self.transit
            token = self.rng.choice(tokens)
            changed = self.rng.choice([[], [token, token], [msgspec.structs.replace(token, last=True)]])
            return [each for event in events for each in (changed if event is token else [event])]

        self.world.in_transit = once

    def check(self):
        world = self.world
        world.settle()
        for caller in world.callers:
            key, got, wanted = caller.request.key, ids(caller.received), expected(caller.request)
            assert got == wanted[: len(got)]
            if caller.left:
                continue
            if key in self.poison:
                assert isinstance(caller.error, GenerationFailed)
            elif caller.error:
                assert isinstance(caller.error, GenerationFailed)
                assert self.struck_alone[caller.request.fingerprint] >= 6 or self.corruptions >= 2, caller.error
            else:
                assert got == wanted
        self.tears = 0
        world.run(2)
        world.run(until=lambda: world.ready and not world.engine.core.busy and not world.watchdog.incidents.resuming)
        assert is_all_free(world.engine.core)
        assert not world.watchdog.incidents.unhealed("engine")


def simulate(seeds, hybrid=False):
    for seed in seeds:
        try:
            Simulation(seed, hybrid).check()
        except Exception as error:
            error.add_note(f"replay with --seed {seed}")
            raise


def test_no_request_is_lost_or_changed(seeds):
    simulate(seeds)


def test_nor_with_windows_and_recurrent_states(seeds):
    simulate(seeds[: len(seeds) // 10 + 1], hybrid=True)


@pytest.mark.parametrize("samples", [3, 8])
@pytest.mark.parametrize("poisoned", ["another request", "every sample"])
def test_poison_is_found_among_the_repeats_of_a_suspect(samples, poisoned):
    world = World()
    group, other = samples_of(submit([1] * 5, 30), samples), submit([2] * 5, 30)
    poison = {other.key} if poisoned == "another request" else {sample.key for sample in group}
    failures = []

    def crash_at_the_tenth_token(rows):
        if any(row.sequence.request.key in poison and row.end == 15 for row in rows):
            failures.append(rows)
            world.engine.crash()

    world.on_step = crash_at_the_tenth_token
    world.settle()
    for request in (group[0], other):
        world.call(request, 0)
    world.run(until=lambda: len(failures) == 2)
    for request in group[1:]:  # these were in no failed step, so they are suspects only by their fingerprint
        world.call(request, 0)
    world.settle()
    for caller in world.callers:
        if caller.request.key in poison:
            assert isinstance(caller.error, GenerationFailed)
        else:
            assert ids(caller.received) == expected(caller.request)
    assert len(failures) <= 6


def test_snapshots_that_are_trusted_unverified_are_caught(monkeypatch):
    monkeypatch.setattr(Journal, "has_snapshot", lambda journal, slot, name, checksum: True)
    monkeypatch.setattr(Layers, "drawn", lambda rng: Layers(state_slots=12))
    with pytest.raises((AssertionError, KeyError), match="replay with --seed"):
        simulate(range(60), hybrid=True)


def test_a_resume_that_drops_a_token_is_caught(monkeypatch):
    resume = RequestTracker._resume

    def forgetful(tracker, entry):
        if len(entry.submit.tokens) > entry.submit.prompt_length:
            entry.submit.tokens.pop()
        resume(tracker, entry)

    monkeypatch.setattr(RequestTracker, "_resume", forgetful)
    with pytest.raises(AssertionError, match="replay with --seed"):
        simulate(range(20))


def test_a_page_that_is_published_before_its_step_has_landed_is_caught(monkeypatch):
    launch = Engine._launch

    def hasty(engine, chunks):
        runner = engine.runner
        for sequence, start, end in chunks:
            tokens = sequence.tokens[start:end]
            slots = [runner.slot(sequence, position) for position in range(start, start + len(tokens))]
            checksums = runner.read_checksums([page * runner.page_tokens + offset for page, offset in slots])
            engine.kv_cache.kept.record(sequence, start, tokens, checksums)
        launch(engine, chunks)

    monkeypatch.setattr(Engine, "_launch", hasty)
    wrong_answer_or_unwritten_slot = r"^assert \[.*\] == \[|^\(\d+, \d+\)"
    with pytest.raises((AssertionError, KeyError), match=wrong_answer_or_unwritten_slot):
        simulate(range(300))


def test_pages_that_are_trusted_unverified_are_caught(monkeypatch):
    monkeypatch.setattr(Journal, "intact_tokens", lambda journal, page, origin, tokens, checksums: len(tokens))
    with pytest.raises((AssertionError, KeyError), match="replay with --seed"):
        simulate(range(300))


def test_a_resume_that_never_happens_is_caught(monkeypatch):
    monkeypatch.setattr(RequestTracker, "_check_active", lambda tracker, roll: None)
    with pytest.raises(AssertionError, match="it never happened"):
        simulate(range(200))
