"""The base of the back ends whose kernels read the KV cache in place, through a page table."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, AttentionMetadata, Span
from mainstay.engine.attention.sdpa import DensePrefill
from mainstay.engine.attention.split_kv import Divisions
from mainstay.engine.device.transfers import upload


@dataclass
class Decodes:
    """The sequences of a batch that have one new token each.

    A CUDA graph refills these tensors before each replay, so the host must never read their values.
    """

    page_table: Tensor
    context_lengths: Tensor  # counting the new token
    tiles: Tensor | None = None  # a kernel's list of work, made by the first layer that needs it
    divisions: Divisions = field(default_factory=Divisions)

    @cached_property
    def query_starts(self) -> Tensor:
        """Where each sequence's queries begin, and then their total. A graph's warm-up run makes it."""
        return torch.arange(len(self.context_lengths) + 1, dtype=torch.int32, device=self.page_table.device)


@dataclass
class Prefills:
    """The sequences of a batch that have any number of new tokens. Each tensor is made when a kernel first needs it."""

    spans: list[Span]
    page_table: Tensor
    tiles: dict[int, Tensor] = field(default_factory=dict)  # a kernel's list of work, by the most tokens in a tile
    divisions: Divisions = field(default_factory=Divisions)

    @cached_property
    def query_starts(self) -> Tensor:
        """Where each sequence's queries begin, and then their total."""
        return self._upload(list(accumulate((span.size for span in self.spans), initial=0)))

    @cached_property
    def context_starts(self) -> Tensor:
        """The same for the sequences' whole contexts, as if they lay end to end."""
        return self._upload(list(accumulate((span.end for span in self.spans), initial=0)))

    @cached_property
    def context_lengths(self) -> Tensor:
        return self._upload([span.end for span in self.spans])

    @cached_property
    def token_context_lengths(self) -> Tensor:
        """The length of each token's context, counting itself."""
        return self._upload([position + 1 for span in self.spans for position in range(span.start, span.end)])

    @cached_property
    def longest_query(self) -> int:
        return max(span.size for span in self.spans)

    @cached_property
    def longest_context(self) -> int:
        return max(span.end for span in self.spans)

    @cached_property
    def one_by_one(self) -> list[DensePrefill]:
        return [DensePrefill(span, pages) for span, pages in zip(self.spans, self.page_table, strict=True)]

    def _upload(self, values: list[int]) -> Tensor:
        return upload(values, self.page_table.device)


@dataclass
class PagedMetadata(AttentionMetadata):
    """A batch, as its leading decodes and then all the rest."""

    decodes: Decodes | None
    prefills: Prefills | None


class MixedPlan(Protocol):
    """The buffers that a back end reads in the graphs of mixed steps."""

    def metadata(self, tokens: int) -> PagedMetadata:
        """Return the metadata to capture the graph of this many tokens with. It must first be run uncaptured."""

    def fill(self, spans: list[Span], tokens: int) -> None:
        """Prepare a replay of that graph. The tokens after the spans' are padding, and their output is zeros."""


class PagedAttention(AttentionBackend[PagedMetadata]):
    """A back end with one kernel for decode and one for prefill. Its decodes can be captured in a graph."""

    is_custom = True

    @abstractmethod
    def decode(self, q: Tensor, layer: AttentionLayer, decodes: Decodes) -> Tensor: ...

    @abstractmethod
    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor: ...

    def graph_contexts(self, rows: int) -> tuple[int, ...]:
        """Return the context lengths that are worth a graph of their own, beside the one for the longest context."""
        return ()

    def fixed_plan(self, max_tokens: int, max_rows: int, longest_context: int) -> MixedPlan | None:
        """Return buffers for the graphs of mixed steps, or None if this back end's prefill cannot be captured."""
        return None

    def copies_context(self, soft_cap: float) -> bool:
        return False

    def plan(self, spans: list[Span]) -> PagedMetadata:
        first_prefill = next((index for index, span in enumerate(spans) if span.size > 1), len(spans))
        metadata = PagedMetadata(self.slot_mapping(spans), decodes=None, prefills=None)
        if decoding := spans[:first_prefill]:
            context_lengths = upload([span.end for span in decoding], self.hardware.device)
            metadata.decodes = Decodes(self.page_table(decoding), context_lengths)
        if prefilling := spans[first_prefill:]:
            metadata.prefills = Prefills(prefilling, self.page_table(prefilling))
        return metadata

    def plan_decode(self, slots: Tensor, page_table: Tensor, context_lengths: Tensor) -> PagedMetadata:
        """Return the metadata of a batch of decodes, on a graph's input buffers."""
        return PagedMetadata(slots, Decodes(page_table, context_lengths), prefills=None)

    def attend(self, q: Tensor, layer: AttentionLayer, metadata: PagedMetadata) -> Tensor:
        if metadata.decodes is None:
            assert metadata.prefills
            return self.prefill(q, layer, metadata.prefills)
        if metadata.prefills is None:
            return self.decode(q, layer, metadata.decodes)
        decode_tokens = len(metadata.decodes.context_lengths)
        decoded = self.decode(q[:decode_tokens], layer, metadata.decodes)
        prefilled = self.prefill(q[decode_tokens:], layer, metadata.prefills)
        return torch.cat([decoded, prefilled])
