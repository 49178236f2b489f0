"""Each back end's checksums, held to what its own `store` writes."""

import pytest
import torch

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.registry import BACK_ENDS
from mainstay.engine.device.hardware import Hardware, dtype_name
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.spec import KVCacheConfig, RecurrentStateSpec
from tests.engine.attention.ragged import LikeAGpu

# Layers of three forms, with head sizes that fill no whole vector, and no whole word.
LAYERS = [
    AttentionLayer(index, 4, kv_heads, size, 1.0)
    for index, (kv_heads, size) in enumerate([(2, 24), (2, 24), (1, 64), (1, 7)])
]
LATENT_LAYER = AttentionLayer(len(LAYERS), 4, 1, 40, 1.0, latent_size=32)
SLOTS = list(range(96))
NATIVE = [
    ("native", dtype, pairs, build)
    for build in library.builds()
    for dtype, pairs in [
        (torch.float32, False),
        (torch.float16, False),
        (torch.bfloat16, False),
        (torch.bfloat16, True),
    ]
]


@pytest.fixture(
    params=[
        ("gather", torch.float32, False, None),
        ("gather", torch.float16, False, None),
        ("in-place", torch.float32, False, None),
        *NATIVE,
    ],
    ids=lambda case: f"{case[0]}-{case[1]}-{case[2]}-{case[3] and case[3].name}",
)
def attention(request, monkeypatch):
    name, dtype, pairs, build = request.param
    monkeypatch.setattr(library, "has_pairs", lambda: pairs)
    if build:
        monkeypatch.setattr(library, "best", lambda: build)
    torch.manual_seed(0)
    hardware = (LikeAGpu if name == "gather" else Hardware)(torch.device("cpu"), dtype)
    attention = on_a_cache_of(BACK_ENDS[name], layers_of(name), hardware)
    store(attention, 0, 96)
    return attention


def layers_of(back_end):
    return LAYERS if back_end == "in-place" else [*LAYERS, LATENT_LAYER]


def on_a_cache_of(back_end, layers, hardware):
    """The cache has one more layer, with no pages."""
    specs = [layer.cache_spec(dtype_name(back_end.cache_dtype(hardware))) for layer in layers]
    config = KVCacheConfig([*specs, RecurrentStateSpec("float32", (2, 3))], 3, 32)
    return back_end(storage.KVCache(config, storage.allocate(config, hardware.device)), hardware)


def store(attention, start, end):
    for layer in layers_of(attention.name):
        keys, values = torch.randn(2, end - start, layer.kv_heads, layer.head_size).to(attention.hardware.activations)
        attention.store(keys, values, layer, attention.plan([Span(start, end, [0, 1, 2])]))


def changed(attention, before):
    return (attention.checksums(SLOTS) != before).nonzero().flatten().tolist()


def test_a_slot_s_checksum_is_the_same_however_it_is_asked_for(attention):
    together = attention.checksums(SLOTS)
    shuffled = torch.randperm(96).tolist()
    assert attention.checksums(shuffled).tolist() == together[shuffled].tolist()
    assert len(set(together.tolist())) == 96
    assert 0 <= together.min() <= together.max() < 1 << 47


def test_a_cache_with_no_pages_has_checksums_of_zero(attention):
    assert on_a_cache_of(type(attention), [], attention.hardware).checksums([0, 40]).tolist() == [0, 0]


@pytest.mark.parametrize("position", [31, 32, 33, 34])
def test_writing_a_token_changes_its_checksum_and_no_earlier_one(attention, position):
    before = attention.checksums(SLOTS)
    store(attention, position, position + 1)
    assert changed(attention, before) in ([position], [position, position + 1])  # a pair's other half is cleared


def test_any_flipped_bit_of_a_page_changes_the_checksum_of_one_of_its_slots(attention):
    before = attention.checksums(SLOTS)
    for tensor in attention.cache.tensors():
        page = tensor[1].view(torch.uint8).flatten()
        for at in [0, len(page) - 1, *torch.randint(len(page), (40,)).tolist()]:
            bit = 1 << at % 8
            page[at] ^= bit
            [slot] = changed(attention, before)
            assert 32 <= slot < 64
            page[at] ^= bit


@pytest.mark.parametrize("damage", ["negate", "zero", "swap layers", "swap keys and values"])
def test_damage_with_a_pattern_does_not_cancel_out(attention, damage):
    before = attention.checksums(SLOTS)
    first_keys, first_values, second_keys, second_values, *_ = (tensor[1] for tensor in attention.cache.tensors())
    swaps = {
        "swap layers": [(first_keys, second_keys), (first_values, second_values)],
        "swap keys and values": [(first_keys, first_values)],
    }
    for one, other in swaps.get(damage, []):
        held = one.clone()
        one.copy_(other)
        other.copy_(held)
    if damage not in swaps:
        first_values.mul_(-1 if damage == "negate" else 0)
    assert changed(attention, before) == list(range(32, 64))
