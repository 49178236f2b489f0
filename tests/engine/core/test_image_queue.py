"""How sequences with images are scheduled, on a model and a tower that cost nothing."""

import random
from itertools import count
from types import SimpleNamespace

import pytest

from mainstay.engine.core.image_queue import EncodingFailed, ImageQueue
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.kv_cache.prefix_hash import Scopes
from mainstay.engine.kv_cache.record_ring import RecordRing
from mainstay.engine.protocol.config import RestartState, Suspect
from mainstay.engine.protocol.messages import ActiveRequests, Cancel, Failure, Scope, Started
from mainstay.engine.protocol.prompt_image import PromptImage, two_way_image_around
from tests.engine.fakes import (
    FakeMemory,
    Layers,
    drain,
    expected,
    fake_engine,
    ids,
    is_all_free,
    run,
    samples_of,
    submit,
)

LARGEST = 11


class Tower:
    """Its processor takes some slices, and then its tower does. A feature takes a byte."""

    def __init__(self, processing=0, slices=1):
        self.begun = []
        self.on_slice = lambda: None
        self._processing = processing
        self._slices = slices

    def __call__(self, image):
        self.begun.append(image.digest)
        job = SimpleNamespace(is_processing=self._processing > 0, fails=image.digest == b"bad")
        done = count(1)

        def advance(seconds):
            self.on_slice()
            slices = next(done)
            job.is_processing = slices < self._processing
            if job.fails:
                raise EncodingFailed("no good")
            return SimpleNamespace(nbytes=image.tokens) if slices >= self._processing + self._slices else None

        job.advance = advance
        job.cancel = lambda: setattr(job, "fails", True)
        return job


def image(digest, start, tokens=6, two_way=False):
    return PromptImage(digest, "", 0, 1, 1, ((start, start + tokens),), two_way=two_way)


def with_tower(tower, feature_bytes=1000, **options):
    engine = fake_engine(**options)
    engine.scheduler = Scheduler(engine.kv_cache, engine.scheduler.step_tokens, 16, two_way_tokens=LARGEST)
    engine.images = ImageQueue(tower, feature_bytes)
    engine.connect(0)
    return engine


def steps(engine, number):
    return [event for _ in range(number) for event in engine.step().get(0, [])]


def cached(events):
    return next(event.cached_tokens for event in events if isinstance(event, Started))


def test_a_slow_image_holds_up_no_stream_and_no_prompt_and_is_not_taken_for_starved():
    now = count(step=0.1)
    engine = with_tower(Tower(slices=200), pages=128, clock=lambda: next(now))
    slow, its_repeat = (submit([1] * 40, 2, images=(image(b"a", 2, tokens=30),)) for _ in range(2))
    later = submit(range(45), 100)
    engine.receive(0, [slow, its_repeat, later])
    events = steps(engine, 150)
    assert ids(events) == expected(later)
    assert not any(event.starved for event in events if isinstance(event, ActiveRequests))
    assert sorted(ids(drain(engine))) == sorted(expected(slow) * 2)


def test_requests_take_turns_image_by_image():
    tower = Tower(slices=5)
    many = submit([1] * 30, 1, images=tuple(image(bytes([number]), 7 * number) for number in range(4)))
    run(with_tower(tower), many, submit([2] * 30, 1, images=(image(b"one", 0),)))
    assert tower.begun == [b"\0", b"one", b"\1", b"\2", b"\3"]


def test_features_are_not_shared_between_requests():
    tower = Tower()
    run(with_tower(tower), *(submit([token] * 9, 9, images=(image(b"a", 1),)) for token in (1, 2)))
    assert tower.begun == [b"a", b"a"]


def test_a_bad_image_fails_its_requests_choices_and_no_other():
    bad = [submit([1] * 9, 3, images=(image(b"bad", 1),), group=5) for _ in range(2)]
    good = submit([1] * 9, 3, images=(image(b"good", 1),))
    *failed, served = run(with_tower(Tower()), *bad, good)
    assert [events[-1] for events in failed] == [Failure(request.ticket, "no good") for request in bad]
    assert ids(served) == expected(good)


def test_a_cancelled_request_ends_its_encoding():
    engine = with_tower(Tower(slices=1000))
    request = submit([1] * 9, 3, images=(image(b"a", 1),))
    engine.receive(0, [request])
    steps(engine, 3)
    engine.receive(0, [Cancel(request.ticket)])
    steps(engine, 1)
    assert not engine.busy


@pytest.mark.parametrize("images", [(image(b"a", 5),), (image(b"a", 2, 3), image(b"b", 4, 3)), (image(b"a", 1, 0),)])
def test_images_that_do_not_fit_their_prompt_are_refused(images):
    [[event]] = run(with_tower(Tower()), submit([1] * 9, 3, images=images))
    assert "must lie within the prompt" in event.message


