"""Drives an attention back end and the reference through the same ragged steps."""

import random
from dataclasses import dataclass
from itertools import product

import torch

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.selfcheck import with_new_cache
from mainstay.engine.layers.ops import PLAIN, split_and_rotate
from mainstay.engine.layers.rotary import RotaryEmbedding
from mainstay.engine.protocol.model_config import TRANSFORMERS, AttentionShape, ModelConfig, RopeConfig

PAGE = 16
# Layers of one model: gpt-oss's sinks, Gemma 4's wide heads, and an odd size.
UNLIKE_LAYERS = [
    AttentionShape(4, 2, 64, window=40, has_sinks=True),
    AttentionShape(4, 2, 64, score_cap=2.0, has_sinks=True),
    AttentionShape(2, 1, 512),
    AttentionShape(3, 1, 21, window=40),
]
LATENT_LAYERS = [
    AttentionShape(3, 1, 576, latent_size=512),
    AttentionShape(128, 1, 26, latent_size=18),
    AttentionShape(2, 1, 23, window=40, has_sinks=True, latent_size=9),
]


@dataclass(frozen=True)
class LikeAGpu(Hardware):
    """A CPU that keeps its activations in 16 bits too."""

    @property
    def activations(self):
        return self.dtype


def shape_of(heads, kv_heads, size, **more):
    return ModelConfig(1, 1, 1, heads, kv_heads, size, 1, 1, 1e-5, RopeConfig(1e4), **more)


def with_layers(*shapes):
    """A model of the transformers back end, whose own sizes say nothing."""
    return shape_of(0, 0, 0, model=TRANSFORMERS, cached_layers=shapes)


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


def assert_layers_equal_reference(back_end, shapes, hardware, firsts, steps=3, page=PAGE):
    """The same through `forward`, for layers that share a plan. Pages that leave a layer's window turn to NaN."""
    torch.manual_seed(0)
    device, width = hardware.device, -(-(max(firsts) + 21 * steps) // page)
    layers = [layer_of(index, shape, device) for index, shape in enumerate(shapes)]
    pages = width * len(firsts)
    tested = with_new_cache(back_end, layers, hardware, pages, page)
    reference = with_new_cache(ReferenceAttention, layers, hardware, pages, page)
    spans = [
        Span(0, first, own.tolist()) for first, own in zip(firsts, torch.randperm(pages).split(width), strict=True)
    ]
    tolerance = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}[hardware.dtype]
    for step in range(steps):
        metadata = tested.plan(spans)
        for layer in layers:
            counts = [layer.heads, layer.kv_heads, layer.kv_heads]
            qkv = torch.randn(sum(counts), sum(span.size for span in spans), layer.head_size)
            q, k, v = qkv.to(device, hardware.activations).transpose(0, 1).split(counts, 1)
            v = k[..., : layer.latent_size] if layer.latent_size else v
            for span, tensor in product(spans if layer.window else [], tested.cache.layers[layer.index]):
                tensor[span.pages[: max(span.start - layer.window + 1, 0) // page]] = torch.nan
            wanted = reference.forward(q, k, v, layer, reference.plan(spans))
            torch.testing.assert_close(tested.forward(q, k, v, layer, metadata), wanted, atol=tolerance, rtol=tolerance)
        sizes = [1] * len(spans) if step % 2 == 0 else [1, *[21] * (len(spans) - 1)]
        spans = [Span(span.end, span.end + size, span.pages) for span, size in zip(spans, sizes, strict=True)]


def layer_of(index, shape, device):
    sinks = 2 + 2 * torch.randn(shape.heads).to(device) if shape.has_sinks else None
    sizes = shape.heads, shape.kv_heads, shape.head_size
    return AttentionLayer(index, *sizes, shape.head_size**-0.5, shape.window, shape.score_cap, sinks, shape.latent_size)
