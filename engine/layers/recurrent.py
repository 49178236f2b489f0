"""The recurrent layers' operators, in plain torch. They are the reference for the compiled and the Triton kernels.

Each steps through a sequence's tokens one by one, in float32, so a state is the same however its tokens were chunked.
A state is read from one slot and written to others. So a step that fails or is rejected has destroyed nothing.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.device.hardware import Hardware

NO_SLOT = 0  # as a source it stands for a state of zeros, and as a target it is not written
L2_EPS = 1e-6


class StateMetadata(NamedTuple):
    """Where a batch's recurrent states come from and go to. A *run* is one sequence's tokens, with its drafts.

    All are int32 on the device. A graph refills them before each replay, so a kernel's host must never read them.
    """

    starts: Tensor  # [runs + 1]: each run's first token, and then the number of tokens. A run may be empty
    sources: Tensor  # [runs]: the slot that holds the state before the run
    # [tokens]: the slot to hold the state after each token. No other token may write it, and no other run may read it.
    targets: Tensor


def with_dense_tokens(activations: Tensor) -> Tensor:
    """Return activations with each token's numbers side by side, as the kernels read them. A copy is rare."""
    return activations if activations[0].is_contiguous() else activations.contiguous()


def _scan(states: Tensor, metadata: StateMetadata, step: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> Tensor:
    """Return every token's output. `step` takes a state and a token's index, and gives the next state and an output."""
    starts = metadata.starts.tolist()
    targets = metadata.targets.tolist()
    outputs = []
    for run, source in enumerate(metadata.sources.tolist()):
        state = torch.zeros_like(states[0]) if source == NO_SLOT else states[source]
        for token in range(starts[run], starts[run + 1]):
            state, output = step(state, token)
            outputs.append(output)
            if targets[token] != NO_SLOT:
                states[targets[token]] = state
    return torch.stack(outputs)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, metadata: StateMetadata
) -> Tensor:
    """Return a causal depthwise convolution of [tokens, channels].

    `weight` is float32 [width, channels], oldest input first. A state is the last inputs: [width - 1, channels].
    """

    def step(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state, x[token, None].float()])
        return inputs[1:], (inputs * weight).sum(0)

    out = _scan(states, metadata, step)
    if bias is not None:
        out += bias
    return (functional.silu(out) if silu else out).to(x.dtype)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, metadata: StateMetadata
) -> Tensor:
    """Return the gated delta rule's output, in the shape of `v`. It L2-normalizes q and k, and scales q.

    q and k are [tokens, key heads, key size], and v is [tokens, heads, value size]. A key head serves consecutive
    heads. `beta` is float32 [tokens, heads]. `log_decay` is float32 [tokens, heads, 1 or key size].
    A state is [heads, key size, value size].
    """

    def normalized(heads: Tensor) -> Tensor:
        heads = heads.float().repeat_interleave(v.shape[1] // heads.shape[1], 1)
        return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_EPS)

    queries = normalized(q) * q.shape[-1] ** -0.5
    keys = normalized(k)

    def step(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        key = keys[token, :, :, None]
        state = state * log_decay[token, :, :, None].exp()
        correction = beta[token, :, None] * (v[token] - (state * key).sum(1))
        state = state + key * correction[:, None]
        return state, (state * queries[token, :, :, None]).sum(1)

    return _scan(states, metadata, step).to(v.dtype)


def mamba2_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, states: Tensor, metadata: StateMetadata
) -> Tensor:
    """Return Mamba-2's selective scan of [tokens, heads, head size], without its skip connection.

    `dt` is float32 [tokens, heads], after its softplus, and `a` is float32 [heads], negative. `b` and `c` are
    [tokens, groups, state size], and a group serves consecutive heads. A state is [heads, state size, head size].
    """
    heads_in_a_group = x.shape[1] // b.shape[1]
    b = b.float().repeat_interleave(heads_in_a_group, 1)
    c = c.float().repeat_interleave(heads_in_a_group, 1)

    def step(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        decay = (dt[token] * a).exp()
        added = dt[token, :, None] * x[token]
        state = state * decay[:, None, None] + b[token, :, :, None] * added[:, None]
        return state, (state * c[token, :, :, None]).sum(1)

    return _scan(states, metadata, step).to(x.dtype)


class RecurrentOperators(NamedTuple):
    """The implementation in use of each operator. A tensor of activations may have any stride between its tokens."""

    causal_conv: Callable[..., Tensor] = causal_conv
    delta_rule: Callable[..., Tensor] = delta_rule
    mamba2_scan: Callable[..., Tensor] = mamba2_scan


def operators(hardware: Hardware, fused_kernels: tuple[str, ...]) -> RecurrentOperators:
    """Return the fastest operators that may be used: the Triton kernel for each that is named in `fused_kernels`."""
    chosen = {}
    for name in RecurrentOperators._fields:
        if name in fused_kernels:
            chosen[name] = getattr(import_module("mainstay.engine.kernels.triton.recurrent"), name)
        elif hardware.has_native:
            chosen[name] = getattr(import_module("mainstay.engine.kernels.cpu.recurrent"), name)
    return RecurrentOperators(**chosen)


class RecurrentStates(NamedTuple):
    """All that a batch's recurrent layers need."""

    tensors: Mapping[int, Tensor]  # by a layer's index in the cache: float32 [slot, *its state's shape]
    metadata: StateMetadata
    ops: RecurrentOperators
