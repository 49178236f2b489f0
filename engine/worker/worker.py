"""All that one rank does on its device. Every rank gets the same calls, so arguments are plain data."""

import gc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.attention import BACK_ENDS
from mainstay.engine.attention.base import Attend, AttentionBackend, Span
from mainstay.engine.attention.cpu import CpuAttention
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.device.transfers import upload
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import selfcheck
from mainstay.engine.layers.linear import FUSED_PRODUCT, quantized_in
from mainstay.engine.layers.ops import with_fused
from mainstay.engine.models.decoder import Decoder, Start
from mainstay.engine.worker import cpu_graphs
from mainstay.engine.worker.cuda_graphs import DecodeGraphs, Run, as_graphs


class WorkerConfig(NamedTuple):
    attention: str
    page_tokens: int
    pages: int
    longest_tokens: int
    fused_kernels: tuple[str, ...] = ()
    graph_rows: tuple[int, ...] = ()


class Batch(NamedTuple):
    tokens: list[int]  # ~i stands for the token that is being chosen at index i
    spans: list[Span]
    wanted: list[int]  # the indices of the tokens whose logits will be asked for


class Worker:
    attention: AttentionBackend

    def __init__(self, model: Decoder, group: TensorParallelGroup, max_rows: int, beat: Callable[[], None]) -> None:
        self.model = model
        self.chosen = torch.zeros(max_rows, dtype=torch.int32, device=model.hardware.device)  # set on the first rank
        self.transport = group.transport
        self.transport_fell_back = group.fell_back
        self.can_capture = group.stays_on_device
        self._group = group
        self._beat = beat
        # A CPU has finished a layer when the call returns. A GPU has only been handed it.
        self._on_layer: Callable[[], None] = (lambda: None) if model.hardware.is_gpu else beat
        self._graphs: DecodeGraphs | None = None
        self._states = torch.empty(0)

    @torch.inference_mode()
    def open(self, layout: WorkerConfig) -> None:
        model, operators = self.model, with_fused(layout.fused_kernels)
        for linear in quantized_in(model.linears):
            linear.fused = FUSED_PRODUCT in layout.fused_kernels
        self.attention = BACK_ENDS[layout.attention](
            model.shape, model.hardware, layout.pages, layout.page_tokens, operators
        )
        if layout.graph_rows:
            assert isinstance(self.attention, PagedAttention)
            record = as_graphs(self._run, model.hardware.is_gpu)
            self._graphs = DecodeGraphs(layout.graph_rows, self.attention, layout.longest_tokens, record, self._beat)
        elif isinstance(self.attention, CpuAttention) and cpu_graphs.can_replay(model):
            rows = range(1, cpu_graphs.MOST_ROWS + 1)
            self._graphs = DecodeGraphs(rows, self.attention, layout.longest_tokens, self._replayed, self._beat)

    def close(self) -> None:
        """Give the device back all but the weights."""
        self.model.hardware.synchronize()
        self._graphs, self._states = None, torch.empty(0)
        vars(self).pop("attention", None)
        gc.collect()
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def forward(self, batch: Batch) -> None:
        device = self.model.hardware.device
        wanted = upload(batch.wanted, device)
        if self._graphs and self._graphs.can_run(batch.spans):
            self._states = self._graphs.run(batch.tokens, batch.spans)[wanted]
            return
        positions = upload([position for span in batch.spans for position in span.positions], device)
        self._states = self._run(upload(batch.tokens, device), positions, self.attention.prepare(batch.spans), wanted)

    @torch.inference_mode()
    def logits(self, start: int, stop: int) -> Tensor:
        """Of these among the last batch's wanted tokens."""
        logits = self._group.concatenate(self.model.logits(self._states[start:stop]))
        self._on_layer()
        return logits

    @torch.inference_mode()
    def clear(self, pages: list[int]) -> None:
        self.attention.clear(pages)

    def free_bytes(self, fraction: float) -> int:
        """On the rank that has least."""
        self.model.hardware.synchronize()
        return self._group.least(self.model.hardware.free_bytes(fraction))

    def cap_memory(self, fraction: float, spared_bytes: int) -> None:
        self.model.hardware.cap_allocator(fraction, spared_bytes)

    def passes(self, kernel: str, fused: tuple[str, ...]) -> bool:
        """Whether a fused kernel or a back end agrees with the reference, on every rank."""
        sound = selfcheck.passes(kernel, self.model, fused)
        self._beat()
        return bool(self._group.least(sound))

    def _run(self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        start, operators = self._begin(tokens, positions), self.attention.operators
        return self.model.finish(start, wanted, attend, operators, self._group, self._on_layer)

    def _replayed(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Run:
        begin = partial(self._begin, tokens, positions)
        return cpu_graphs.replayed(self.model, self.attention.operators, begin, attend, self._beat)

    def _begin(self, tokens: Tensor, positions: Tensor) -> Start:
        self._group.take_from_first(self.chosen)
        tokens = torch.where(tokens < 0, self.chosen[(~tokens).clamp_(min=0)], tokens)
        return self.model.begin(tokens, positions, self._group)
