"""Runs decode steps as graphs, which cost the host one call instead of hundreds.

A graph has fixed sizes and addresses. So a batch is padded up to the next size that has one, and its inputs are copied
into buffers that all graphs share. `cuda_graphs` and `cpu_graphs` do the capturing.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mainstay.engine.attention.base import Span
from mainstay.engine.attention.paged import PagedAttention, PagedMetadata
from mainstay.engine.device.transfers import upload
from mainstay.engine.layers.base import ForwardBatch

Replay = Callable[[], Tensor]  # runs a captured forward pass on what its input tensors hold now
Capture = Callable[[ForwardBatch], Replay]


class DecodeInputs:
    """The buffers that one attention back end reads in every graph."""

    def __init__(self, attention: PagedAttention, largest: int, longest_context: int) -> None:
        self._attention = attention
        device = attention.hardware.device
        width = -(-longest_context // attention.page_tokens)
        self._span_fields = torch.zeros(4, largest, dtype=torch.int32, device=device)  # in the order of `fill`
        self._page_table = torch.zeros(largest, width, dtype=torch.int32, device=device)
        self.fill([], largest)

    def rope_inputs(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the positions and the LongRoPE flags."""
        return self._span_fields[0, :size], self._span_fields[1, :size]

    def metadata(self, size: int, width: int) -> PagedMetadata:
        """Return the metadata of a graph whose contexts have at most `width` pages."""
        slots, context_lengths = self._span_fields[2:, :size]
        return self._attention.plan_decode(slots, self._page_table[:size, :width], context_lengths)

    def fill(self, spans: list[Span], size: int) -> None:
        attention = self._attention
        padding = Span(start=0, end=1, pages=[attention.cache.padding_page])
        spans = spans + [padding] * (size - len(spans))
        positions = [span.start + span.rope_offset for span in spans]
        use_long_rope = [span.use_long_rope for span in spans]
        slots = attention.slots_of(spans)
        context_lengths = [span.end for span in spans]
        fields = [positions, use_long_rope, slots, context_lengths]
        self._span_fields[:, :size] = upload(fields, attention.hardware.device)
        page_table = attention.page_table(spans)
        self._page_table[:size, : page_table.shape[1]] = page_table


class DecodeGraphs:
    """A graph for each batch size, and for each context length that the attention back end asks for.

    It fills the inputs of one back end. Whoever captures others, or recurrent states, fills those before `run`.
    """

    def __init__(
        self,
        batch_sizes: Sequence[int],
        attention: PagedAttention,
        longest_context: int,
        capture: Callable[[Tensor, Tensor, Tensor, PagedMetadata], Replay],
        beat: Callable[[], None],
    ) -> None:
        """Capture the graphs. `capture` takes the input ids, positions, LongRoPE flags and attention metadata."""
        self._batch_sizes = batch_sizes
        largest = batch_sizes[-1]
        self._input_ids = torch.zeros(largest, dtype=torch.int32, device=attention.hardware.device)
        self._inputs = DecodeInputs(attention, largest, longest_context)

        self._graphs: dict[int, dict[int, Replay]] = {}  # by batch size, then by the longest context
        for size in reversed(batch_sizes):  # the largest first, so that the others fit in its memory
            positions, use_long_rope = self._inputs.rope_inputs(size)
            contexts = {min(context, longest_context) for context in attention.graph_contexts(size)} | {longest_context}
            self._graphs[size] = {}
            for context in contexts:
                metadata = self._inputs.metadata(size, width=-(-context // attention.page_tokens))
                self._graphs[size][context] = capture(self._input_ids[:size], positions, use_long_rope, metadata)
                beat()

    def can_run(self, spans: list[Span]) -> bool:
        return len(spans) <= self._batch_sizes[-1] and all(span.size == 1 for span in spans)

    def padded_size(self, rows: int) -> int:
        return self._batch_sizes[bisect_left(self._batch_sizes, rows)]

    def run(self, input_ids: Tensor, spans: list[Span]) -> Tensor:
        """Return the final hidden state of each span, and then those of the padding."""
        size = self.padded_size(len(spans))
        self._input_ids[: len(spans)] = input_ids  # the padding keeps the ids of an earlier step
        self._fill(spans, size)
        longest = max(span.end for span in spans)
        context = min(context for context in self._graphs[size] if context >= longest)
        return self._graphs[size][context]()

    def _fill(self, spans: list[Span], size: int) -> None:
        self._inputs.fill(spans, size)
