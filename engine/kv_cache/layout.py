"""Divides a model's attention layers among page tables, so that a window layer can free what has left its window.

All tables draw on one pool, whose pages must therefore be of one size. So each table has about the same number of
layers: Gemma 3 gets one table for its full layers, and five or six for its window layers. A short request then takes a
page in every table, about as much as with one table for all. A long one keeps few pages in the window tables.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import lcm, prod
from typing import TypeVar

from mainstay.engine.kv_cache.spec import CacheSpec, KVCacheConfig, SlidingWindowSpec, TableSpec

# Each group of layers costs the host a plan of its own in every step.
_MAX_GROUPS = 8
# Layers that cannot be divided more evenly than this stay in one table.
_MAX_WASTE = 1 / 3
# With overlap, a step is scheduled before the one in flight has landed and freed anything.
_STEPS_IN_FLIGHT = 2

Item = TypeVar("Item")


def arrange(
    specs: list[CacheSpec], pages: int, page_tokens: int, context_tokens: int, state_slots: int = 0
) -> KVCacheConfig:
    """Return the KV cache for these layers. A window that the model's context cannot outgrow counts as none."""
    kinds: defaultdict[CacheSpec, list[int]] = defaultdict(list)
    for index, spec in enumerate(specs):
        if spec.page_shapes(page_tokens):
            kinds[spec].append(index)
    windows = {
        spec: spec.window if isinstance(spec, SlidingWindowSpec) and spec.window < context_tokens else 0
        for spec in kinds
    }
    tables = _best_tables(kinds, windows, page_tokens) if any(windows.values()) else ()
    return KVCacheConfig(specs, pages, page_tokens, tables, state_slots)


def window_pages(window: int, page_tokens: int) -> int:
    """Return how many pages before its own a token needs. That is 0 only where there is no window: it needs all."""
    return max(-(-(window - 1) // page_tokens), 1) if window else 0


def most_pages(window: int, tokens: int, page_tokens: int, step_tokens: int) -> int:
    """Return the most pages that one table holds at a time, for a sequence that grows to this many tokens."""
    pages = -(-tokens // page_tokens)
    if not window:
        return pages
    pages_in_flight = -(-_STEPS_IN_FLIGHT * step_tokens // page_tokens) + 1  # they may begin in mid-page
    return min(pages, window_pages(window, page_tokens) + pages_in_flight)


def _best_tables(
    kinds: dict[CacheSpec, list[int]], windows: dict[CacheSpec, int], page_tokens: int
) -> tuple[TableSpec, ...]:
    """Return the tables that waste least, or none if one table for all is better."""
    if any(len(set(map(prod, spec.page_shapes(page_tokens)))) > 1 for spec in kinds):
        return ()
    layer_bytes = {spec: spec.page_bytes(page_tokens) * len(layers) for spec, layers in kinds.items()}
    all_bytes = sum(layer_bytes.values())
    full_bytes = sum(size for spec, size in layer_bytes.items() if not windows[spec])
    tensor_counts = [len(spec.page_shapes(page_tokens)) for spec in kinds]
    most_columns = max(len(layers) * count for layers, count in zip(kinds.values(), tensor_counts, strict=True))

    costs = {}
    for columns in range(most_columns, max(tensor_counts) - 1, -1):  # of equal costs, the fewest tables win
        tables = _tables(kinds, windows, page_tokens, columns)
        page_bytes = tables[0].columns * tables[0].column_bytes
        cost_when_short = len(tables) * page_bytes / all_bytes
        cost_when_long = sum(not table.window for table in tables) * page_bytes / full_bytes if full_bytes else 1.0
        if sum(len(table.groups) for table in tables) <= _MAX_GROUPS and cost_when_short <= 1 + _MAX_WASTE:
            costs[tables] = 2 * cost_when_short + cost_when_long
    return min(costs, key=costs.__getitem__, default=())


def _tables(
    kinds: dict[CacheSpec, list[int]], windows: dict[CacheSpec, int], page_tokens: int, columns: int
) -> tuple[TableSpec, ...]:
    """Return the tables of a pool whose pages have this many columns. Those without a window come first."""
    tensor_bytes = {spec: spec.page_bytes(page_tokens) // len(spec.page_shapes(page_tokens)) for spec in kinds}
    column_bytes = lcm(*tensor_bytes.values())
    tables = []
    for spec in sorted(kinds, key=windows.__getitem__):
        groups = _batched(kinds[spec], columns // len(spec.page_shapes(page_tokens)))
        parts = column_bytes // tensor_bytes[spec]
        tables += [TableSpec(windows[spec], own, parts, columns, column_bytes) for own in _batched(groups, parts)]
    return tuple(tables)


def _batched(items: Sequence[Item], size: int) -> list[tuple[Item, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]
