"""Which adapters are on the device, with a loader and a model that have no tensors."""

import random
from itertools import count

import pytest
from msgspec import structs

from mainstay.engine.core.adapter_slots import AdapterSlots, LoadResult
from mainstay.engine.core.image_queue import ImageQueue
from mainstay.engine.core.resumption import ARRIVAL_SECONDS, ARRIVAL_TURNS
from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.protocol.config import RestartState, Suspect
from mainstay.engine.protocol.messages import ActiveRequests, Cancel, Failure, Scope, Started, Token
from mainstay.engine.protocol.prompt_image import PromptImage
from tests.engine.fakes import FakeMemory, audit, expected, fake_engine, ids, is_all_free, run, submit
from tests.engine.kv_cache.test_kept_pages import resumed

MIB = 1 << 20
IMAGE = PromptImage(b"digest", "pixels", offset=0, width=1, height=1, runs=((1, 2),))


def adapter(name, mib=1, path="store", pinned=False):
    return Adapter(name.encode().ljust(32), path, {"weights": (0, mib * MIB)}, pinned)


class Loader:
    """A load ends after it has been asked after `polls` times. The path `freed` cannot be read."""

    def __init__(self, polls=0):
        self.polls = polls
        self.slots = {}
        self.loads = []

    def load_adapter(self, adapter, slot, room_bytes):
        assert slot not in self.slots
        self.loads.append(adapter.digest.decode().strip())
        self._load = adapter, slot, room_bytes
        self._polled = 0

    def finish_adapter(self):
        adapter, slot, room_bytes = self._load
        self._polled += 1
        if self._polled <= self.polls:
            return None
        if adapter.path == "freed":
            return LoadResult(error="it has been removed")
        size = adapter.files["weights"][1]
        if size <= room_bytes:
            self.slots[slot] = adapter
        return LoadResult(size, changes_tower=adapter.path == "tower")

    def unload_adapter(self, slot):
        del self.slots[slot]


def engine_with(loader, slots=2, mib=100, expects_resumes=lambda: False, **options):
    """An engine that checks at each step that every row's slot holds its own adapter."""
    adapter_slots = AdapterSlots(loader, slots, mib * MIB)
    adapter_slots.expects_resumes = expects_resumes
    engine = fake_engine(adapter_slots=adapter_slots, **{"pages": 200} | options)

    def check(chunks):
        assert len(loader.slots) <= slots
        assert sum(each.files["weights"][1] for each in loader.slots.values()) <= mib * MIB
        for sequence, _, _ in chunks:
            wanted = sequence.request.adapter
            assert loader.slots[sequence.adapter_slot].digest == wanted.digest if wanted else not sequence.adapter_slot

    engine.runner.before_step = check
    engine.connect(0)
    return engine


def steps(engine, number):
    return [event for _ in range(number) for event in engine.step().get(0, [])]


def of(request, events):
    return [event for event in events if getattr(event, "ticket", None) == request.ticket]


def test_the_least_recently_used_adapter_gives_way_and_a_pinned_one_last():
    loader = Loader()
    engine = engine_with(loader, slots=3)
    for name in "PabacdaP":
        run(engine, submit([1], 1, adapter=adapter(name, pinned=name == "P")))
    assert "".join(loader.loads) == "Pabcda"


def test_a_pin_ends_with_the_next_request_that_has_none():
    loader = Loader()
    engine = engine_with(loader)
    for name, pinned in [("P", True), ("P", False), ("a", False), ("b", False)]:
        run(engine, submit([1], 1, adapter=adapter(name, pinned=pinned)))
    assert sorted(each.digest.strip() for each in loader.slots.values()) == [b"a", b"b"]


def test_a_slow_load_holds_up_nobody_else_and_is_not_taken_for_starvation():
    loader = Loader()
    engine = engine_with(loader, clock=count().__next__)
    run(engine, submit([1], 1, adapter=adapter("loaded")))
    loader.polls = 50
    slow, *others = (submit([2], 20, adapter=each) for each in (adapter("slow"), adapter("loaded"), None))
    engine.receive(0, [slow, *others])
    events = steps(engine, 30)
    assert [ids(of(each, events)) for each in (slow, *others)] == [[], *map(expected, others)]
    events += steps(engine, 50)
    assert ids(of(slow, events)) == expected(slow)
    assert not any(event.starved for event in events if isinstance(event, ActiveRequests))


@pytest.mark.parametrize("is_under_trial", [False, True])
def test_a_load_that_breaks_the_engine_would_be_laid_to_its_request_and_is_then_tried_alone(is_under_trial):
    loading, other = submit([1], 2, adapter=adapter("a")), submit([2], 30, last_token_at=1.0, computed=1)
    suspects = {loading.key: Suspect(loading.fingerprint, length=1, cohort=1)} if is_under_trial else {}
    engine = engine_with(Loader(polls=5), restart_state=RestartState(suspects=suspects))
    published = []
    engine.runner.before_step = lambda chunks: published.append({each.key for each in engine.heartbeat.members()})
    engine.receive(0, [loading, other])
    steps(engine, 3)
    assert published == ([] if is_under_trial else [{loading.key, other.key}] * 3)
    assert [member.key for member in engine.heartbeat.members()] == [loading.key]
    assert ids(of(loading, steps(engine, 20))) == expected(loading)
    assert engine.heartbeat.members() == []


