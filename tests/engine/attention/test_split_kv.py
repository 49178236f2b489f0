"""How contexts are divided among a launch's programs."""

import random

import pytest
import torch

from mainstay.engine.attention import split_kv
from mainstay.engine.attention.base import AttentionLayer, Span

H100_HELPERS = 66  # of a decode with 8 KV heads


def parts(lengths, helpers=H100_HELPERS, window=0):
    division = split_kv.divide(split_kv.decode_tiles(torch.tensor(lengths, dtype=torch.int32)), window, helpers, 64)
    assert {tensor.dtype for tensor in division} == {torch.int32}
    owned = torch.bincount(division.owners, minlength=len(lengths))[: len(lengths)]
    assert owned.cumsum(0).tolist() == division.helper_ends.tolist()
    return (owned + 1).tolist()


@pytest.mark.parametrize(("rows", "short", "wanted"), [(64, 256, 32), (127, 1000, 14)])
def test_only_the_long_context_among_short_ones_is_split(rows, short, wanted):
    assert parts([short] * rows + [32_000]) == [1] * rows + [wanted]


def test_a_small_batch_is_split_and_a_large_one_is_not():
    assert (parts([1000]), parts([1000] * 8), parts([1000] * 128)) == ([16], [9] * 8, [1] * 128)


def test_what_has_left_the_window_does_not_count():
    assert parts([128] * 127 + [32_000], window=128) == [1] * 128


def test_the_helpers_never_run_out():
    rng = random.Random(0)
    for _ in range(200):
        lengths = [rng.choice([0, 1, 64, 65, rng.randrange(1 << 20)]) for _ in range(rng.randint(1, 40))]
        helpers = rng.choice([1, 2, 66, 528])
        counts = parts(lengths, helpers)
        assert sum(counts) - len(lengths) <= helpers
        assert max(counts) <= split_kv.MAX_PARTS


def test_a_short_chunk_on_a_long_prefix_is_split_beside_a_fresh_prompt():
    tiles = split_kv.tiles_of([Span(0, 1024, []), Span(32_000, 32_016, [])], tile_tokens=32)
    assert tiles[0] == (1, 1024, 32_000, 32_016)
    division = split_kv.divide(torch.tensor(tiles, dtype=torch.int32), 0, 33, 256)
    assert division.helper_ends.tolist() == [21] * 33


def test_each_forward_pass_divides_again_once_for_each_window():
    divisions, made = split_kv.Divisions(), iter(range(99))
    layers = [AttentionLayer(index, 4, 2, 64, 1.0, window) for index, window in enumerate([0, 9, 0, 9])]
    assert [divisions.of(layer, True, made.__next__) for layer in layers * 2] == [0, 1, 0, 1, 2, 3, 2, 3]
