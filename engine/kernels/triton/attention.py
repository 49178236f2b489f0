"""Paged attention with an online softmax, as in FlashAttention.

A prefill program takes a tile of one sequence's queries for one head. A decode program takes the query heads that
share a KV head and one part of their context, so that a small batch still fills the GPU (split-KV); a second kernel
joins the parts. Slots past a sequence's end, and pages before its window, are never loaded. So whatever they hold
cannot reach the result.

A latent layer (MLA) has no `values`. A key's leading numbers are loaded once and serve as its value too. The numbers
after those, its *rest*, get a product of their own, since a block's size must be a power of two.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_PARTS = 32
NO_WINDOW = 1 << 30
_MIN_DOT_DIM = 16


class Tiling(NamedTuple):
    """A launch's block sizes, with Triton's `num_warps` and `num_stages`."""

    queries: int  # tokens in a prefill, and at most so many heads in a decode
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

    `q_rows` points to each query.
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
        key_block = tl.load(keys + offsets, kv_mask, 0.0)
        scores = tl.dot(queries, tl.trans(key_block))
        if VALUE_SIZE < SIZE:
            key_rests = tl.load(keys + rows + rest_dims, (k_pos[:, None] < end) & (rest_dims < SIZE), 0.0)
            scores = tl.dot(query_rests, tl.trans(key_rests), scores)
        scores *= scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        distance = positions[:, None] - k_pos[None, :]
        scores = tl.where((k_pos[None, :] < end) & (distance >= 0) & (distance < window), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        value_block = key_block if values is None else tl.load(values + offsets, kv_mask, 0.0)
        acc = tl.dot(probs.to(queries.dtype), value_block, acc * rescale[:, None])
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a part with nothing in it
    return acc / row_sum[:, None], row_max + tl.log(row_sum)


@triton.jit(do_not_specialize=["sinks", "table", "tiles", "table_stride", "window"])
def _prefill(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor | None,
    sinks: tl.tensor | None,
    out: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    q_stride: int,
    table_stride: int,
    scale: float,
    cap: float,
    window: int,
    CAPPED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    # Heads vary fastest, so that programs which read the same keys run together and find them in the cache.
    tile = tiles + tl.program_id(0) // HEADS * 4
    head = tl.program_id(0) % HEADS
    row = tl.load(tile)
    first_token = tl.load(tile + 1)
    start = tl.load(tile + 2)
    end = tl.load(tile + 3)
    positions = start + tl.arange(0, BLOCK_Q)
    tokens = (first_token + tl.arange(0, BLOCK_Q)).to(tl.int64)
    is_query = positions < end
    first = _aligned(start - window + 1, PAGE, BLOCK_K)
    attended, log_sum = _accumulate(
        q + tokens * q_stride + head * SIZE, is_query, positions, keys, values, head // (HEADS // KV_HEADS),
        table + row * table_stride, first, end, scale, cap, window,
        CAPPED, KV_HEADS, SIZE, VALUE_SIZE, PAGE, BLOCK_Q, BLOCK_K, BLOCK_VALUE, BLOCK_REST,
    )  # fmt: skip
    if sinks is not None:
        attended *= tl.sigmoid(tl.where(is_query, log_sum, 0.0) - tl.load(sinks + head))[:, None]
    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    offsets = (tokens[:, None] * HEADS + head) * VALUE_SIZE + dims
    tl.store(out + offsets, attended.to(out.dtype.element_ty), is_query[:, None] & (dims < VALUE_SIZE))


def prefill(
    q: Tensor, keys: Tensor, values: Tensor | None, table: Tensor, tiles: Tensor, scoring: Scoring, tiling: Tiling
) -> Tensor:
    """Run causal attention for chunks of prompts. `table` is the page table.

    A tile is (its row of `table`, its first index in `q`, its first position, one past its last position).
    """
    tokens, heads, size = q.shape
    _, page, kv_heads, _ = keys.shape
    value_size = scoring.value_size
    out = q.new_empty(tokens, heads, value_size)
    _prefill[(len(tiles) * heads,)](
        q, keys, values, scoring.sinks, out, table, tiles, q.stride(0), table.stride(0),
        scoring.scale, scoring.cap, scoring.window or NO_WINDOW, bool(scoring.cap),
        heads, kv_heads, size, value_size, page,
        tiling.queries, tiling.keys, _dot_dim(value_size), _dot_dim(size - value_size),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


# A lone query counts as contiguous whatever its stride and alignment, so it may come with any.
@triton.jit(do_not_specialize=["q", "q_stride", "table", "lengths", "table_stride", "window"])
def _decode(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor | None,
    partial: tl.tensor,
    log_sums: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    q_stride: int,
    table_stride: int,
    scale: float,
    cap: float,
    window: int,
    CAPPED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HEAD_BLOCKS: tl.constexpr = (GROUP + BLOCK_Q - 1) // BLOCK_Q
    row = tl.program_id(0) // (KV_HEADS * HEAD_BLOCKS)
    kv_head = tl.program_id(0) // HEAD_BLOCKS % KV_HEADS
    in_group = tl.program_id(0) % HEAD_BLOCKS * BLOCK_Q + tl.arange(0, BLOCK_Q)
    heads = kv_head * GROUP + in_group
    is_head = in_group < GROUP
    part = tl.program_id(1)
    parts = tl.num_programs(1)
    # The parts are cut here and not on the host, so that one CUDA graph suits contexts of any length.
    length = tl.load(lengths + row)
    first = _aligned(length - window, PAGE, BLOCK_K)
    part_size = tl.cdiv(length - first, parts * BLOCK_K) * BLOCK_K
    first += part * part_size
    attended, log_sum = _accumulate(
        q + row * q_stride + heads * SIZE, is_head, tl.zeros([BLOCK_Q], tl.int32) + length - 1, keys, values, kv_head,
        table + row * table_stride, first, tl.minimum(first + part_size, length), scale, cap, window,
        CAPPED, KV_HEADS, SIZE, VALUE_SIZE, PAGE, BLOCK_Q, BLOCK_K, BLOCK_VALUE, BLOCK_REST,
    )  # fmt: skip
    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    index = (row * HEADS + heads) * parts + part
    tl.store(partial + index[:, None] * VALUE_SIZE + dims, attended, is_head[:, None] & (dims < VALUE_SIZE))
    tl.store(log_sums + index, log_sum, is_head)


@triton.jit(do_not_specialize=["sinks", "parts"])
def _join(
    partial: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    parts: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Merge the parts of one head's context, each weighted by its log-sum-exp. Its sink is counted here, once."""
    part = tl.arange(0, BLOCK_PARTS)
    dims = tl.arange(0, BLOCK_SIZE)
    index = tl.program_id(0) * parts + part
    log_sum = tl.load(log_sums + index, part < parts, float("-inf"))
    largest = tl.max(log_sum)
    weights = tl.exp(log_sum - largest)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(0) % HEADS) - largest)
    partials = tl.load(
        partial + index[:, None] * SIZE + dims[None, :], (part < parts)[:, None] & (dims < SIZE)[None, :], 0.0
    )
    joined = tl.sum(partials * weights[:, None], 0) / total
    tl.store(out + tl.program_id(0) * SIZE + dims, joined.to(out.dtype.element_ty), dims < SIZE)


