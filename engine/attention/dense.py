"""Attention by torch's own operators, over a context that was copied out of its pages."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mainstay.engine.attention.base import AttendPart, AttentionBackend, Span
from mainstay.engine.protocol.model_config import ModelConfig


def capped(scores: Tensor, cap: float) -> Tensor:
    return (scores / cap).tanh_().mul_(cap) if cap else scores


def dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, shape: ModelConfig) -> Tensor:
    """`mask` is added to the scores. With none, attention is causal; a model with a soft cap always needs one."""
    if not shape.score_cap:
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=shape.scale)
    assert mask is not None
    scores = capped((q * shape.scale @ k.mT).float(), shape.score_cap) + mask
    return scores.softmax(-1).to(v.dtype) @ v


def prefill(attention: AttentionBackend, span: Span) -> AttendPart:
    shape, pages = attention.shape, attention.table([span])[0]

    @cache
    def mask(window: int) -> Tensor | None:
        if not (span.start or window or shape.score_cap):
            return None
        # On a GPU torch copies a mask whose rows are not aligned, and that memory would not have been measured.
        hidden = attention.memory.new_full((span.size, span.end + -span.end % 16), -torch.inf)
        past = hidden.tril(span.start - window) if window else 0
        return hidden.triu_(span.start + 1).add_(past)[:, : span.end]

    def attend(layer: int, q: Tensor) -> Tensor:
        # KV heads stand as the batch, so that each is shared by its query heads without a copy.
        q = q.unflatten(1, (shape.kv_heads, -1)).permute(1, 2, 0, 3)
        k, v = (each[:, None, : span.end].expand(-1, q.shape[1], -1, -1) for each in attention.read(layer, pages))
        return dense(q, k, v, mask(shape.window(layer)), shape).permute(2, 0, 1, 3).reshape(span.size, -1)

    return attend
