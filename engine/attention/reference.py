"""Attention as the textbook has it, one sequence at a time. The other back ends are checked against it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, AttentionMetadata, Span
from mainstay.engine.kv_cache import fp8


@dataclass
class ReferenceMetadata(AttentionMetadata):
    """A batch, as its spans."""

    spans: list[Span]


class ReferenceAttention(AttentionBackend[ReferenceMetadata]):
    """The shortest back end, and the slowest."""

    name = "reference"

    def plan(self, spans: list[Span]) -> ReferenceMetadata:
        return ReferenceMetadata(self.slot_mapping(spans), spans)

    def attend(self, q: Tensor, layer: AttentionLayer, metadata: ReferenceMetadata) -> Tensor:
        queries = q.split([span.size for span in metadata.spans])
        return torch.cat([self._one(own, layer, span) for own, span in zip(queries, metadata.spans, strict=True)])

    def _one(self, q: Tensor, layer: AttentionLayer, span: Span) -> Tensor:
        context = self.slot_mapping([span._replace(start=0)])
        group_size = layer.heads // layer.kv_heads
        copies = [fp8.read(tensor, context, torch.float32) for tensor in self.by_slot[layer.index]]
        cached = [copy.float().repeat_interleave(group_size, 1) for copy in copies]
        keys = cached[0]
        values = keys[..., : layer.latent_size] if layer.latent_size else cached[1]
        scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * layer.scale
        if layer.soft_cap:
            scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
        positions = torch.arange(span.end, device=q.device)
        distances = positions[span.start :, None] - positions
        is_visible = (distances >= 0) & (distances < (layer.window or span.end))
        scores = scores.masked_fill(~is_visible, -torch.inf)
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, len(q), 1)], -1)
        probabilities = scores.softmax(-1)[..., : span.end]
        return torch.einsum("hqk,khd->qhd", probabilities, values).flatten(1).to(q.dtype)