def decode_programs(heads: int, kv_heads: int, tiling: Tiling) -> int:
    """Return how many programs share the heads of one sequence."""
    return kv_heads * -(-(heads // kv_heads) // tiling.queries)


def decode(
    q: Tensor,
    keys: Tensor,
    values: Tensor | None,
    table: Tensor,
    lengths: Tensor,
    parts: int,
    scoring: Scoring,
    tiling: Tiling,
) -> Tensor:
    """Run attention for one query of each sequence, with its context split into `parts`."""
    rows, heads, size = q.shape
    _, page, kv_heads, _ = keys.shape
    value_size = scoring.value_size
    partial = q.new_empty((rows, heads, parts, value_size), dtype=torch.float32)
    log_sums = partial.new_empty(rows, heads, parts)
    out = q.new_empty(rows, heads, value_size)
    block_heads = min(tiling.queries, _dot_dim(heads // kv_heads))
    _decode[(rows * decode_programs(heads, kv_heads, tiling), parts)](
        q, keys, values, partial, log_sums, table, lengths, q.stride(0), table.stride(0),
        scoring.scale, scoring.cap, scoring.window or NO_WINDOW, bool(scoring.cap),
        heads, kv_heads, size, value_size, page,
        block_heads, tiling.keys, _dot_dim(value_size), _dot_dim(size - value_size),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    _join[(rows * heads,)](
        partial, log_sums, scoring.sinks, out, parts, heads, value_size, MAX_PARTS, _dot_dim(value_size),
        num_warps=tiling.warps,
    )  # fmt: skip
    return out


def _dot_dim(size: int) -> int:
    """Round a size up to one that `tl.dot` accepts."""
    return max(int(triton.next_power_of_2(size)), _MIN_DOT_DIM)
