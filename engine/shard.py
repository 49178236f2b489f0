"""All that one rank does on its device. Every rank gets the same calls, so arguments are plain data."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine import selfcheck
from engine.attention import BACK_ENDS
from engine.attention.base import Attend, Attention, Span
from engine.attention.paged import PagedAttention
from engine.graphs import DecodeGraphs
from engine.group import Group
from engine.model import Decoder
from engine.operators import with_fused
from engine.transfers import upload


class Layout(NamedTuple):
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


class Shard:
    attention: Attention

    def __init__(self, model: Decoder, group: Group, max_rows: int, beat: Callable[[], None]) -> None:
        self.model = model
        self.chosen = torch.zeros(max_rows, dtype=torch.int32, device=model.hardware.device)  # set on the first rank
        self._group = group
        self._beat = beat
        # A CPU has finished a layer when the call returns. A GPU has only been handed it.
        self._on_layer: Callable[[], None] = (lambda: None) if model.hardware.is_gpu else beat
        self._graphs: DecodeGraphs | None = None
        self._states = torch.empty(0)

    @torch.inference_mode()
    def open(self, layout: Layout) -> None:
        model, operators = self.model, with_fused(layout.fused_kernels)
        self.attention = BACK_ENDS[layout.attention](
            model.shape, model.hardware, layout.pages, layout.page_tokens, operators
        )
        if layout.graph_rows:
            assert isinstance(self.attention, PagedAttention)
            self._graphs = DecodeGraphs(layout.graph_rows, self.attention, layout.longest_tokens, self._run, self._beat)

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

    def passes(self, kernel: str, fused: tuple[str, ...]) -> bool:
        """Whether a fused kernel or a back end agrees with the reference, on every rank."""
        sound = selfcheck.passes(kernel, self.model.shape, self.model.hardware, fused)
        self._beat()
        return bool(self._group.least(sound))

    def _run(self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        self._group.take_from_first(self.chosen)
        tokens = torch.where(tokens < 0, self.chosen[(~tokens).clamp_(min=0)], tokens)
        operators = self.attention.operators
        return self.model.forward(tokens, positions, wanted, attend, operators, self._group, self._on_layer)
