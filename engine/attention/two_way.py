"""Lets the tokens of an image attend to each other both ways, over any back end.

The back end's kernels are causal, and run on the whole batch as ever. The rows of each image are then computed again
by torch, on a copy of its context.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, Span
from mainstay.engine.attention.sdpa import DensePrefill


class Block(NamedTuple):
    """The tokens of one image, all of which are in the batch."""

    first_row: int
    tokens: int


class TwoWayAttention:
    """An `AttentionMetadata.two_way`. It acts in the layers whose sliding window `applies`."""

    def __init__(
        self, blocks: list[Block], spans: list[Span], back_end: AttentionBackend[Any], applies: Callable[[int], bool]
    ) -> None:
        self._back_end = back_end
        self._applies = applies
        self._prefills: list[tuple[slice, DensePrefill]] = []
        for block in blocks:
            span = _span_of(block, spans)
            rows = slice(block.first_row, block.first_row + block.tokens)
            self._prefills.append((rows, DensePrefill(span, back_end.page_table([span])[0], is_causal=False)))

    def __call__(self, q: Tensor, out: Tensor, layer: AttentionLayer) -> None:
        if self._applies(layer.window):
            for rows, prefill in self._prefills:
                out[rows] = prefill.attend(q[rows, : layer.heads], layer, self._back_end)
                prefill.masks.clear()  # or a step would hold one for each of its images


def _span_of(block: Block, spans: list[Span]) -> Span:
    """Return the part of one of the batch's spans that a block is."""
    offset = block.first_row
    for span in spans:
        if offset < span.size:
            return Span(span.start + offset, span.start + offset + block.tokens, span.pages)
        offset -= span.size
    raise ValueError("an image lies outside its batch")
