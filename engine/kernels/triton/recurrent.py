"""Kernels for the recurrent layers. `engine.layers.recurrent` has the reference for each, and says what a run is.

A program takes one run and one part of its state, which no other program touches. It reads where the run lies from
the device, so a CUDA graph suits any batch of its size.

A model's `StateShape` is all that the self-check knows of a layer. So nothing else may choose a kernel's variant: not
the activations' strides or alignment, the number of key heads, the kind of decay, a bias or an activation.
"""

import triton
import triton.language as tl
from torch import Tensor

from mainstay.engine.layers import recurrent
from mainstay.engine.layers.recurrent import StateMetadata, with_dense_tokens

CONV_TOKENS = 16
CONV_CHANNELS = 64
SCAN_ELEMENTS = 2048  # of a state, which a program keeps in its registers

_NO_SLOT = tl.constexpr(recurrent.NO_SLOT)
_L2_EPS = tl.constexpr(recurrent.L2_EPS)
_STATE_ARGUMENTS = ["states", "slot_stride", *StateMetadata._fields]


@triton.jit(do_not_specialize=[*_STATE_ARGUMENTS, "x", "x_stride", "weight", "bias", "has_bias", "silu"])
def _causal_conv(
    states: tl.tensor,
    slot_stride: int,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    has_bias: int,
    silu: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    run = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    is_channel = channels < CHANNELS
    first = tl.load(starts + run)
    end = tl.load(starts + run + 1)
    source = tl.load(sources + run).to(tl.int64)
    biases = tl.load(bias + channels, is_channel & (has_bias != 0), 0.0)
    for start in range(first, end, BLOCK_TOKENS):
        tokens = (start + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
        mask = (tokens < end) & is_channel
        target = tl.load(targets + tokens, tokens < end, _NO_SLOT).to(tl.int64)
        total = tl.zeros([BLOCK_TOKENS, BLOCK_CHANNELS], tl.float32)
        for tap in tl.static_range(WIDTH):
            earlier = tokens - (WIDTH - 1 - tap)
            is_in_run = earlier >= first
            new = tl.load(x + earlier * x_stride + channels, mask & is_in_run, 0.0).to(tl.float32)
            in_source = source * slot_stride + (earlier - first + WIDTH - 1) * CHANNELS + channels
            old = tl.load(states + in_source, mask & ~is_in_run & (source != _NO_SLOT), 0.0)
            inputs = tl.where(is_in_run, new, old)
            total += inputs * tl.load(weight + tap * CHANNELS + channels, is_channel, 0.0)
            if tap > 0:
                # A target may be the source. Only the earlier taps read this row, and all threads must be past them.
                tl.debug_barrier()
                in_target = target * slot_stride + (tap - 1) * CHANNELS + channels
                tl.store(states + in_target, inputs, mask & (target != _NO_SLOT))
        total += biases
        total = tl.where(silu != 0, total * tl.sigmoid(total), total)
        tl.store(out + tokens * CHANNELS + channels, total.to(out.dtype.element_ty), mask)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, metadata: StateMetadata
) -> Tensor:
    """Return a causal depthwise convolution, a block of each run's tokens at a time."""
    width, channels = weight.shape
    x = with_dense_tokens(x)
    out = x.new_empty(len(x), channels)
    block_tokens = max(CONV_TOKENS, triton.next_power_of_2(width))  # so that only a run's first block reads its source
    _causal_conv[(len(metadata.sources), triton.cdiv(channels, CONV_CHANNELS))](
        states, states.stride(0), *metadata, x, x.stride(0), weight.contiguous(), weight if bias is None else bias, out,
        int(bias is not None), int(silu), channels, width, block_tokens, CONV_CHANNELS, num_stages=1,
    )  # fmt: skip
    return out


@triton.jit(
    do_not_specialize=[
        *_STATE_ARGUMENTS, "q", "q_stride", "k", "k_stride", "v", "v_stride", "decay", "strengths", "sharers", "decays"
    ]
)  # fmt: skip
def _scan(
    states: tl.tensor,
    slot_stride: int,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    q: tl.tensor,
    q_stride: int,
    k: tl.tensor,
    k_stride: int,
    v: tl.tensor,
    v_stride: int,
    decay: tl.tensor,
    strengths: tl.tensor,
    out: tl.tensor,
    sharers: int,
    decays: int,
    IS_DELTA_RULE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Step some columns of one head's state S through a run.

    Each token decays S, adds outer(key, strength * value), and gives S^T query. The delta rule first takes S^T key from
    the value, and its `decay` holds `decays` logarithms for each token and head. Mamba-2's is a rate for each head.
    """
    run = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    rows = tl.arange(0, BLOCK_KEY)
    columns = tl.program_id(1) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    is_row = rows < KEY_SIZE
    is_column = columns < VALUE_SIZE
    mask = is_row[:, None] & is_column[None, :]
    in_slot = (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns[None, :]
    in_keys = head // sharers * KEY_SIZE + rows
    source = tl.load(sources + run).to(tl.int64)
    state = tl.load(states + source * slot_stride + in_slot, mask & (source != _NO_SLOT), 0.0)
    for token in range(tl.load(starts + run), tl.load(starts + run + 1)):
        wide_token = tl.cast(token, tl.int64)
        index = wide_token * HEADS + head
        query = tl.load(q + wide_token * q_stride + in_keys, is_row, 0.0).to(tl.float32)
        key = tl.load(k + wide_token * k_stride + in_keys, is_row, 0.0).to(tl.float32)
        value = tl.load(v + wide_token * v_stride + head * VALUE_SIZE + columns, is_column, 0.0).to(tl.float32)
        strength = tl.load(strengths + index)
        target = tl.load(targets + token).to(tl.int64)
        if IS_DELTA_RULE:
            log_decay = tl.load(decay + index * decays + tl.minimum(rows, decays - 1))
            query *= tl.rsqrt((tl.sum(query * query) + _L2_EPS) * KEY_SIZE)
            key *= tl.rsqrt(tl.sum(key * key) + _L2_EPS)
            state *= tl.exp(log_decay)[:, None]
            value -= tl.sum(state * key[:, None], 0)
        else:
            state *= tl.exp(strength * tl.load(decay + head))
        state += key[:, None] * (strength * value)[None, :]
        output = tl.sum(state * query[:, None], 0)
        tl.store(out + index * VALUE_SIZE + columns, output.to(out.dtype.element_ty), is_column)
        if target != _NO_SLOT:
            tl.store(states + target * slot_stride + in_slot, state, mask)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, metadata: StateMetadata
) -> Tensor:
    """Return the gated delta rule's output."""
    return _launch_scan(q, k, v, log_decay, beta, states, metadata, is_delta_rule=True)


def mamba2_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, states: Tensor, metadata: StateMetadata
) -> Tensor:
    """Return Mamba-2's selective scan, without its skip connection."""
    return _launch_scan(c, b, x, a, dt, states, metadata, is_delta_rule=False)


def _launch_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strengths: Tensor,
    states: Tensor,
    metadata: StateMetadata,
    is_delta_rule: bool,
) -> Tensor:
    _, heads, value_size = v.shape
    _, key_heads, key_size = k.shape
    q, k, v = map(with_dense_tokens, (q, k, v))
    out = v.new_empty(v.shape)
    block_key = triton.next_power_of_2(key_size)
    block_value = min(max(SCAN_ELEMENTS // block_key, 1), triton.next_power_of_2(value_size))
    _scan[(len(metadata.sources) * heads, triton.cdiv(value_size, block_value))](
        states, states.stride(0), *metadata, q, q.stride(0), k, k.stride(0), v, v.stride(0),
        decay.contiguous(), strengths.contiguous(), out, heads // key_heads, decay.shape[-1],
        is_delta_rule, heads, key_size, value_size, block_key, block_value,
    )  # fmt: skip
    return out
