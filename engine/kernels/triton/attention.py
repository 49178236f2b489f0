"""Paged attention with an online softmax, as in FlashAttention.

A prefill program takes a tile of one sequence's queries for one head. A decode program takes the query heads that
share a KV head and one part of their context, so that a small batch still fills the GPU (split-KV); a second kernel
joins the parts. Slots past a sequence's end are never loaded, so whatever they hold cannot reach the result.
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

    queries: int
    keys: int
    warps: int
    stages: int


class Scoring(NamedTuple):
    """How a layer turns queries and keys into attention scores."""

    scale: float
    cap: float  # the soft cap, or 0 for none
    window: int  # the sliding window, or 0 for none


def prefill_tiling(capability: int, head_size: int) -> Tiling:
    """Return the largest tiling that fits shared memory: 64 KB on a T4, 99 KB on an A10G, L4 or L40S, or more."""
    if capability < 80:
        return Tiling(16 if head_size > 128 else 32, 16, 8, 1)
    if head_size > 128:
        return Tiling(64, 32, 8, 2)
    return Tiling(128, 64, 8, 3 if capability in (80, 90) else 2)


def decode_tiling(capability: int, head_size: int) -> Tiling:
    if capability < 80:
        return Tiling(_MIN_DOT_DIM, 16 if head_size > 128 else 32, 4, 1)
    return Tiling(_MIN_DOT_DIM, 32 if head_size > 128 else 64, 4, 3)


@triton.jit
def _accumulate(
    queries: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    first: int,
    end: int,
    scale: float,
    cap: float,
    window: int,
    CAPPED: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attend to the context from `first` up to `end`. Returns the output and each query's log-sum-exp."""
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    row_max = tl.full([BLOCK_Q], -1e30, tl.float32)  # not -inf, since -inf minus -inf is NaN
    row_sum = tl.zeros([BLOCK_Q], tl.float32)
    acc = tl.zeros([BLOCK_Q, BLOCK_SIZE], tl.float32)
    for start in range(first, end, BLOCK_K):
        k_pos = start + tl.arange(0, BLOCK_K)
        slots = tl.load(pages + k_pos // PAGE, k_pos < end, 0).to(tl.int64) * PAGE + k_pos % PAGE
        offsets = slots[:, None] * SLOT_STRIDE + dims
        kv_mask = (k_pos[:, None] < end) & (dims < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, kv_mask, 0.0))) * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        distance = positions[:, None] - k_pos[None, :]
        scores = tl.where((k_pos[None, :] < end) & (distance >= 0) & (distance < window), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(queries.dtype), tl.load(values + offsets, kv_mask, 0.0), acc * rescale[:, None])
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a part with nothing in it
    return acc / row_sum[:, None], row_max + tl.log(row_sum)


