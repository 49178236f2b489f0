"""The back end that gathers each context out of its pages for torch's own attention. It runs on any device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, AttentionMetadata, Span
from mainstay.engine.attention.sdpa import DensePrefill, sdpa
from mainstay.engine.device.transfers import upload

# Bounds the padded context of one group, and with it the memory that a step needs beside the KV cache.
GROUP_TOKENS = 1 << 16
# Padding that costs less than one more group would.
FREE_PADDING_TOKENS = 256


def groups(spans: list[Span]) -> Iterator[list[Span]]:
    """Yield runs of decodes whose contexts have about the same length. Each prefill is a group of its own."""
    group: list[Span] = []
    for span in spans:
        if group and not _can_join(group, span):
            yield group
            group = []
        group.append(span)
    yield group


def _can_join(group: list[Span], span: Span) -> bool:
    are_decodes = span.size == group[0].size == 1
    is_of_like_length = group[-1].end <= span.end <= 2 * group[0].end + FREE_PADDING_TOKENS
    return are_decodes and is_of_like_length and (len(group) + 1) * span.end <= GROUP_TOKENS


@dataclass
class PaddedDecodes:
    """A group of decodes, with their contexts padded to one length. Each tensor is [rows, padded context]."""

    slots: Tensor  # a padding slot repeats its row's first, so it is safe to read
    distances: Tensor  # how far each slot is behind its row's new token; the padding is ahead of it
    masks: dict[int, Tensor] = field(default_factory=dict)  # by sliding window

    @property
    def tokens(self) -> int:
        return len(self.slots)

    def is_hidden(self, window: int) -> Tensor:
        """Return which slots are padding or have left the window."""
        is_padding = self.distances < 0
        return is_padding | (self.distances >= window) if window else is_padding

    def attend(self, q: Tensor, layer: AttentionLayer, back_end: AttentionBackend[Any]) -> Tensor:
        keys, values = (tensor[self.slots].transpose(1, 2) for tensor in back_end.by_slot[layer.index])
        if layer.window not in self.masks:
            mask = keys.new_zeros(self.slots.shape).masked_fill_(self.is_hidden(layer.window), -torch.inf)
            self.masks[layer.window] = mask[:, None, None]
        # The query heads that share a KV head stand as that head's queries.
        queries = q.unflatten(1, (layer.kv_heads, -1))
        return sdpa(queries, keys, values, self.masks[layer.window], layer).flatten(1)


@dataclass
class GatherMetadata(AttentionMetadata):
    """A batch, as groups of decodes and single prefills, in the order of their tokens."""

    parts: list[PaddedDecodes | DensePrefill]


class GatherAttention(AttentionBackend[GatherMetadata]):
    """The last resort: it needs no kernel, but copies every context in every layer."""

    name = "gather"
    decode_group = PaddedDecodes

    def plan(self, spans: list[Span]) -> GatherMetadata:
        parts: list[PaddedDecodes | DensePrefill] = []
        for group in groups(spans):
            if group[0].size == 1:
                parts.append(self._pad(group))
            else:
                parts.append(DensePrefill(group[0], self.page_table(group)[0]))
        return GatherMetadata(self.slot_mapping(spans), parts)

    def attend(self, q: Tensor, layer: AttentionLayer, metadata: GatherMetadata) -> Tensor:
        parts = metadata.parts
        if len(parts) == 1:
            return parts[0].attend(q, layer, self)
        queries = q.split([part.tokens for part in parts])
        return torch.cat([part.attend(own, layer, self) for part, own in zip(parts, queries, strict=True)])

    def _pad(self, group: list[Span]) -> PaddedDecodes:
        device = self.hardware.device
        offsets = torch.arange(self.page_tokens, device=device)
        slots = (self.page_table(group)[:, :, None] * self.page_tokens + offsets).flatten(1)
        new_positions = upload([span.start for span in group], device)
        distances = new_positions[:, None] - torch.arange(slots.shape[1], device=device)
        return self.decode_group(torch.where(distances < 0, slots[:, :1], slots), distances)
