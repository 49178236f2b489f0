"""Each Triton kernel against its reference."""

from dataclasses import replace

import pytest
import torch
from msgspec import structs

from mainstay.engine.attention.base import Span
from mainstay.engine.attention.triton import TritonAttention
from mainstay.engine.kernels import selfcheck
from mainstay.engine.layers.ops import Operators, with_fused
from mainstay.engine.layers.rotary import Angles
from mainstay.engine.protocol.model_config import AttentionShape, RopeConfig
from tests.engine.attention.ragged import (
    PAGE,
    UNLIKE_LAYERS,
    assert_equals_reference,
    assert_layers_equal_reference,
    one_layer,
    shape_of,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "capability"),
    [
        (shape_of(4, 2, 64), 86),
        (shape_of(3, 1, 80, windows=(PAGE + 3,)), 90),
        (shape_of(2, 2, 128, score_cap=1.5), 86),
        (shape_of(2, 1, 256, windows=(40,), score_cap=3.0), 75),
        (shape_of(2, 1, 96, windows=(1,)), 75),
    ],
    ids=["grouped", "window", "cap", "t4-own-prefill", "t4-torch-prefill"],
)
def test_triton_attention_over_ragged_batches_and_page_edges(card, shape, capability):
    card = card if card.is_gpu else replace(card, capability=capability)
    firsts = [1, PAGE - 1, PAGE, 4 * PAGE + 1, 135]
    assert_equals_reference(TritonAttention, shape, card, firsts, steps=4, operators=with_fused(["rotate_store"]))


def test_triton_attention_with_more_heads_to_a_group_than_a_tile_has_rows(card):
    assert_equals_reference(TritonAttention, shape_of(40, 1, 64), card, [3], steps=2)


@pytest.mark.parametrize(
    ("shapes", "capability"),
    [
        (UNLIKE_LAYERS, 86),
        ([AttentionShape(2, 1, 576, latent_size=512), AttentionShape(1, 1, 23, 40, 0.0, True, latent_size=9)], 90),
        ([AttentionShape(18, 1, 320, latent_size=288), AttentionShape(1, 1, 64, 40, has_sinks=True)], 75),
    ],
    ids=["unlike", "latent", "t4"],
)
def test_triton_sinks_wide_heads_and_latents_in_split_contexts_though_passed_pages_are_gone(card, shapes, capability):
    card = card if card.is_gpu else replace(card, capability=capability, processors=3)
    assert_layers_equal_reference(TritonAttention, shapes, card, [2, 70])


@pytest.mark.parametrize("processors", [1, 2, 200])
def test_triton_decode_in_any_number_of_parts(card, processors):
    card = replace(card, processors=processors, capability=card.capability or 90)
    assert_equals_reference(TritonAttention, shape_of(1, 1, 64, windows=(200,)), card, [64, 330], steps=2)


@pytest.mark.parametrize("length", [1, 5])
def test_triton_attention_passes_on_nan_from_a_slot_that_was_written(card, length):
    card = replace(card, capability=card.capability or 90)
    attention, layer = one_layer(TritonAttention, shape_of(1, 1, 64), card, 2, PAGE)
    keys, values = attention.cache.layers[0]
    values.zero_()
    keys.zero_()[1, 0] = torch.nan
    ones = keys.new_ones(length, 3, 64)
    angles = Angles(ones[:, :1].clone(), ones[:, :1].clone())
    assert attention.forward_fused(ones, angles, None, layer, attention.plan([Span(3, 3 + length, [1])])).isnan().all()


@pytest.mark.parametrize("kernel", Operators._fields)
@pytest.mark.parametrize(
    ("hidden", "mlp", "heads", "size", "traits"),
    [
        (64, 96, 4, 16, {}),
        (576, 1536, 9, 80, {}),
        (4096, 2049, 33, 256, {}),
        (576, 1536, 9, 80, {"gelu": True, "float32_residual": True, "qk_norm": True}),
        (64, 96, 4, 96, {"rotary": RopeConfig(1e4, partial_rotary_factor=0.75), "qk_norm": True}),
    ],
)
def test_triton_fused_kernels(card, kernel, hidden, mlp, heads, size, traits):
    shape = structs.replace(shape_of(heads, 3, size), hidden_size=hidden, mlp_size=mlp, **traits)
    assert selfcheck.error_of(kernel, shape, card) <= 2 * max(torch.finfo(card.dtype).eps, 1e-6)
