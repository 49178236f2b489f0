"""What each layer keeps in the KV cache.

A kind of cache is a subclass of `CacheSpec` that gives the shapes of its tensors for one page. The engine's sizing,
storage and prefix cache follow from those shapes. The attention back ends read only pairs of keys and values.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from mainstay.engine.protocol.model_config import AttentionShape, StateShape

_VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}


@dataclass(frozen=True)
class CacheSpec(ABC):
    """One layer's part of a page of the KV cache."""

    dtype: str

    @abstractmethod
    def page_shapes(self, page_tokens: int) -> list[tuple[int, ...]]:
        """Return the shape of each tensor that a page holds."""

    def page_bytes(self, page_tokens: int) -> int:
        return sum(map(prod, self.page_shapes(page_tokens))) * _VALUE_BYTES[self.dtype]


@dataclass(frozen=True)
class FullAttentionSpec(CacheSpec):
    """A key and a value for every token."""

    kv_heads: int
    head_size: int

    def page_shapes(self, page_tokens: int) -> list[tuple[int, ...]]:
        keys = values = (page_tokens, self.kv_heads, self.head_size)
        return [keys, values]


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """The same, of which only the last `window` tokens are read. `layout` lets the rest be freed."""

    window: int


@dataclass(frozen=True)
class LatentSpec(CacheSpec):
    """One key for every token, which all heads share and whose leading numbers are also its value (MLA)."""

    size: int

    def page_shapes(self, page_tokens: int) -> list[tuple[int, ...]]:
        return [(page_tokens, 1, self.size)]


@dataclass(frozen=True)
class RecurrentStateSpec(CacheSpec):
    """One tensor for each sequence, however long. It lives in a state slot, and takes nothing of a page."""

    shape: tuple[int, ...]

    def page_shapes(self, page_tokens: int) -> list[tuple[int, ...]]:
        return []


@dataclass(frozen=True)
class ElsewhereSpec(CacheSpec):
    """Stands for a layer that belongs to another group's cache, so that the other layers keep their indices."""

    def page_shapes(self, page_tokens: int) -> list[tuple[int, ...]]:
        return []


def spec_of(shape: AttentionShape | StateShape, dtype: str) -> CacheSpec:
    """Return a layer's spec. `dtype` is that of keys and values; a recurrent state is always float32."""
    if isinstance(shape, StateShape):
        return RecurrentStateSpec("float32", shape.shape)
    if shape.latent_size:
        return LatentSpec(dtype, shape.head_size)
    if shape.window:
        return SlidingWindowSpec(dtype, shape.kv_heads, shape.head_size, shape.window)
    return FullAttentionSpec(dtype, shape.kv_heads, shape.head_size)


class TableSpec(NamedTuple):
    """The layers that share one of several page tables.

    A page of the pool is some *columns* of equal size, and each holds one tensor of one layer. Where a table's tensors
    are smaller than that, a column has several *parts*, and each part goes to another *group* of layers.
    """

    window: int  # 0 is none
    groups: tuple[tuple[int, ...], ...] = ()  # the layers of each
    parts: int = 1
    columns: int = 0  # these two are the same in all tables
    column_bytes: int = 0


@dataclass(frozen=True)
class KVCacheConfig:
    """The whole KV cache of one rank. The cache manager hands out its pages, and `storage` holds their contents."""

    specs: list[CacheSpec]  # one for each layer
    pages: int  # for each page table, so it holds this many pages' tokens even if no window frees any
    page_tokens: int
    tables: tuple[TableSpec, ...] = ()  # none, if all layers share one
    state_slots: int = 0

    @property
    def windows(self) -> tuple[int, ...]:
        """Return each page table's sliding window, or 0."""
        return tuple(table.window for table in self.tables) or (0,)

    @property
    def pool_pages(self) -> int:
        return self.pages * len(self.windows)

    @property
    def padding_pages(self) -> range:
        """Return a page past the pool for each table. Warm-ups, and the rows that pad a graph, write there."""
        return range(self.pool_pages, self.pool_pages + len(self.windows))

    @property
    def page_bytes(self) -> int:
        """Return the size of a page of the pool."""
        if self.tables:
            return self.tables[0].columns * self.tables[0].column_bytes
        return sum(spec.page_bytes(self.page_tokens) for spec in self.specs)

    @property
    def token_bytes(self) -> int:
        """Return what one token takes in all layers together."""
        return self.page_bytes * len(self.windows) // self.page_tokens

    @property
    def unpadded_token_bytes(self) -> int:
        """Return the same, without the columns that a table with fewer layers than the others leaves unused."""
        return sum(spec.page_bytes(self.page_tokens) for spec in self.specs) // self.page_tokens

    @property
    def state_bytes(self) -> int:
        """Return the size of a state slot, which holds one sequence's states of all recurrent layers."""
        states = [spec for spec in self.specs if isinstance(spec, RecurrentStateSpec)]
        return sum(prod(spec.shape) * _VALUE_BYTES[spec.dtype] for spec in states)
