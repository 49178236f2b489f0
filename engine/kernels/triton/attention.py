"""Attention that reads keys and values where they lie in the pool, with the softmax taken a block at a time.

A prefill program takes a tile of one sequence's queries for one head. A decode program takes the query heads that
share a KV head and one part of their context, so that a small batch still fills the card; a second kernel joins the
parts. Slots past a sequence's end are never loaded, so whatever they hold cannot reach the result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_PARTS = 32
NO_WINDOW = 1 << 30
_LEAST_DOT_SIDE = 16


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Scoring(NamedTuple):
    scale: float
    cap: float  # 0 is none
    window: int  # 0 is none


def prefill_tiling(capability: int, head_size: int) -> Tiling:
    """As large as the card's shared memory allows: 64 KB on a T4, 99 KB on an A10G, L4 or L40S, more on the rest."""
    if capability < 80:
        return Tiling(16 if head_size > 128 else 32, 16, 8, 1)
    if head_size > 128:
        return Tiling(64, 32, 8, 2)
    return Tiling(128, 64, 8, 3 if capability in (80, 90) else 2)


def decode_tiling(capability: int, head_size: int) -> Tiling:
    if capability < 80:
        return Tiling(_LEAST_DOT_SIDE, 16 if head_size > 128 else 32, 4, 1)
    return Tiling(_LEAST_DOT_SIDE, 32 if head_size > 128 else 64, 4, 3)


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
    """Attend to the context from `first` up to `end`. Also gives the log of each query's sum of exponentials."""
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    best = tl.full([BLOCK_Q], -1e30, tl.float32)  # not -inf, which less itself is NaN
    total = tl.zeros([BLOCK_Q], tl.float32)
    summed = tl.zeros([BLOCK_Q, BLOCK_SIZE], tl.float32)
    for start in range(first, end, BLOCK_K):
        at = start + tl.arange(0, BLOCK_K)
        slots = tl.load(pages + at // PAGE, at < end, 0).to(tl.int64) * PAGE + at % PAGE
        offsets = slots[:, None] * SLOT_STRIDE + dims
        written = (at[:, None] < end) & (dims < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, written, 0.0))) * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        behind = positions[:, None] - at[None, :]
        scores = tl.where((at[None, :] < end) & (behind >= 0) & (behind < window), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        best, total = new_best, total * fade + tl.sum(weights, 1)
        summed = tl.dot(weights.to(queries.dtype), tl.load(values + offsets, written, 0.0), summed * fade[:, None])
    total = tl.where(total == 0, 1.0, total)  # a part with nothing in it
    return summed / total[:, None], best + tl.log(total)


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
    tile, head = tiles + tl.program_id(0) // HEADS * 4, tl.program_id(0) % HEADS
    row, first_token, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    ahead, dims = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_SIZE)[None, :]
    tokens = (first_token + ahead).to(tl.int64)[:, None]
    inside = (start + ahead[:, None] < end) & (dims < SIZE)
    queries = tl.load(q + tokens * q_stride + head * SIZE + dims, inside, 0.0)
    kv_head = head // (HEADS // KV_HEADS) * SIZE
    first = tl.maximum(start - window + 1, 0) // BLOCK_K * BLOCK_K
    attended, _ = _accumulate(
        queries, start + ahead, keys + kv_head, values + kv_head, table + row * table_stride, first, end,
        scale, cap, window, CAPPED, KV_HEADS * SIZE, SIZE, PAGE, BLOCK_Q, BLOCK_K, BLOCK_SIZE,
    )  # fmt: skip
    tl.store(out + (tokens * HEADS + head) * SIZE + dims, attended.to(out.dtype.element_ty), inside)


def prefill(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, tiles: Tensor, scoring: Scoring, tiling: Tiling
) -> Tensor:
    """A tile is (its row of `table`, its first index in `q`, its first position, one past its last position)."""
    (_, heads, size), (_, page, kv_heads, _) = q.shape, keys.shape
    out = q.new_empty(q.shape)
    _prefill[(len(tiles) * heads,)](
        q, keys, values, out, table, tiles, q.stride(0), table.stride(0),
        scoring.scale, scoring.cap, scoring.window or NO_WINDOW, bool(scoring.cap),
        heads, kv_heads, size, page, tiling.queries, tiling.keys, _side(size),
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
    row, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    part, parts = tl.program_id(1), tl.num_programs(1)
    # The parts are cut here and not on the host, so that one CUDA graph suits contexts of any length.
    length = tl.load(lengths + row)
    first = tl.maximum(length - window, 0) // BLOCK_K * BLOCK_K
    share = tl.cdiv(length - first, parts * BLOCK_K) * BLOCK_K
    first += part * share
    sharers, dims = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_SIZE)[None, :]
    heads, real = kv_head * (HEADS // KV_HEADS) + sharers, sharers < HEADS // KV_HEADS
    inside = real[:, None] & (dims < SIZE)
    queries = tl.load(q + row * q_stride + heads[:, None] * SIZE + dims, inside, 0.0)
    attended, log_sum = _accumulate(
        queries, tl.zeros([BLOCK_Q], tl.int32) + length - 1, keys + kv_head * SIZE, values + kv_head * SIZE,
        table + row * table_stride, first, tl.minimum(first + share, length),
        scale, cap, window, CAPPED, KV_HEADS * SIZE, SIZE, PAGE, BLOCK_Q, BLOCK_K, BLOCK_SIZE,
    )  # fmt: skip
    at = (row * HEADS + heads) * parts + part
    tl.store(partial + at[:, None] * SIZE + dims, attended, inside)
    tl.store(log_sums + at, log_sum, real)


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
    each, dims = tl.arange(0, BLOCK_PARTS), tl.arange(0, BLOCK_SIZE)
    at = tl.program_id(0) * parts + each
    log_sum = tl.load(log_sums + at, each < parts, float("-inf"))
    weights = tl.exp(log_sum - tl.max(log_sum))
    pieces = tl.load(
        partial + at[:, None] * SIZE + dims[None, :], (each < parts)[:, None] & (dims < SIZE)[None, :], 0.0
    )
    joined = tl.sum(pieces * weights[:, None], 0) / tl.sum(weights)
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
    (rows, heads, size), (_, page, kv_heads, _) = q.shape, keys.shape
    partial = q.new_empty((rows, heads, parts, size), dtype=torch.float32)
    log_sums, out = partial.new_empty(rows, heads, parts), q.new_empty(q.shape)
    _decode[(rows * kv_heads, parts)](
        q, keys, values, partial, log_sums, table, lengths, q.stride(0), table.stride(0),
        scoring.scale, scoring.cap, scoring.window or NO_WINDOW, bool(scoring.cap),
        heads, kv_heads, size, page, max(tiling.queries, _side(heads // kv_heads)), tiling.keys, _side(size),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    _join[(rows * heads,)](partial, log_sums, out, parts, size, MAX_PARTS, _side(size))
    return out


def _side(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), _LEAST_DOT_SIDE)
