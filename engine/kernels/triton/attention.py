"""Paged attention with an online softmax, as in FlashAttention.

One kernel serves prefill and decode. A program takes a tile of one sequence's tokens, in the query heads that share a
KV head, and one part of their context. `engine.attention.split_kv` chooses the parts, and a second kernel joins them.
Slots past a sequence's end, and pages before its window, are never loaded. So what they hold cannot reach the result.

A latent layer (MLA) has no `values`. A key's leading numbers are loaded once and serve as its value too. The numbers
after those, its *rest*, get a product of their own, since a block's size must be a power of two.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mainstay.engine.attention.split_kv import MAX_PARTS, Division
from mainstay.engine.kernels.triton import fp8
from mainstay.engine.kernels.triton.fp8 import widened

NO_WINDOW = 1 << 30
_MIN_DOT_DIM = 16
_JOINED_TOKENS = 8  # by one program
_LOG2_E = tl.constexpr(1.4426950408889634)


class Tiling(NamedTuple):
    """A launch's block sizes, with Triton's `num_warps` and `num_stages`."""

    queries: int  # a program's tokens times its heads
    keys: int
    warps: int
    stages: int


class Scoring(NamedTuple):
    """How a layer turns queries and keys into attention scores."""

    scale: float
    cap: float  # the soft cap, or 0 for none
    window: int  # the sliding window, or 0 for none
    sinks: Tensor | None  # float32 [heads]
    value_size: int


class Pages(NamedTuple):
    """One layer's KV cache, and the batch's page table."""

    keys: Tensor
    values: Tensor | None  # a latent layer has none
    table: Tensor
    converts_e4m3: bool  # the GPU has an instruction for it


def prefill_tiling(capability: int, value_size: int) -> Tiling:
    """Return the largest tiling that fits shared memory: 64 KB on a T4, 99 KB on an A10G, L4 or L40S, or more."""
    if capability < 80:
        return Tiling(8 if value_size > 256 else 16 if value_size > 128 else 32, 16, 8, 1)
    if value_size > 256:
        return Tiling(64 if capability == 90 else 32, 32, 8, 2)
    if value_size > 128:
        return Tiling(64, 32, 8, 2)
    return Tiling(128, 64, 8, 3 if capability in (80, 90) else 2)


def decode_tiling(capability: int, value_size: int) -> Tiling:
    if value_size > 256:
        return Tiling(8, 16, 8, 1) if capability < 80 else Tiling(32, 32, 8, 2)
    if capability < 80:
        return Tiling(16, 16 if value_size > 128 else 32, 4, 1)
    return Tiling(16, 32, 4, 3) if value_size > 128 else Tiling(32, 64, 4, 3)


@triton.jit
def _aligned(window_start: int, PAGE: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Return the position to read from. It is in the window's first page, since an earlier one may have been freed."""
    UNIT: tl.constexpr = PAGE if PAGE < BLOCK_K else BLOCK_K
    return tl.maximum(window_start, 0) // UNIT * UNIT


