"""The back end that gathers each context out of its pages for torch's own attention. It runs on any device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, AttentionMetadata, Span
from mainstay.engine.attention.sdpa import DensePrefill, sdpa
from mainstay.engine.device.transfers import upload
from mainstay.engine.kv_cache import fp8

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
    """A group of decodes under one window, with their contexts padded to one length. A tensor is [rows, context]."""

    slots: Tensor  # a padding slot repeats its row's first, so it is safe to read
    is_padding: Tensor
    is_hidden: Tensor  # it is padding, or has left the window
    mask: Tensor | None = None  # made by the first layer that needs it

    @property
    def tokens(self) -> int:
        return len(self.slots)

    def attend(self, q: Tensor, layer: AttentionLayer, back_end: AttentionBackend[Any]) -> Tensor:
        copies = [fp8.read(tensor, self.slots, q.dtype).transpose(1, 2) for tensor in back_end.by_slot[layer.index]]
        if self.mask is None:
            self.mask = q.new_zeros(self.slots.shape).masked_fill_(self.is_hidden, -torch.inf)[:, None, None]
        # The query heads that share a KV head stand as that head's queries.
        queries = q.unflatten(1, (layer.kv_heads, -1))
        sinks = None if layer.sinks is None else layer.sinks.view(layer.kv_heads, -1)
        return sdpa(queries, copies[0], copies[-1], self.mask, layer, sinks).flatten(1)


@dataclass
class GatherMetadata(AttentionMetadata):
    """A batch, as groups of decodes and single prefills, in the order of their tokens."""

    groups: list[list[Span]]
    parts: dict[int, list[PaddedDecodes | DensePrefill]] = field(default_factory=dict)  # by sliding window


class GatherAttention(AttentionBackend[GatherMetadata]):
    """The last resort: it needs no kernel, but copies every context in every layer."""

    name = "gather"
    decode_group = PaddedDecodes

    def plan(self, spans: list[Span]) -> GatherMetadata:
        return GatherMetadata(self.slot_mapping(spans), list(groups(spans)))

    def attend(self, q: Tensor, layer: AttentionLayer, metadata: GatherMetadata) -> Tensor:
        if layer.window not in metadata.parts:
            metadata.parts[layer.window] = [self._part(group, layer.window) for group in metadata.groups]
        parts = metadata.parts[layer.window]
        if len(parts) == 1:
            return parts[0].attend(q, layer, self)
        queries = q.split([part.tokens for part in parts])
        return torch.cat([part.attend(own, layer, self) for part, own in zip(parts, queries, strict=True)])

    def _part(self, group: list[Span], window: int) -> PaddedDecodes | DensePrefill:
        if group[0].size > 1:
            return DensePrefill(group[0], self.page_table(group)[0])
        device = self.hardware.device
        group = [span.within(window, self.page_tokens) for span in group]
        offsets = torch.arange(self.page_tokens, device=device)
        slots = (self.page_table(group)[:, :, None] * self.page_tokens + offsets).flatten(1)
        new_positions = upload([span.start for span in group], device)
        distances = new_positions[:, None] - torch.arange(slots.shape[1], device=device)
        is_padding = distances < 0
        is_hidden = is_padding | (distances >= window) if window else is_padding
        return self.decode_group(torch.where(is_padding, slots[:, :1], slots), is_padding, is_hidden)
