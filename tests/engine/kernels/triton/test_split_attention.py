"""Triton's attention on split contexts, on the fixed plan of a graph, and on an FP8 cache."""

from dataclasses import replace

import pytest
import torch

from mainstay.engine.attention.base import Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.attention.triton import TritonAttention
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.triton import fused
from mainstay.engine.kv_cache import fp8
from mainstay.engine.layers.rotary import Angles
from mainstay.engine.protocol.model_config import AttentionShape
from tests.engine.attention.ragged import PAGE, layer_of, shape_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # numpy warns of NaN

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LONG, SHORT, OTHER = list(range(39, 1, -1)), [1], [0]


def with_prefix(card, shape, tokens):
    """The tested back end and the reference, each with the same first tokens of the sequence on `LONG`."""
    torch.manual_seed(0)
    layer = layer_of(0, shape, card.device)
    back_ends = [
        selfcheck.with_new_cache(kind, [layer], card, 40, PAGE) for kind in (TritonAttention, ReferenceAttention)
    ]
    _, k, v = random_qkv(card, layer, tokens)
    for back_end in back_ends:
        back_end.store(k, v, layer, back_end.plan([Span(0, tokens, LONG)]))
    return *back_ends, layer


def random_qkv(card, layer, tokens):
    counts = layer.heads, layer.kv_heads, layer.kv_heads
    return [torch.randn(tokens, count, layer.head_size).to(card.device, card.activations) for count in counts]


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        (AttentionShape(7, 1, 32, has_sinks=True), None),
        (AttentionShape(2, 2, 16, window=400, score_cap=2.0), E5M2),
        (AttentionShape(3, 1, 24, latent_size=16), E4M3),
    ],
    ids=["sinks", "window", "latent"],
)
def test_one_fixed_plan_serves_unlike_steps_whose_long_contexts_are_split(card, shape, kind):
    card = replace(card, processors=8, capability=card.capability or 86, kv_cache_dtype=kind)
    tested, reference, layer = with_prefix(card, shape, 540)
    plan = tested.fixed_plan(max_tokens=64, max_rows=4, longest_context=600)
    metadata = plan.metadata(32)
    steps = [
        [],
        [Span(0, 1, SHORT), Span(540, 565, LONG), Span(0, 3, OTHER)],
        [Span(1, 3, SHORT), Span(565, 566, LONG)],
    ]
    split_steps = 0
    for spans in steps:
        plan.fill(spans, 32)
        q, k, v = random_qkv(card, layer, 32)
        got = tested.forward(q, k, v, layer, metadata)
        tokens = sum(span.size for span in spans)
        assert not got[tokens:].any()
        if spans:
            wanted = reference.forward(q[:tokens], k[:tokens], v[:tokens], layer, reference.plan(spans))
            assert selfcheck.distance(got[:tokens], wanted) < selfcheck.tolerance(card.dtype) / 2
        split_steps += any(division.helper_ends[-1] for _, division in metadata.divisions._made.values())
    assert split_steps == 2


@pytest.mark.parametrize("kind", [E4M3, E5M2])
def test_the_store_rounds_every_float16_to_the_fp8_that_torch_does(card, kind):
    numbers = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).to(card.device, card.dtype).view(16, 1, -1)
    keys, values, wanted = torch.empty(3, *numbers.shape, dtype=kind, device=card.device)
    slots, ones = torch.arange(16, device=card.device), torch.ones_like(numbers)
    fused.rotate_store(torch.cat([ones, ones, numbers], 1), Angles(ones, ones), None, keys, values, slots)
    fp8.write(wanted, slots, numbers)
    torch.testing.assert_close(values.float(), wanted.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [E4M3, E5M2])
def test_every_fp8_is_read_exactly_without_the_instruction(card, kind):
    card = replace(card, capability=86, kv_cache_dtype=kind)
    layer = layer_of(0, AttentionShape(1, 1, 256), card.device)
    tested = selfcheck.with_new_cache(TritonAttention, [layer], card, 1, PAGE)
    numbers = torch.arange(256, dtype=torch.uint8, device=card.device).view(kind)
    keys, values = tested.by_slot[0]
    keys.view(torch.uint8)[0], values[0] = 0, numbers
    got = tested.attend(keys.new_ones(1, 1, 256, dtype=card.dtype), layer, tested.plan([Span(0, 1, [0])]))
    torch.testing.assert_close(got[0].float(), numbers.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("card", ["float16"], indirect=True)
def test_the_self_check_passes_on_fp8_and_sees_a_store_that_does_not_saturate(card, monkeypatch):
    card = replace(card, capability=card.capability or 90, kv_cache_dtype=E4M3)
    shape, allowed = shape_of(1, 1, 16), selfcheck.tolerance(card.dtype)
    assert selfcheck.error_of("rotate_store", shape, card) < allowed
    assert selfcheck.error_of("triton", shape, card, ("rotate_store",)) < allowed
    right = fused.rotate_store

    def overflowing(qkv, angles, norms, keys, values, slots):
        is_beyond = qkv[:, -1:].abs() > 448
        q = right(qkv, angles, norms, keys, values, slots)
        if fp8.is_fp8(values.dtype):
            values.view(torch.uint8)[is_beyond] = 0x7F
        return q

    monkeypatch.setattr(fused, "rotate_store", overflowing)
    assert selfcheck.error_of("rotate_store", shape, card) == torch.inf
