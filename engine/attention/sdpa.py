"""Attention by torch's `scaled_dot_product_attention`, over a context that has been copied out of its pages."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, Span
from mainstay.engine.layers.ops import soft_capped

# On a GPU torch copies a mask whose rows are not aligned to this, and that memory would not have been profiled.
_MASK_ALIGNMENT = 16


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: AttentionLayer) -> Tensor:
    """Return attention with `mask` added to the scores. With no mask it is causal. A soft cap always needs one."""
    if not layer.soft_cap:
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=layer.scale)
    assert mask is not None
    scores = (q * layer.scale @ k.mT).float()
    scores = soft_capped(scores, layer.soft_cap) + mask
    return scores.softmax(-1).to(v.dtype) @ v


@dataclass
class DensePrefill:
    """One sequence's prefill."""

    span: Span
    pages: Tensor
    masks: dict[int, Tensor] = field(default_factory=dict)  # by sliding window

    @property
    def tokens(self) -> int:
        return self.span.size

    def attend(self, q: Tensor, layer: AttentionLayer, back_end: AttentionBackend[Any]) -> Tensor:
        span = self.span
        # The KV heads stand as the batch, so that each is shared by its query heads without a copy.
        q = q.unflatten(1, (layer.kv_heads, -1)).permute(1, 2, 0, 3)
        keys, values = back_end.read_pages(layer, self.pages[: -(-span.end // back_end.page_tokens)])
        keys = keys[:, None, : span.end].expand(-1, q.shape[1], -1, -1)
        values = values[:, None, : span.end].expand(-1, q.shape[1], -1, -1)
        out = sdpa(q, keys, values, self._mask(layer, like=keys), layer)
        return out.permute(2, 0, 1, 3).reshape(span.size, -1)

    def _mask(self, layer: AttentionLayer, like: Tensor) -> Tensor | None:
        span = self.span
        if not (span.start or layer.window or layer.soft_cap):
            return None
        if layer.window not in self.masks:
            hidden = like.new_full((span.size, span.end + -span.end % _MASK_ALIGNMENT), -torch.inf)
            before_window = hidden.tril(span.start - layer.window) if layer.window else 0
            future = hidden.triu_(span.start + 1)
            self.masks[layer.window] = future.add_(before_window)[:, : span.end]
        return self.masks[layer.window]
