"""Attention by torch's `scaled_dot_product_attention`, over a context that has been copied out of its pages."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, Span
from mainstay.engine.layers.ops import soft_capped, softmax_with_sinks

# On a GPU torch copies a mask whose rows are not aligned to this, and that memory would not have been profiled.
_MASK_ALIGNMENT = 16
# Bounds a prefill's memory where its scores have to be written out.
_SCORES_AT_ONCE = 1 << 26


def is_fused(layer: AttentionLayer) -> bool:
    """Return whether torch's fused kernels can do a layer's softmax. Otherwise all its scores are written out."""
    return not layer.soft_cap and layer.sinks is None


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: AttentionLayer, sinks: Tensor | None) -> Tensor:
    """Return attention with `mask` added to the scores. With no mask it is causal, which only a fused layer may ask.

    `sinks` are the layer's, in a shape that broadcasts to the queries'. Latents are given whole as `v` too, since the
    fused kernels want keys and values of one size.
    """
    if is_fused(layer):
        out = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=layer.scale)
        return out[..., : layer.value_size]
    assert mask is not None
    scores = (q * layer.scale @ k.mT).float()
    scores = soft_capped(scores, layer.soft_cap) + mask
    return softmax_with_sinks(scores, sinks).to(v.dtype) @ v[..., : layer.value_size]


@dataclass
class DensePrefill:
    """One sequence's prefill."""

    span: Span
    pages: Tensor
    is_causal: bool = True  # if not, each token sees up to the span's end
    masks: dict[int, Tensor] = field(default_factory=dict)  # by sliding window

    @property
    def tokens(self) -> int:
        return self.span.size

    def attend(self, q: Tensor, layer: AttentionLayer, back_end: AttentionBackend[Any]) -> Tensor:
        page_tokens = back_end.page_tokens
        span = self.span.within(layer.window, page_tokens)
        first_page = (self.span.end - span.end) // page_tokens
        keys, values = back_end.read_pages(layer, self.pages[first_page : -(-self.span.end // page_tokens)])
        # The KV heads stand as the batch, so that each is shared by its query heads without a copy.
        q = q.unflatten(1, (layer.kv_heads, -1)).permute(1, 2, 0, 3)
        keys = keys[:, None, : span.end].expand(-1, q.shape[1], -1, -1)
        values = values[:, None, : span.end].expand(-1, q.shape[1], -1, -1)
        if is_fused(layer):
            needs_mask = span.start or layer.window or not self.is_causal
            mask = self._mask(span, layer.window, like=keys) if needs_mask else None
            out = sdpa(q, keys, values, mask, layer, sinks=None)
        else:
            sinks = None if layer.sinks is None else layer.sinks.view(layer.kv_heads, -1, 1)
            at_once = max(_SCORES_AT_ONCE // (layer.heads * span.end), 1)
            pieces = zip(q.split(at_once, 2), self._mask(span, layer.window, like=keys).split(at_once), strict=True)
            out = torch.cat([sdpa(queries, keys, values, mask, layer, sinks) for queries, mask in pieces], 2)
        return out.permute(2, 0, 1, 3).reshape(span.size, -1)

    def _mask(self, span: Span, window: int, like: Tensor) -> Tensor:
        if window not in self.masks:
            hidden = like.new_full((span.size, span.end + -span.end % _MASK_ALIGNMENT), -torch.inf)
            before_window = hidden.tril(span.start - window) if window else 0
            future = hidden.triu_(span.start + 1) if self.is_causal else hidden.zero_()
            self.masks[window] = future.add_(before_window)[:, : span.end]
        return self.masks[window]