@triton.jit(do_not_specialize=["table", "tiles", "table_stride", "window"])
def _prefill(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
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
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    # Heads vary fastest, so that programs which read the same keys run together and find them in the cache.
    tile = tiles + tl.program_id(0) // HEADS * 4
    head = tl.program_id(0) % HEADS
    row = tl.load(tile)
    first_token = tl.load(tile + 1)
    start = tl.load(tile + 2)
    end = tl.load(tile + 3)
    q_range = tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    tokens = (first_token + q_range).to(tl.int64)[:, None]
    mask = (start + q_range[:, None] < end) & (dims < SIZE)
    queries = tl.load(q + tokens * q_stride + head * SIZE + dims, mask, 0.0)
    kv_offset = head // (HEADS // KV_HEADS) * SIZE
    first = tl.maximum(start - window + 1, 0) // BLOCK_K * BLOCK_K
    attended, _ = _accumulate(
        queries, start + q_range, keys + kv_offset, values + kv_offset, table + row * table_stride, first, end,
        scale, cap, window, CAPPED, KV_HEADS * SIZE, SIZE, PAGE, BLOCK_Q, BLOCK_K, BLOCK_SIZE,
    )  # fmt: skip
    tl.store(out + (tokens * HEADS + head) * SIZE + dims, attended.to(out.dtype.element_ty), mask)


def prefill(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, tiles: Tensor, scoring: Scoring, tiling: Tiling
) -> Tensor:
    """Run causal attention for chunks of prompts. `table` is the page table.

    A tile is (its row of `table`, its first index in `q`, its first position, one past its last position).
    """
    _, heads, size = q.shape
    _, page, kv_heads, _ = keys.shape
    out = q.new_empty(q.shape)
    _prefill[(len(tiles) * heads,)](
        q, keys, values, out, table, tiles, q.stride(0), table.stride(0),
        scoring.scale, scoring.cap, scoring.window or NO_WINDOW, bool(scoring.cap),
        heads, kv_heads, size, page, tiling.queries, tiling.keys, _dot_dim(size),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table", "lengths", "table_stride", "window"])
def _decode(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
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
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    part = tl.program_id(1)
    parts = tl.num_programs(1)
    # The parts are cut here and not on the host, so that one CUDA graph suits contexts of any length.
    length = tl.load(lengths + row)
    first = tl.maximum(length - window, 0) // BLOCK_K * BLOCK_K
    part_size = tl.cdiv(length - first, parts * BLOCK_K) * BLOCK_K
    first += part * part_size
    q_range = tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    heads = kv_head * (HEADS // KV_HEADS) + q_range
    is_head = q_range < HEADS // KV_HEADS
    mask = is_head[:, None] & (dims < SIZE)
    queries = tl.load(q + row * q_stride + heads[:, None] * SIZE + dims, mask, 0.0)
    attended, log_sum = _accumulate(
        queries, tl.zeros([BLOCK_Q], tl.int32) + length - 1, keys + kv_head * SIZE, values + kv_head * SIZE,
        table + row * table_stride, first, tl.minimum(first + part_size, length),
        scale, cap, window, CAPPED, KV_HEADS * SIZE, SIZE, PAGE, BLOCK_Q, BLOCK_K, BLOCK_SIZE,
    )  # fmt: skip
    index = (row * HEADS + heads) * parts + part
    tl.store(partial + index[:, None] * SIZE + dims, attended, mask)
    tl.store(log_sums + index, log_sum, is_head)


@triton.jit(do_not_specialize=["parts"])
def _join(
    partial: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    parts: int,
    SIZE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Merge the parts of one head's context, each weighted by its log-sum-exp."""
    part = tl.arange(0, BLOCK_PARTS)
    dims = tl.arange(0, BLOCK_SIZE)
    index = tl.program_id(0) * parts + part
    log_sum = tl.load(log_sums + index, part < parts, float("-inf"))
    weights = tl.exp(log_sum - tl.max(log_sum))
    partials = tl.load(
        partial + index[:, None] * SIZE + dims[None, :], (part < parts)[:, None] & (dims < SIZE)[None, :], 0.0
    )
    joined = tl.sum(partials * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * SIZE + dims, joined.to(out.dtype.element_ty), dims < SIZE)


def decode(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    parts: int,
    scoring: Scoring,
    tiling: Tiling,
) -> Tensor:
    """Run attention for one query of each sequence, with its context split into `parts`."""
    rows, heads, size = q.shape
    _, page, kv_heads, _ = keys.shape
    partial = q.new_empty((rows, heads, parts, size), dtype=torch.float32)
    log_sums = partial.new_empty(rows, heads, parts)
    out = q.new_empty(q.shape)
    _decode[(rows * kv_heads, parts)](
        q, keys, values, partial, log_sums, table, lengths, q.stride(0), table.stride(0),
        scoring.scale, scoring.cap, scoring.window or NO_WINDOW, bool(scoring.cap),
        heads, kv_heads, size, page, max(tiling.queries, _dot_dim(heads // kv_heads)), tiling.keys, _dot_dim(size),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    _join[(rows * heads,)](partial, log_sums, out, parts, size, MAX_PARTS, _dot_dim(size))
    return out


def _dot_dim(size: int) -> int:
    """Round a size up to one that `tl.dot` accepts."""
    return max(int(triton.next_power_of_2(size)), _MIN_DOT_DIM)
