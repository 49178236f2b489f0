"""Fused kernels for the work between matrix products. `engine.layers.ops` has the reference for each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mainstay.engine.kernels.triton import fp8
from mainstay.engine.kernels.triton.fp8 import narrowed
from mainstay.engine.layers.ops import HeadNorms
from mainstay.engine.layers.rotary import Angles

GATED_BLOCK = 1024
HEADS_AT_ONCE = 8


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, mask: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * tl.load(weight, mask, 0.0).to(tl.float32)


@triton.jit
def _add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    delta_weight: tl.tensor | None,
    out: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    added = tl.load(delta + offsets, mask, 0.0).to(tl.float32)
    if delta_weight is not None:
        added = _normed(added, delta_weight + columns, mask, eps, SIZE)
    stored = (tl.load(residual + offsets, mask, 0.0).to(tl.float32) + added).to(residual.dtype.element_ty)
    tl.store(residual + offsets, stored, mask)
    normed = _normed(stored.to(tl.float32), weight + columns, mask, eps, SIZE)
    tl.store(out + offsets, normed.to(out.dtype.element_ty), mask)


def add_norm(residual: Tensor, delta: Tensor, weight: Tensor, eps: float, delta_weight: Tensor | None) -> Tensor:
    """Add `delta` to `residual` in place, and return the sum's RMSNorm. `delta_weight` norms `delta` first."""
    out = torch.empty_like(delta)
    tokens, size = residual.shape
    block = triton.next_power_of_2(size)
    warps = min(max(block // 512, 1), 16)
    _add_norm[(tokens,)](residual, delta, weight, delta_weight, out, eps, size, block, num_warps=warps)
    return out


@triton.jit
def _gated(gate_up: tl.tensor, out: tl.tensor, GELU: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < SIZE
    gate = tl.load(gate_up + token * 2 * SIZE + columns, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + columns, mask, 0.0).to(tl.float32)
    # (1 + tanh(y)) / 2 is sigmoid(2y), and the constant is 2 * sqrt(2 / pi).
    sigmoid_arg = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(out + token * SIZE + columns, (gate * tl.sigmoid(sigmoid_arg) * up).to(out.dtype.element_ty), mask)


def gated(gate_up: Tensor, gelu: bool) -> Tensor:
    """Return `activation(gate) * up`, with SiLU or with GELU's tanh approximation."""
    tokens = len(gate_up)
    size = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, size)
    _gated[(tokens, triton.cdiv(size, GATED_BLOCK))](gate_up, out, gelu, size, GATED_BLOCK)
    return out


@triton.jit(do_not_specialize=["slots"])
def _rotate_store(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norms: tl.tensor | None,
    eps: float,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]  # queries, then keys, then values
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    mask = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    first = pair
    second = pair + HALF
    if ROTARY_HALF < HALF:  # the elements that are not rotated are paired among themselves, at an angle of 0
        first = tl.where(pair < ROTARY_HALF, pair, pair + ROTARY_HALF)
        second = tl.where(pair < ROTARY_HALF, pair + ROTARY_HALF, second)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF
    low = tl.load(source + first, mask, 0.0)
    high = tl.load(source + second, mask, 0.0)
    x = low.to(tl.float32)
    y = high.to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + eps)[:, None]
        norm_weight = norms + tl.where(head < HEADS, 0, 2 * HALF)
        x = x * scale * tl.load(norm_weight + first, mask, 0.0)
        y = y * scale * tl.load(norm_weight + second, mask, 0.0)
    cosine = tl.load(cos + token * 2 * ROTARY_HALF + pair, pair < ROTARY_HALF, 1.0).to(tl.float32)
    sine = tl.load(sin + token * 2 * ROTARY_HALF + ROTARY_HALF + pair, pair < ROTARY_HALF, 0.0).to(tl.float32)
    rotated_low = (x * cosine - y * sine).to(low.dtype)
    rotated_high = (y * cosine + x * sine).to(low.dtype)

    is_query = mask & (head < HEADS)
    is_value = mask & (head >= HEADS + KV_HEADS)
    is_key = mask & (head >= HEADS) & (head < HEADS + KV_HEADS)
    tl.store(source + first, rotated_low, is_query)
    tl.store(source + second, rotated_high, is_query)
    offsets = (tl.load(slots + token).to(tl.int64) * KV_HEADS + head - HEADS) * 2 * HALF
    tl.store(keys + offsets + first, narrowed(rotated_low, FP8), is_key)
    tl.store(keys + offsets + second, narrowed(rotated_high, FP8), is_key)
    offsets -= KV_HEADS * 2 * HALF
    tl.store(values + offsets + first, narrowed(low, FP8), is_value)
    tl.store(values + offsets + second, narrowed(high, FP8), is_value)


def rotate_store(
    qkv: Tensor, angles: Angles, norms: HeadNorms | None, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """Apply QK-norm and the rotary embedding, write the keys and values to their slots, and return the queries."""
    tokens, all_heads, size = qkv.shape
    kv_heads = keys.shape[1]
    heads = all_heads - 2 * kv_heads
    half = size // 2
    sizes = heads, kv_heads, half, angles.cos.shape[-1] // 2, HEADS_AT_ONCE, triton.next_power_of_2(half)
    cached = fp8.as_argument(keys), fp8.as_argument(values)
    _rotate_store[(tokens, triton.cdiv(all_heads, HEADS_AT_ONCE))](
        qkv, *angles, *(norms or (None, 0.0)), *cached, slots, *sizes, fp8.mantissa_bits(keys)
    )
    return qkv[:, :heads]
