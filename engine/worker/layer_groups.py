"""Gives each group of attention layers a back end of its own, on its own view of the KV cache's one buffer.

A back end knows one page table and one size of page. `kv_cache.layout` says which layers go together. Most models have
a single group.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, Span
from mainstay.engine.kv_cache import layout
from mainstay.engine.kv_cache.spec import ElsewhereSpec, KVCacheConfig
from mainstay.engine.kv_cache.storage import KVCache

# A span is shortened by a multiple of this. So a kernel's blocks fall on the same tokens, and it rounds the same way.
_BLOCK_TOKENS = 256


class LayerGroup(NamedTuple):
    """Some layers of one page table. Their back end sees each page of the pool as `parts` pages, and uses one."""

    back_end: AttentionBackend[Any]
    layers: tuple[int, ...]
    table: int = 0
    part: int = 0
    parts: int = 1

    def own_pages(self, pages: list[int]) -> list[int]:
        return pages if self.parts == 1 else [page * self.parts + self.part for page in pages]

    def own_spans(self, spans: list[Span]) -> list[Span]:
        return spans if self.parts == 1 else [span._replace(pages=self._own_table(span.pages)) for span in spans]

    def _own_table(self, pages: Sequence[int]) -> Sequence[int]:
        """Do as `own_pages` does, with no loop in Python over a long context."""
        return array("i", (np.asarray(pages, np.int32) * self.parts + self.part).tobytes())

    def own_slots(self, slots: list[int]) -> list[int]:
        size = self.back_end.page_tokens
        return [(slot // size * self.parts + self.part) * size + slot % size for slot in slots]


def build(
    config: KVCacheConfig, buffer: Tensor, back_end_on: Callable[[KVCache], AttentionBackend[Any]]
) -> list[LayerGroup]:
    """Return the groups, in the order of their tables."""
    if not config.tables:
        return [LayerGroup(back_end_on(KVCache(config, buffer)), tuple(range(len(config.specs))))]
    groups = []
    for number, table in enumerate(config.tables):
        pages = config.padding_pages.stop * table.parts - 1  # a `KVCache` has one more
        for part, layers in enumerate(table.groups):
            specs = [spec if index in layers else ElsewhereSpec(spec.dtype) for index, spec in enumerate(config.specs)]
            cache = KVCache(KVCacheConfig(specs, pages, config.page_tokens), buffer)
            groups.append(LayerGroup(back_end_on(cache), layers, number, part, table.parts))
    return groups


def shortened(span: Span, pages: Sequence[int], window: int, page_tokens: int) -> Span:
    """Return a span for another page table, renumbered to leave out most of what lies before its window.

    Attention depends only on distances, and a short table is quicker to send and to upload.
    """
    if not window:
        return Span(span.start, span.end, pages)
    first_needed = max(span.start // page_tokens - layout.window_pages(window, page_tokens), 0)
    passed_pages = first_needed - first_needed % _block_pages(page_tokens)
    passed = passed_pages * page_tokens
    return Span(span.start - passed, span.end - passed, pages[passed_pages:])


def longest_shortened(window: int, page_tokens: int) -> int:
    """Return the longest context that `shortened` gives a decode."""
    return (_block_pages(page_tokens) + layout.window_pages(window, page_tokens)) * page_tokens


def _block_pages(page_tokens: int) -> int:
    return max(_BLOCK_TOKENS // page_tokens, 1)
