"""Decode steps as CUDA graphs, which cost the host one launch instead of hundreds.

A graph has fixed sizes and addresses. So a step is padded up to the next size that has one, and its inputs are written
into buffers that all graphs share. A CPU's compiled kernels are replayed from such buffers too.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mainstay.engine.attention.base import Attend, Span
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.device.transfers import upload

USUAL_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16))

Run = Callable[[], Tensor]
Record = Callable[[Tensor, Tensor, Attend], Run]  # of tokens, positions and attention


def as_graphs(forward: Callable[[Tensor, Tensor, Attend], Tensor], on_gpu: bool) -> Record:
    """Off a GPU the same steps run as plain calls, which is how the tests reach them."""
    record = _Recorder() if on_gpu else lambda run: run
    return lambda *inputs: record(partial(forward, *inputs))


def useful_rows(asked: Sequence[int] | None, max_rows: int) -> tuple[int, ...]:
    return tuple(sorted({min(rows, max_rows) for rows in (USUAL_ROWS if asked is None else asked)}))


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    result: Tensor
    recorded: Run  # keeps its inputs alive, since the graph has only their addresses

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


class _Recorder:
    """Graphs share their scratch memory, so a result must be read before the next replay."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, run: Run) -> Run:
        # Once for real, because cuBLAS, NCCL and Triton set things up at first use, which a capture forbids.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        graph = torch.cuda.CUDAGraph()
        # NCCL has a thread that polls the device meanwhile.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            result = run()
        return _Graph(graph, result, run)


class DecodeGraphs:
    def __init__(
        self,
        sizes: Sequence[int],
        attention: PagedAttention,
        longest_tokens: int,
        record: Record,
        beat: Callable[[], None],
    ) -> None:
        self._sizes = sizes
        self._attention = attention
        zeros = partial(torch.zeros, dtype=torch.int32, device=attention.hardware.device)
        self._inputs = zeros(4, sizes[-1])
        self._table = zeros(sizes[-1], -(-longest_tokens // attention.page_tokens))
        self._fill([], [], sizes[-1])
        self._runs: dict[int, dict[int, Run]] = {}  # by rows, then by the longest context
        for size in reversed(sizes):  # the largest first, so that the others fit in its memory
            tokens, positions, slots, lengths = self._inputs[:, :size]
            self._runs[size] = {}
            for context in {min(each, longest_tokens) for each in (*attention.graph_contexts(size), longest_tokens)}:
                table = self._table[:size, : -(-context // attention.page_tokens)]
                attend = attention.join(slots, [(size, attention.decoder(table, lengths))])
                self._runs[size][context] = record(tokens, positions, attend)
                beat()

    def can_run(self, spans: list[Span]) -> bool:
        return len(spans) <= self._sizes[-1] and all(span.size == 1 for span in spans)

    def run(self, tokens: list[int], spans: list[Span]) -> Tensor:
        """The final state of each span, and then of the padding."""
        size = self._sizes[bisect_left(self._sizes, len(spans))]
        self._fill(tokens, spans, size)
        runs, longest = self._runs[size], max(span.end for span in spans)
        return runs[min(context for context in runs if context >= longest)]()

    def _fill(self, tokens: list[int], spans: list[Span], size: int) -> None:
        attention, padding = self._attention, size - len(spans)
        spans = spans + [Span(0, 1, [attention.spare_page])] * padding
        slots = [attention.slots(span, span.start)[0] for span in spans]
        inputs = [tokens + [0] * padding, [span.positions[0] for span in spans], slots, [span.end for span in spans]]
        self._inputs[:, :size] = upload(inputs, attention.hardware.device)
        table = attention.table(spans)
        self._table[:size, : table.shape[1]] = table