def test_a_heal_keeps_an_images_pages_and_gives_them_to_no_other_image():
    memory, tower = FakeMemory(), Tower()
    engine = with_tower(tower, memory=memory)
    request = submit([1] * 11, 9, images=(image(b"a", 1, tokens=9, two_way=True),))
    engine.receive(0, [request])
    [token] = ids(steps(engine, 2))

    other = submit([1] * 11, 9, images=(image(b"b", 1, tokens=9, two_way=True),))
    request.tokens.append(token)
    request.computed = 11
    others_events, events = run(with_tower(tower, memory=memory), other, request)
    assert (cached(others_events), cached(events)) == (0, 11)
    assert tower.begun == [b"a", b"b"]


@pytest.mark.parametrize("start", [1, 8], ids=["in a full page", "after the last full page"])
def test_a_conversation_is_continued_only_with_its_own_image(start):
    def turn(digest, own):
        scope = Scope(b"tenant", 0, own, anonymous=True)
        return submit([1] * 11, 5, images=(image(digest, start, tokens=2),), scope=scope)

    scopes = Scopes(4, 8, RecordRing(memoryview(bytearray(4096))))
    first = turn(b"a" * 32, b"first")
    first.prompt_length = 10
    scopes.remember(first, first.tokens, scopes.salts(first))
    assert scopes.salts(turn(b"a" * 32, b"second"))[0] == b"tenantfirst"
    assert scopes.salts(turn(b"b" * 32, b"second"))[0] == b"tenantsecond"


@pytest.mark.parametrize("under_trial", [False, True])
def test_the_heartbeat_names_the_request_whose_image_could_break_the_engine(under_trial):
    stream = submit([2] * 3, 50, computed=1)
    request = submit([1] * 9, 1, images=(image(b"a", 0),))
    suspects = {request.key: Suspect(request.fingerprint, 9, cohort=1)} if under_trial else {}
    tower = Tower(processing=3, slices=3)
    engine = with_tower(tower, restart_state=RestartState(suspects=suspects))
    seen = []
    tower.on_slice = lambda: seen.append(("slice", {member.key for member in engine.heartbeat.members()}))
    engine.runner.before_step = lambda _: seen.append(("step", {member.key for member in engine.heartbeat.members()}))
    engine.receive(0, [stream, request])
    steps(engine, 4)
    a_slice, alone, together = ("slice", {request.key}), ("step", {stream.key}), ("step", {stream.key, request.key})
    while_processing = [a_slice] * 2 if under_trial else [a_slice, together] * 2
    assert seen[: len(while_processing) + 2] == [alone, *while_processing, a_slice]


def test_streams_that_wait_while_a_processor_is_under_trial_are_not_taken_for_starved():
    now = count(step=0.1)
    stream, request = submit([2] * 3, 50, computed=1), submit([1] * 9, 1, images=(image(b"a", 0),))
    restart_state = RestartState(suspects={request.key: Suspect(request.fingerprint, 9, cohort=1)})
    engine = with_tower(Tower(processing=200), restart_state=restart_state, clock=lambda: next(now))
    assert ids(run(engine, stream, request)[0]) == expected(stream)


def test_an_image_that_never_fits_in_memory_ends_the_engine_and_is_not_retried_for_ever():
    engine = with_tower(Tower(), step_tokens=4)

    def out_of_memory(chunks):
        raise MemoryError

    engine.runner.before_step = out_of_memory
    engine.receive(0, [submit([1] * 12, 1, images=(image(b"a", 0, LARGEST, two_way=True),))])
    with pytest.raises(MemoryError):
        steps(engine, 10)


def test_simulated_with_few_pages_small_steps_and_little_room_for_features(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        layers = Layers.drawn(rng) if seed % 2 else Layers()
        options = {"pages": rng.choice([14, 20, 60]), "step_tokens": rng.choice([1, 3, 8, 32]), "layers": layers}
        engine = with_tower(Tower(rng.randrange(2), rng.randint(1, 3)), 8, overlap=seed % 3 == 0, **options)

        def check(chunks, engine=engine, seed=seed):
            for sequence, start, end in chunks:
                images = sequence.request.images
                assert not two_way_image_around(images, start), seed
                assert not two_way_image_around(images, end), seed
                assert all(each.digest in sequence.features for each in images if each.start < end and start < each.end)
            assert sum(chunk.size for chunk in chunks) <= engine.scheduler.step_tokens + LARGEST, seed
            assert sum(engine.images._sizes.values()) <= 8 + LARGEST, seed

        engine.runner.before_step = check
        requests = [_drawn_request(random.Random(seed + rng.randrange(3)), group=rng.randrange(3)) for _ in range(4)]
        requests += samples_of(requests.pop(), 2)
        assert list(map(ids, run(engine, *requests))) == list(map(expected, requests)), seed
        assert is_all_free(engine), seed
        assert not engine.images._sizes, seed


def _drawn_request(rng, group):
    images = []
    length = rng.randrange(6)
    for _ in range(rng.randrange(4)):
        images.append(image(rng.randbytes(32), length, rng.randint(1, LARGEST), two_way=rng.random() < 0.7))
        length = images[-1].end + rng.randrange(3)
    return submit([1] * max(length, 1), rng.randint(1, 6), images=tuple(images), group=group)