def test_an_adapter_gets_a_slot_though_all_are_in_constant_use_and_only_one_of_those_pauses():
    engine = engine_with(Loader())
    late = submit([9], 3, adapter=adapter("late"))
    events, busy = [], {"a": [], "b": []}
    for step in range(30):
        for name, requests in busy.items():
            requests.append(submit([step], 5, adapter=adapter(name)))
            engine.receive(0, requests[-1:])
        if step == 12:
            engine.receive(0, [late])
        events += steps(engine, 1)
        if step == 16:
            assert sorted(bool(of(requests[-1], events)) for requests in busy.values()) == [False, True]
    assert ids(of(late, events)) == expected(late)


def test_a_large_adapter_takes_the_room_of_several_and_one_too_large_names_the_setting():
    loader = Loader()
    engine = engine_with(loader, slots=4, mib=10)
    sizes = {"a": 3, "b": 3, "c": 3, "large": 7, "huge": 11}
    *served, [failure] = (run(engine, submit([1], 1, adapter=adapter(*each)))[0] for each in sizes.items())
    assert all(map(ids, served))
    assert sorted(each.digest.strip() for each in loader.slots.values()) == [b"c", b"large"]
    assert "takes 11 MiB of the device, and 10 MiB are set aside for adapters: raise --lora-memory" in failure.message


def test_a_freed_copy_fails_only_those_who_named_it():
    stale, fresh = (submit([1], 3, adapter=adapter("a", path=path)) for path in ("freed", "store"))
    failed, served = run(engine_with(Loader()), stale, fresh)
    assert failed == [Failure(stale.ticket, "it has been removed")]
    assert ids(served) == expected(fresh)


def test_an_adapter_that_changes_the_tower_serves_text_and_refuses_images():
    slots = AdapterSlots(Loader(), 1, MIB)
    engine = fake_engine(adapter_slots=slots)
    engine.images = ImageQueue(encoder=None)
    engine.connect(0)
    text = submit([1, 2, 3], 3, adapter=adapter("a", path="tower"))
    served, [failure] = run(engine, text, submit([1, 2, 3], 3, adapter=text.adapter, images=(IMAGE,)))
    assert ids(served) == expected(text)
    assert "changes the vision tower" in failure.message


def test_an_engine_without_slots_never_answers_with_the_base_instead():
    engine = fake_engine()
    engine.connect(0)
    [[failure]] = run(engine, submit([1], 1, adapter=adapter("a")))
    assert failure.message == "this engine serves no adapters"


def test_a_conversation_is_continued_under_its_own_adapter_even_if_another_has_had_the_same():
    engine = engine_with(Loader())
    own = count()

    def send(prompt, name):
        scope = Scope(b"tenant", own=b"%d" % next(own), anonymous=True)
        [events] = run(engine, submit(prompt, 5, scope=scope, adapter=adapter(name)))
        return next(event.cached_tokens for event in events if isinstance(event, Started)), prompt + ids(events)

    (_, conversation), (cached_under_b, _) = send([1] * 12, "a"), send([1] * 12, "b")
    assert [cached_under_b, *(send([*conversation, 7], name)[0] for name in "abc")] == [0, 16, 16, 0]


def test_a_heal_recomputes_nothing_though_the_load_is_slow_and_others_want_the_pages_and_the_slot():
    memory, now = FakeMemory(pages=8), [0.0]
    request = submit(range(9), 12, adapter=adapter("a"), since=2.0)
    first = engine_with(Loader(), slots=1, pages=8, memory=memory)
    first.receive(0, [request])
    request = structs.replace(resumed(request, steps(first, 7)), last_token_at=1.0)

    loader = Loader(polls=40)
    timing = {"clock": lambda: now[0], "expects_resumes": lambda: now[0] < ARRIVAL_SECONDS}
    engine = engine_with(loader, slots=1, pages=8, memory=memory, **timing)
    engine.receive(0, [submit([3], 2, adapter=adapter("older"), since=1.0)])
    steps(engine, ARRIVAL_TURNS)
    engine.receive(0, [request, submit([4] * 27, 1, since=3.0)])
    now[0] = 2 * ARRIVAL_SECONDS
    events = of(request, steps(engine, 120))
    assert events[0].cached_tokens == len(request.tokens) - 1
    assert request.tokens[9:] + ids(events) == expected(request)
    assert loader.loads == ["a", "older"]


@pytest.mark.parametrize("seed", range(40))
def test_under_random_traffic_every_request_ends_with_its_own_adapter(seed):
    rng = random.Random(seed)
    sizes = {"slots": rng.randint(1, 4), "mib": rng.choice([5, 100]), "max_batch_size": rng.choice([2, 16])}
    engine = engine_with(Loader(rng.randrange(3)), pages=12, overlap=bool(seed % 2), clock=count().__next__, **sizes)
    choices = [None, *(adapter(name, rng.randint(1, 5), pinned=rng.random() < 0.3) for name in "abcdef")]
    requests, events = [], []
    for step in range(60):
        requests.append(submit([step % 7] * rng.randint(1, 12), rng.randint(1, 9), adapter=rng.choice(choices)))
        engine.receive(0, requests[-1:])
        if rng.random() < 0.15:
            engine.receive(0, [Cancel(requests.pop(rng.randrange(len(requests))).ticket)])
        events += steps(engine, rng.randrange(4))
        audit(engine)
    events += steps(engine, 900)
    tokens = [event for event in events if isinstance(event, Token)]
    assert [ids(of(request, tokens)) for request in requests] == list(map(expected, requests))
    assert is_all_free(engine)
