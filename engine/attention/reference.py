"""Attention as the textbook has it, one sequence at a time. The other back ends are checked against this."""

from functools import partial

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttendPart, AttentionBackend, Span


class ReferenceAttention(AttentionBackend):
    name = "reference"

    def parts(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        return [(span.size, partial(self._attend, span)) for span in spans]

    def _attend(self, span: Span, layer: int, q: Tensor) -> Tensor:
        shape, slots = self.shape, self.slots(span, 0)
        sharers = shape.heads // shape.kv_heads
        keys, values = (each[slots].float().repeat_interleave(sharers, 1) for each in self.by_slot[layer])
        scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * shape.scale
        if shape.score_cap:
            scores = shape.score_cap * torch.tanh(scores / shape.score_cap)
        positions = torch.arange(span.end, device=q.device)
        behind = positions[span.start :, None] - positions
        visible = (behind >= 0) & (behind < (shape.window(layer) or span.end))
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1).to(q.dtype)
