"""The samples of one prompt compute it once, but for its last token."""

import pytest

from mainstay.engine.protocol.messages import Cancel, PromptScores, Started
from tests.engine.checkpoints import CPU, real_engine
from tests.engine.fakes import NAN, PLAIN, Layers, expected, fake_engine, ids, is_all_free, run, samples_of, submit
from tests.engine.kv_cache import test_hybrid_tensors as tensors
from tests.engine.kv_cache.test_kept_pages import Engines, resumed

LAYERS = {"plain": PLAIN, "windows": Layers((0, 3, 8)), "states": Layers(state_slots=40), "both": Layers((0, 3), 40)}
each_kind_of_cache = pytest.mark.parametrize("layers", LAYERS.values(), ids=LAYERS)


@pytest.fixture(params=[False, True], ids=["plain", "overlapped"])
def make(request):
    def engine(**options):
        made = fake_engine(**{"pages": 64} | options, overlap=request.param)
        made.connect(0)
        return made

    return engine


def computed(engine, prompt_tokens):
    """How many of the prompts' tokens went through the model."""
    return sum(max(min(row.end, prompt_tokens) - row.start, 0) for rows in engine.runner.steps for row in rows)


def cached(events):
    return next(event.cached_tokens for event in events if isinstance(event, Started))


@each_kind_of_cache
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_each_further_sample_computes_one_token(make, layers, prefix_caching):
    for length in (1, 2, 4, 5, 17, 18, 39, 40):
        for new_tokens in (1, 6):
            engine = make(layers=layers, prefix_caching=prefix_caching)
            samples = samples_of(submit(range(length), new_tokens, score_prompt=length % 2 == 0), 4)
            answers = run(engine, *samples)
            assert list(map(ids, answers)) == list(map(expected, samples))
            assert computed(engine, length) == length + 3
            assert is_all_free(engine)
            for events in answers if samples[0].score_prompt else ():
                scores = [event.logprobs for event in events if isinstance(event, PromptScores)]
                assert scores == [[-token for token in range(1, length)]]


def test_a_sample_that_comes_late_takes_the_prompt_and_its_logprobs(make):
    engine = make()
    first, late = samples_of(submit(range(11), 30, score_prompt=True), 2)
    engine.submit(0, first)
    for _ in range(9):
        engine.step()
    [events] = run(engine, late)
    assert events[0] == PromptScores(late.ticket, [-token for token in range(1, 11)])
    assert (ids(events), computed(engine, 11)) == (expected(late), 12)


def test_the_next_sample_takes_over_from_one_that_is_cancelled(make):
    engine = make()
    first, *others = samples_of(submit(range(39), 3, score_prompt=True), 3)
    engine.receive(0, [first, *others])
    engine.step()
    engine.receive(0, [Cancel(first.ticket)])
    engine.receive(0, [late := submit([1], 1)])
    events = [event for _ in range(12) for event in engine.step().get(0, [])]
    for request in (*others, late):
        assert resumed(request, events).tokens[request.prompt_length :] == expected(request)
    assert computed(engine, 39) == 16 + 39 + 1 + 1


def test_the_prompts_of_one_request_do_not_wait_for_each_other_s_samples(make):
    engine = make()
    run(engine, *(sample for token in range(5) for sample in samples_of(submit([token] * 3, 1, group=7), 3)))
    assert [[row.size for row in rows] for rows in engine.runner.steps] == [[3] * 5, [1] * 10]


@pytest.mark.parametrize(("prefix_caching", "found"), [(True, 8), (False, 0)])
def test_a_repeat_of_the_request_finds_no_more_than_any_other(make, prefix_caching, found):
    engine = make(prefix_caching=prefix_caching)
    first, repeat = submit(range(11), 2), submit(range(11), 2)
    repeat.fingerprint = first.fingerprint
    run(engine, *samples_of(first, 2))
    assert list(map(cached, run(engine, *samples_of(repeat, 2)))) == [found, 10]


def test_samples_that_each_need_the_whole_pool_run_in_turn(make):
    samples = samples_of(submit(range(14), 2), 3)
    assert list(map(ids, run(make(pages=4), *samples))) == list(map(expected, samples))


def test_a_copy_that_holds_nan_is_not_used_again(make, logs):
    engine = make()
    first, second, third = samples_of(submit(range(11), 1), 3)
    engine.submit(0, first)
    sequence = engine.scheduler.waiting[0]
    run(engine)
    [page] = engine.kv_cache.forks.find(sequence)
    engine.runner.slots[page, 0] = NAN
    assert [ids(run(engine, sample)[0]) for sample in (second, third)] == [expected(second), expected(third)]
    assert len(logs) == 1


@each_kind_of_cache
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_heal_keeps_each_sample_s_copy(layers, prefix_caching):
    engines = Engines(layers=layers, prefix_caching=prefix_caching)
    first, *others = samples_of(submit(range(10), 9), 3)
    first.max_length = 11
    _, *others = engines.interrupt(first, *others, steps=2)
    assert [engines.finish(sample) for sample in others] == [
        8 if layers.state_slots else 10,
        9 + (not layers.state_slots),
    ]


def test_a_copy_that_the_device_never_made_is_not_trusted():
    engines = Engines()
    first, second = samples_of(submit(range(11), 9), 2)
    engines.engine.submit(0, first)
    engines.engine.step()
    engines.engine.kv_cache.forks.copy_pages = lambda sources, targets: None
    engines.engine.submit(0, second)
    engines.engine.scheduler.schedule()
    engines.replace()
    assert engines.finish(second) == 8


@pytest.mark.skipif(not CPU.has_native, reason="the heal here uses the compiled kernels")
@pytest.mark.parametrize("kind", ["only state", "windows of two shapes", "everything"])
def test_on_real_tensors_and_through_a_heal(kind):
    model = tensors.HybridModel(*tensors.MODELS[kind])
    samples = samples_of(submit(tensors.tokens(110), 8, tensors.SCORED), 3)
    answers = run(real_engine(model, pages=12, step_tokens=50, overlap=True, back_end="gather"), *samples)
    assert [tensors.check(model, *pair) for pair in zip(samples, answers, strict=True)] == [0, 109, 109]

    engines = tensors.Engines(model, "native")
    engine = engines.start()
    engine.receive(0, samples[:2])
    second = resumed(samples[1], [event for _ in range(6) for event in engine.step().get(0, [])])
    assert (len(second.tokens), engines.finish(second)) == (112, 96 if model.config.state_shapes else 111)
