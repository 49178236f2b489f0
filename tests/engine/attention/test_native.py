"""The compiled CPU back end on sinks, wide heads and latents."""

import pytest
import torch

from mainstay.engine.attention.base import Span
from mainstay.engine.attention.cpu import CpuAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.cpu import library
from mainstay.engine.protocol.model_config import AttentionShape
from tests.engine.attention.ragged import (
    LATENT_LAYERS,
    UNLIKE_LAYERS,
    assert_layers_equal_reference,
    layer_of,
    with_layers,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize("shapes", [UNLIKE_LAYERS, LATENT_LAYERS], ids=["unlike", "latent"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_layers_equal_the_reference_though_passed_pages_are_gone(build, monkeypatch, shapes, dtype):
    monkeypatch.setattr(library, "has_pairs", lambda: True)
    assert_layers_equal_reference(CpuAttention, shapes, Hardware(CPU, dtype), [1, 33, 270], page=32)


@pytest.mark.parametrize("shape", [UNLIKE_LAYERS[0], LATENT_LAYERS[1]], ids=["window", "latent"])
def test_a_token_s_output_is_the_same_to_the_bit_in_a_prefill_and_in_a_decode_on_more_threads(
    build, monkeypatch, shape
):
    layer = layer_of(0, shape, CPU)
    attention = selfcheck.with_new_cache(CpuAttention, [layer], Hardware(CPU, torch.float32), 10, 32)
    pages = list(range(10))
    q = torch.randn(300, layer.heads, layer.head_size)
    k, v = torch.randn(2, 300, layer.kv_heads, layer.head_size)
    prefilled = attention.forward(q, k, v, layer, attention.plan([Span(0, 300, pages)]))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for position in (71, 263, 299):
        decoded = attention.attend(q[position, None], layer, attention.plan([Span(position, position + 1, pages)]))
        assert torch.equal(decoded[0], prefilled[position])


def test_a_head_that_is_too_large_is_left_to_the_next_back_end(build):
    hardware = Hardware(CPU, torch.float32)
    assert CpuAttention.objection(with_layers(*LATENT_LAYERS), hardware) is None
    too_large = with_layers(AttentionShape(1, 1, 64), AttentionShape(1, 1, 577))
    assert CpuAttention.objection(too_large, hardware) == "it takes heads of up to 576, and this model's are 577"