@triton.jit
def _accumulate(
    q_rows: tl.tensor,
    is_query: tl.tensor,
    positions: tl.tensor,
    tile_start: int,
    tile_end: int,
    keys: tl.tensor,
    values: tl.tensor | None,
    kv_head: int,
    pages: tl.tensor,
    first: int,
    end: int,
    scale: float,
    cap: float,
    window: int,
    CAPPED: tl.constexpr,
    FP8: tl.constexpr,
    CONVERTS_E4M3: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attend to the context from `first` up to `end`. Returns the output and each query's log-sum-exp.

    `q_rows` points to each query. `end` is the tile's, or a whole number of blocks after `first`.
    """
    keys += kv_head * SIZE
    if values is not None:
        values += kv_head * SIZE
    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    rest_dims = VALUE_SIZE + tl.arange(0, BLOCK_REST)[None, :]
    queries = tl.load(q_rows[:, None] + dims, is_query[:, None] & (dims < VALUE_SIZE), 0.0)
    if VALUE_SIZE < SIZE:
        query_rests = tl.load(q_rows[:, None] + rest_dims, is_query[:, None] & (rest_dims < SIZE), 0.0)
    row_max = tl.full([BLOCK_Q], -1e30, tl.float32)  # not -inf, since -inf minus -inf is NaN
    row_sum = tl.zeros([BLOCK_Q], tl.float32)
    acc = tl.zeros([BLOCK_Q, BLOCK_VALUE], tl.float32)
    for start in range(first, end, BLOCK_K):
        k_pos = start + tl.arange(0, BLOCK_K)
        slots = tl.load(pages + k_pos // PAGE, k_pos < end, 0).to(tl.int64) * PAGE + k_pos % PAGE
        rows = slots[:, None] * (KV_HEADS * SIZE)
        offsets = rows + dims
        kv_mask = (k_pos[:, None] < end) & (dims < VALUE_SIZE)
        key_block = widened(tl.load(keys + offsets, kv_mask, 0), queries.dtype, FP8, CONVERTS_E4M3)
        scores = tl.dot(queries, tl.trans(key_block))
        if VALUE_SIZE < SIZE:
            key_rests = tl.load(keys + rows + rest_dims, (k_pos[:, None] < end) & (rest_dims < SIZE), 0)
            scores = tl.dot(query_rests, tl.trans(widened(key_rests, queries.dtype, FP8, CONVERTS_E4M3)), scores)
        # From here the scores are in base 2, which is what the GPU's exponential takes.
        if CAPPED:
            scores = cap * _LOG2_E * (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1)  # tanh
        else:
            scores *= scale * _LOG2_E
        # Only the blocks at the two edges of a context hide anything.
        if (start + BLOCK_K > tile_start + 1) | (tile_end - start > window):
            distance = positions[:, None] - k_pos[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        if values is None:
            value_block = key_block
        else:
            value_block = widened(tl.load(values + offsets, kv_mask, 0), queries.dtype, FP8, CONVERTS_E4M3)
        acc = tl.dot(probs.to(queries.dtype), value_block, acc * rescale[:, None])
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a part with nothing in it
    return acc / row_sum[:, None], row_max / _LOG2_E + tl.log(row_sum)


@triton.jit
def _helpers_of(tile: int, helper_ends: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's first helper, and its number of parts.

    A tile that is split has at most two parts for each helper. So its parts' results begin at twice its first helper.
    """
    first_helper = tl.load(helper_ends + tile - 1, tile > 0, 0)
    return first_helper, tl.load(helper_ends + tile) - first_helper + 1


def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor | None,
    sinks: tl.tensor | None,
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    helper_ends: tl.tensor,
    owners: tl.tensor,
    tile_count: int,
    helpers: int,
    q_stride: int,
    table_stride: int,
    scale: float,
    cap: float,
    window: int,
    CAPPED: tl.constexpr,
    FP8: tl.constexpr,
    CONVERTS_E4M3: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    """Attend to one part of a tile's context. The only part of a tile is written to `out`, and others to `partial`."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCK_HEADS: tl.constexpr = GROUP if GROUP < BLOCK_Q else BLOCK_Q
    HEAD_BLOCKS: tl.constexpr = (GROUP + BLOCK_Q - 1) // BLOCK_Q
    # The helpers come first, since theirs are the longest parts.
    number = tl.program_id(0) // (KV_HEADS * HEAD_BLOCKS)
    is_helper = number < helpers
    tile = tl.where(is_helper, tl.load(owners + number, is_helper, 0), number - helpers)
    if tile == tile_count:
        return
    first_helper, parts = _helpers_of(tile, helper_ends)
    part = tl.where(is_helper, number - first_helper + 1, 0)
    row = tl.load(tiles + 4 * tile)
    first_token = tl.load(tiles + 4 * tile + 1)
    start = tl.load(tiles + 4 * tile + 2)
    end = tl.load(tiles + 4 * tile + 3)
    if end == 0:  # it pads a graph's tiles
        return

    kv_head = tl.program_id(0) // HEAD_BLOCKS % KV_HEADS
    in_tile = tl.arange(0, BLOCK_Q) // BLOCK_HEADS
    in_group = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_Q) % BLOCK_HEADS
    tokens = (first_token + in_tile).to(tl.int64)
    heads = kv_head * GROUP + in_group
    is_query = (in_tile < end - start) & (in_group < GROUP)
    first = _aligned(start - window + 1, PAGE, BLOCK_K)
    part_size = tl.cdiv(end - first, parts * BLOCK_K) * BLOCK_K
    first += part * part_size
    attended, log_sum = _accumulate(
        q + tokens * q_stride + heads * SIZE, is_query, start + in_tile, start, end, keys, values, kv_head,
        table + row * table_stride, first, tl.minimum(first + part_size, end), scale, cap, window,
        CAPPED, FP8, CONVERTS_E4M3, KV_HEADS, SIZE, VALUE_SIZE, PAGE, BLOCK_Q, BLOCK_K, BLOCK_VALUE, BLOCK_REST,
    )  # fmt: skip

    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    is_stored = is_query[:, None] & (dims < VALUE_SIZE)
    if parts > 1:
        index = ((2 * first_helper + part) * TILE_TOKENS + in_tile) * HEADS + heads
        tl.store(partial + index[:, None] * VALUE_SIZE + dims, attended, is_stored)
        tl.store(log_sums + index, log_sum, is_query)
    else:
        if sinks is not None:
            attended *= tl.sigmoid(tl.where(is_query, log_sum, 0.0) - tl.load(sinks + heads, is_query, 0.0))[:, None]
        out_rows = out + (tokens * HEADS + heads) * VALUE_SIZE
        tl.store(out_rows[:, None] + dims, attended.to(out.dtype.element_ty), is_stored)


_VARYING = ["sinks", "table", "tiles", "tile_count", "helpers", "table_stride", "window"]
_prefill = triton.jit(_attend, do_not_specialize=_VARYING)
# A lone query counts as contiguous whatever its stride and alignment, so it may come with any.
_decode = triton.jit(_attend, do_not_specialize=[*_VARYING, "q", "q_stride"])


@triton.jit(do_not_specialize=["sinks", "tiles", "tile_count"])
def _join(
    partial: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    tiles: tl.tensor,
    helper_ends: tl.tensor,
    owners: tl.tensor,
    tile_count: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Merge the parts of a split tile in one head, each weighted by its log-sum-exp. A sink is counted here, once.

    The grid is over the helpers, and each tile's first helper does it.
    """
    helper = tl.program_id(0)
    head = tl.program_id(1)
    tile = tl.load(owners + helper)
    if tile == tile_count:
        return
    first_helper, parts = _helpers_of(tile, helper_ends)
    if helper != first_helper:
        return
    first_token = tl.load(tiles + 4 * tile + 1).to(tl.int64)
    tile_tokens = tl.load(tiles + 4 * tile + 3) - tl.load(tiles + 4 * tile + 2)
    part = tl.arange(0, BLOCK_PARTS)
    dims = tl.arange(0, BLOCK_SIZE)
    is_loaded = (part < parts)[:, None] & (dims < SIZE)[None, :]
    first_in_tile = tl.program_id(2) * BLOCK_TOKENS
    for in_tile in range(first_in_tile, tl.minimum(first_in_tile + BLOCK_TOKENS, tile_tokens)):
        index = ((2 * first_helper + part) * TILE_TOKENS + in_tile) * HEADS + head
        log_sum = tl.load(log_sums + index, part < parts, float("-inf"))
        largest = tl.max(log_sum)
        weights = tl.exp(log_sum - largest)
        total = tl.sum(weights)
        if sinks is not None:
            total += tl.exp(tl.load(sinks + head) - largest)
        partials = tl.load(partial + index[:, None] * SIZE + dims[None, :], is_loaded, 0.0)
        joined = tl.sum(partials * weights[:, None], 0) / total
        out_row = out + ((first_token + in_tile) * HEADS + head) * SIZE
        tl.store(out_row + dims, joined.to(out.dtype.element_ty), dims < SIZE)


def tile_programs(heads: int, kv_heads: int, tiling: Tiling) -> int:
    """Return how many programs share the heads of one tile."""
    return kv_heads * -(-(heads // kv_heads) // tiling.queries)


def prefill_tile_tokens(heads: int, kv_heads: int, tiling: Tiling) -> int:
    """Return the most tokens that a tile of a prefill may have."""
    return max(tiling.queries // (heads // kv_heads), 1)


def prefill(q: Tensor, out: Tensor, pages: Pages, division: Division, scoring: Scoring, tiling: Tiling) -> None:
    """Run causal attention for chunks of prompts. Of `out`, only the tokens that are in a tile are written."""
    tile_tokens = prefill_tile_tokens(q.shape[1], pages.keys.shape[2], tiling)
    tiling = _with_room_to_convert(tiling, pages)
    _launch(_prefill, q, out, pages, division, scoring, tiling, tile_tokens)


def decode(q: Tensor, out: Tensor, pages: Pages, division: Division, scoring: Scoring, tiling: Tiling) -> None:
    """Do the same for tiles of one token."""
    group = q.shape[1] // pages.keys.shape[2]
    tiling = tiling._replace(queries=min(tiling.queries, _dot_dim(group)))
    if scoring.value_size > 256:
        tiling = _with_room_to_convert(tiling, pages)
    _launch(_decode, q, out, pages, division, scoring, tiling, tile_tokens=1)


def _with_room_to_convert(tiling: Tiling, pages: Pages) -> Tiling:
    """Return a tiling of half the keys if they are FP8, whose conversion takes registers."""
    return tiling._replace(keys=max(tiling.keys // 2, _MIN_DOT_DIM)) if fp8.mantissa_bits(pages.keys) else tiling


def _launch(
    kernel: Any,
    q: Tensor,
    out: Tensor,
    pages: Pages,
    division: Division,
    scoring: Scoring,
    tiling: Tiling,
    tile_tokens: int,
) -> None:
    _, heads, size = q.shape
    _, page, kv_heads, _ = pages.keys.shape
    value_size = scoring.value_size
    tile_count = len(division.tiles)
    helpers = len(division.owners)
    keys = fp8.as_argument(pages.keys)
    values = None if pages.values is None else fp8.as_argument(pages.values)
    partial = q.new_empty((2 * helpers, tile_tokens, heads, value_size), dtype=torch.float32)
    log_sums = partial.new_empty(2 * helpers, tile_tokens, heads)
    kernel[((helpers + tile_count) * tile_programs(heads, kv_heads, tiling),)](
        q, keys, values, scoring.sinks, out, partial, log_sums, pages.table, *division, tile_count, helpers,
        q.stride(0), pages.table.stride(0), scoring.scale, scoring.cap, scoring.window or NO_WINDOW,
        bool(scoring.cap), fp8.mantissa_bits(pages.keys), pages.converts_e4m3, heads, kv_heads, size, value_size, page,
        tile_tokens, tiling.queries, tiling.keys, _dot_dim(value_size), _dot_dim(size - value_size),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    _join[(helpers, heads, triton.cdiv(tile_tokens, _JOINED_TOKENS))](
        partial, log_sums, scoring.sinks, out, *division, tile_count,
        heads, value_size, tile_tokens, _JOINED_TOKENS, MAX_PARTS, _dot_dim(value_size),
        num_warps=8 if value_size > 256 else 4,
    )  # fmt: skip


def _dot_dim(size: int) -> int:
    """Round a size up to one that `tl.dot` accepts."""
    return max(int(triton.next_power_of_2(size)), _MIN_DOT_DIM)
