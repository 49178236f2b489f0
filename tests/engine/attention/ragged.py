"""Drives an attention back end and the reference through the same ragged steps."""

import random
from dataclasses import dataclass

import torch

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.selfcheck import with_new_cache
from mainstay.engine.layers.ops import PLAIN, split_and_rotate
from mainstay.engine.layers.rotary import RotaryEmbedding
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig

PAGE = 16


@dataclass(frozen=True)
class LikeAGpu(Hardware):
    """A CPU that keeps its activations in 16 bits too."""

    @property
    def activations(self):
        return self.dtype


def shape_of(heads, kv_heads, size, **more):
    return ModelConfig(1, 1, 1, heads, kv_heads, size, 1, 1, 1e-5, RopeConfig(1e4), **more)


def one_layer(back_end, shape, hardware, pages, page):
    layer = AttentionLayer.of(shape, 0)
    return with_new_cache(back_end, [layer], hardware, pages, page), layer


def assert_equals_reference(back_end, shape, hardware, firsts, steps, operators=PLAIN, page=PAGE):
    rng, width = random.Random(shape.heads), -(-(max(firsts) + 21 * steps) // page)
    torch.manual_seed(0)
    pages, device, dtype = width * len(firsts), hardware.device, hardware.activations
    layer, rotary = AttentionLayer.of(shape, 0), RotaryEmbedding(shape.rotary, shape.head_size)
    rotary.move_to(device)
    tested = with_new_cache(back_end, [layer], hardware, pages, page, operators)
    unfused = with_new_cache(back_end, [layer], hardware, pages, page)
    reference = with_new_cache(ReferenceAttention, [layer], hardware, pages, page)
    free = rng.sample(range(pages), pages)
    spans = [Span(0, first, [free.pop() for _ in range(width)]) for first in firsts]
    tolerance = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}[hardware.dtype]
    for step in range(steps):
        positions = torch.tensor([position for span in spans for position in range(span.start, span.end)])
        angles = rotary.angles(positions.to(device), None, dtype)
        qkv = torch.randn(len(positions), shape.heads + 2 * shape.kv_heads, shape.head_size).to(device, dtype)
        q, k, v = split_and_rotate(qkv, angles, None, shape.kv_heads)
        wanted = reference.forward(q, k, v, layer, reference.plan(spans))
        if step < 2:  # the prefills and the first decodes are enough for the path that differs only in its store
            got = unfused.forward(q, k, v, layer, unfused.plan(spans))
            torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)
        got = tested.forward_fused(qkv, angles, None, layer, tested.plan(spans))
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)
        sizes = [1] if step == 0 else [1, 1, 1, 2, 21]
        spans = [Span(span.end, span.end + rng.choice(sizes), span.pages) for span in spans]
        if step % 3 != 2:
            spans.sort(key=lambda span: (span.size > 1, span.end))
