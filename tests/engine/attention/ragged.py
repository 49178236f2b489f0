"""Drives an attention back end and the reference through the same ragged steps."""

import random
from dataclasses import dataclass

import torch

from mainstay.engine.attention.base import Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.layers import rotary
from mainstay.engine.layers.ops import PLAIN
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


def assert_equals_reference(back_end, shape, hardware, firsts, steps, operators=PLAIN, page=PAGE):
    rng, width = random.Random(shape.heads), -(-(max(firsts) + 21 * steps) // page)
    torch.manual_seed(0)
    pages, device, dtype = width * len(firsts), hardware.device, hardware.activations
    tested = back_end(shape, hardware, pages, page, operators)
    reference = ReferenceAttention(shape, hardware, pages, page)
    tested.memory.fill_(torch.nan)
    free = rng.sample(range(pages), pages)
    spans = [Span(0, first, [free.pop() for _ in range(width)]) for first in firsts]
    tolerance = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}[hardware.dtype]
    for step in range(steps):
        positions = torch.tensor([position for span in spans for position in range(span.start, span.end)])
        angles = rotary.angles(positions.to(device), rotary.frequencies(shape.rotary, shape.head_size, device), dtype)
        qkv = torch.randn(len(positions), shape.heads + 2 * shape.kv_heads, shape.head_size).to(device, dtype)
        wanted = reference.prepare(spans)(0, qkv, angles, None)
        torch.testing.assert_close(tested.prepare(spans)(0, qkv, angles, None), wanted, atol=tolerance, rtol=tolerance)
        sizes = [1] if step == 0 else [1, 1, 1, 2, 21]
        spans = [Span(span.end, span.end + rng.choice(sizes), span.pages) for span in spans]
        if step % 3 != 2:
            spans.sort(key=lambda span: (span.size > 1, span.end))
