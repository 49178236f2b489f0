from types import SimpleNamespace

import pytest
import torch
from transformers import Gemma2Config
from transformers.masking_utils import sliding_window_causal_mask_function
from transformers.models.gemma2.modeling_gemma2 import Gemma2Attention, Gemma2RotaryEmbedding
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from mainstay.engine.attention import gather, sdpa
from mainstay.engine.attention.base import Span
from mainstay.engine.attention.gather import GatherAttention
from mainstay.engine.attention.in_place import InPlaceAttention
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import selfcheck
from mainstay.engine.layers.rotary import RotaryEmbedding
from tests.engine.attention.ragged import (
    LATENT_LAYERS,
    PAGE,
    UNLIKE_LAYERS,
    assert_equals_reference,
    assert_layers_equal_reference,
    layer_of,
    one_layer,
    shape_of,
    with_layers,
)

CPU = Hardware(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("back_end", [InPlaceAttention, GatherAttention])
@pytest.mark.parametrize(
    "shape",
    [
        shape_of(9, 3, 64),
        shape_of(4, 4, 24, windows=(PAGE + 3,)),
        shape_of(8, 1, 128, score_cap=1.5),
        shape_of(6, 2, 32, windows=(1,), score_cap=3.0),
    ],
)
def test_ragged_steps_across_page_edges_equal_the_reference(back_end, shape):
    assert_equals_reference(back_end, shape, CPU, [1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, 700], steps=8)


@torch.inference_mode()
def test_the_reference_s_window_and_soft_cap_are_those_of_transformers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = Gemma2Config(**sizes, query_pre_attn_scalar=16, attn_logit_softcapping=1.5, attn_implementation="eager")
    layer, x, positions = Gemma2Attention(config, 0), 3 * torch.randn(1, 30, 64), torch.arange(30)
    visible = sliding_window_causal_mask_function(7)(0, 0, positions[:, None], positions)
    wanted, _ = layer(x, Gemma2RotaryEmbedding(config)(x, positions[None]), torch.where(visible, 0, -torch.inf))

    shape = shape_of(4, 2, 16, windows=(7,), score_cap=1.5)
    qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1).view(30, -1, 16)
    angles = RotaryEmbedding(shape.rotary, 16).angles(positions, None, torch.float32)
    reference, ours = one_layer(ReferenceAttention, shape, CPU, 2, PAGE)
    attended = reference.forward_fused(qkv, angles, None, ours, reference.plan([Span(0, 30, [1, 0])]))
    torch.testing.assert_close(layer.o_proj(attended), wanted[0])


@pytest.mark.parametrize("back_end", [InPlaceAttention, GatherAttention])
def test_sinks_and_unlike_layers_equal_the_reference_though_passed_pages_are_gone(back_end, monkeypatch):
    monkeypatch.setattr(sdpa, "_SCORES_AT_ONCE", 4000)
    assert_layers_equal_reference(back_end, UNLIKE_LAYERS, CPU, [1, PAGE, 55, 100])


def test_gather_serves_the_latents_that_in_place_leaves_to_it():
    assert "no latent attention" in InPlaceAttention.objection(with_layers(*LATENT_LAYERS), CPU)
    assert_layers_equal_reference(GatherAttention, LATENT_LAYERS, CPU, [1, PAGE, 75])


def test_the_reference_s_sinks_are_those_of_transformers():
    torch.manual_seed(0)
    layer = layer_of(0, UNLIKE_LAYERS[0], CPU.device)
    q, k, v = torch.randn(9, 8, 64).split([4, 2, 2], 1)
    module = SimpleNamespace(num_key_value_groups=2, sinks=layer.sinks, training=False)
    by_head = (each.transpose(0, 1)[None] for each in (q, k, v))
    wanted, _ = eager_attention_forward(module, *by_head, torch.full((9, 9), -torch.inf).triu(1), layer.scale)
    reference = selfcheck.with_new_cache(ReferenceAttention, [layer], CPU, 1, PAGE)
    torch.testing.assert_close(
        reference.forward(q, k, v, layer, reference.plan([Span(0, 9, [0])])), wanted[0].flatten(1)
    )


def test_one_long_context_does_not_pad_the_short_ones():
    spans = [Span(length - 1, length, []) for length in [*range(100, 163), 3000]]
    assert [len(group) for group in gather.groups(spans)] == [63, 1]


def test_a_group_is_bounded():
    spans = [Span(8191, 8192, [])] * 20
    assert [len(group) for group in gather.groups(spans)] == [8, 8, 4]
