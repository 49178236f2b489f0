"""How layers are divided among page tables, and what freeing a window's pages gains and keeps."""

import pytest

from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.sequence import Priority, Sequence
from mainstay.engine.kv_cache import layout
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.kv_cache.spec import FullAttentionSpec, KVCacheConfig, LatentSpec, SlidingWindowSpec
from mainstay.engine.protocol.messages import Failure, Sampling
from tests.engine.fakes import ECHOING, NAN, Layers, expected, run, submit
from tests.engine.kv_cache.test_kept_pages import PAGES, Engines

CONTEXT = 131072


def layers(count, period, window, heads=(16, 128), full_heads=None):
    """Every `period`th layer is full."""
    full = FullAttentionSpec("bfloat16", *(full_heads or heads))
    return [
        full if (index + 1) % period == 0 else SlidingWindowSpec("bfloat16", *heads, window) for index in range(count)
    ]


MODELS = {
    "Gemma 3 4B": layers(34, 6, 1024, (4, 256)),
    "Gemma 3 12B": layers(48, 6, 1024, (8, 256)),
    "Gemma 3 27B": layers(62, 6, 1024),
    "wider heads in the full layers": layers(15, 5, 512, (1, 256), (1, 512)),
    "fewer heads in the full layers": layers(30, 6, 1024, (8, 256), (2, 512)),
    "alternating": layers(24, 2, 128, (8, 64)),
    "only windows": layers(32, 33, 4096, (8, 128)),
    "windows beside latents": [LatentSpec("bfloat16", 512), SlidingWindowSpec("bfloat16", 2, 128, 64)] * 6,
}


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_has_one_place_and_little_is_wasted(name):
    specs = MODELS[name]
    config = layout.arrange(specs, 10, 32, CONTEXT)
    placed = [(layer, table.window) for table in config.tables for group in table.groups for layer in group]
    assert sorted(placed) == [(index, getattr(spec, "window", 0)) for index, spec in enumerate(specs)]
    assert 1 <= config.token_bytes / KVCacheConfig(specs, 10, 32).token_bytes < 1.1


def test_a_window_that_no_context_outgrows_needs_no_table():
    assert layout.arrange(MODELS["only windows"], 10, 32, context_tokens=4096).tables == ()


def most_at_once(config, context):
    """Offer the real scheduler ever more contexts, and return how many it holds in full."""
    scheduler = Scheduler(KVCacheManager(config), step_tokens=4096, max_batch_size=10_000)
    held = 0
    while True:
        request = submit([held] * context, 2)
        sequence = Sequence(request, request.tokens, priority=Priority(arrival=held))
        scheduler.add(sequence)
        while sequence.computed < context:
            chunks = scheduler.schedule()
            if not chunks:
                return held
            scheduler.on_launched(chunks)
            for chunk in chunks:
                scheduler.on_finished(chunk)
                scheduler.kv_cache.on_written(sequence, chunk.start, sequence.tokens[chunk.start : chunk.end], [])
            assert len(scheduler.running) == held + 1
        held += 1


@pytest.mark.parametrize(
    ("context", "pool_tokens", "one_table", "with_windows"),
    [(16_000, 131_072, 8, 30), (32_000, 131_072, 4, 18), (500, 32_768, 64, 60)],
)
def test_five_window_layers_in_six_hold_over_three_times_the_long_contexts(
    context, pool_tokens, one_table, with_windows
):
    specs = MODELS["Gemma 3 27B"]
    plain = KVCacheConfig(specs, pool_tokens // 256, 256)
    token_bytes = layout.arrange(specs, 0, 256, CONTEXT).token_bytes
    arranged = layout.arrange(specs, plain.pages * plain.token_bytes // token_bytes, 256, CONTEXT)
    assert (most_at_once(plain, context), most_at_once(arranged, context)) == (one_table, with_windows)


@pytest.fixture(params=[(0, 9, 9), (9,), (9, 17)], ids=str)
def windows(request):
    return Layers(request.param)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_longest_request_that_is_accepted_finishes(overlap):
    engines = Engines(layers=Layers((0, 9, 9)), overlap=overlap)
    longest = (3 * PAGES - 2 * (2 + 9)) * 4  # each window takes 2 pages, and 9 for two steps
    engines.finish(submit([1] * (longest - 1), 1))
    engines.finish(submit([2], longest - 1))
    [[refusal]] = run(engines.engine, submit([1] * longest, 1))
    assert isinstance(refusal, Failure)


def test_a_prefix_is_found_though_its_windows_pages_were_freed(windows):
    engines, first = Engines(layers=windows), submit(range(40), 20)
    engines.finish(first)
    assert engines.finish(submit([*range(22), 1, 1], 3)) == 20
    assert engines.finish(submit([*first.tokens, *expected(first), 1], 3)) == 56


def test_a_hit_needs_only_the_last_pages_of_a_window():
    engines, prompt = Engines(layers=Layers((0, 9, 9))), [1, 2, 3] * 80
    engines.finish(submit(prompt, 1))
    assert [engines.finish(submit(prompt[:length], 1)) for length in (240, 41)] == [236, 0]


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"speculate": 3}, {"prefix_caching": False}], ids=str)
def test_a_heal_redoes_only_the_newest_token(windows, options):
    for steps in range(14, 19):
        engines = Engines(layers=windows, **options)
        [request] = engines.interrupt(submit([1, 2, 3] * 50, 70, Sampling(seed=ECHOING)), steps=steps)
        assert engines.finish(request) == len(request.tokens) - 1


def test_no_page_after_a_damaged_one_is_reused_though_that_has_left_the_window(logs):
    engines = Engines(layers=Layers((9,)))
    first, second = engines.interrupt(submit(range(41), 9), submit([*range(8), *[3] * 33], 9), steps=7)
    engines.memory.slots[engines.pages[first.key][1], 0] = 49
    assert [engines.finish(second), engines.finish(first)] == [4, 8]


def test_nan_in_a_page_that_has_left_the_window_is_evicted_too(logs):
    engines = Engines(layers=Layers((0, 9)))
    engines.finish(submit(range(9), 1))
    [page] = engines.engine.kv_cache.find_prefix(Sequence(submit(range(5), 1), list(range(5)))).tables[1].pages
    engines.memory.slots[page, 3] = NAN
    engines.finish(submit(range(45), 3))
    engines.finish(submit([*range(8), 3], 3))
    assert [line["event"] for line in logs] == ["Logits are not finite"]
