"""The elementwise work between matrix multiplications, in plain torch. It is the reference for the fused kernels."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mainstay.engine.kv_cache import fp8
from mainstay.engine.layers.rotary import Angles, rotate


class HeadNorms(NamedTuple):
    """The weights of QK-norm."""

    weights: Tensor  # float32 [2, head size]: for queries, then for keys
    eps: float


def add_norm(residual: Tensor, delta: Tensor, weight: Tensor, eps: float, delta_weight: Tensor | None) -> Tensor:
    """Add `delta` to the residual in place, and return the sum's RMSNorm. A `delta_weight` norms `delta` first.

    The weights have the residual's dtype, which may be wider than that of `delta` and of the result.
    """
    added = delta
    if delta_weight is not None:
        added = torch.rms_norm(delta.to(residual.dtype), weight.shape, delta_weight, eps)
    residual.add_(added)
    return torch.rms_norm(residual, weight.shape, weight, eps).to(delta.dtype)


def gated(gate_up: Tensor, gelu: bool) -> Tensor:
    """Return activation(gate) * up, where the activation is SiLU or tanh GELU."""
    gate, up = gate_up.chunk(2, -1)
    activated = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
    return activated.mul_(up)


def soft_capped(scores: Tensor, cap: float) -> Tensor:
    """Return cap * tanh(scores / cap), or the scores themselves if `cap` is 0."""
    return (scores / cap).tanh_().mul_(cap) if cap else scores


def share_beside_sinks(log_sums: Tensor, sinks: Tensor) -> Tensor:
    """Return the part of a softmax that its sink leaves to the scores, given their log-sum-exp."""
    return torch.sigmoid(log_sums - sinks)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the softmax over the last dimension. A row's sink, if there are any, is one more score in its sum."""
    probabilities = scores.softmax(-1)
    if sinks is not None:
        probabilities *= share_beside_sinks(scores.logsumexp(-1), sinks)[..., None]
    return probabilities


def split_and_rotate(
    qkv: Tensor, angles: Angles, norms: HeadNorms | None, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v out of [tokens, all their heads, head size], with QK-norm and RoPE applied to q and k."""
    qk = qkv[:, :-kv_heads]
    if norms is not None:
        qk = torch.rms_norm(qk.float(), qk.shape[-1:], None, norms.eps)
        qk[:, :-kv_heads] *= norms.weights[0]
        qk[:, -kv_heads:] *= norms.weights[1]
    qk = rotate(qk, angles).to(qkv.dtype)
    return qk[:, :-kv_heads], qk[:, -kv_heads:], qkv[:, -kv_heads:]


def rotate_store(
    qkv: Tensor, angles: Angles, norms: HeadNorms | None, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """Apply QK-norm and RoPE, write k and v to their slots of the KV cache, and return q. `qkv` may be changed."""
    q, k, v = split_and_rotate(qkv, angles, norms, kv_heads=keys.shape[1])
    fp8.write(keys, slots, k)
    fp8.write(values, slots, v)
    return q


class Operators(NamedTuple):
    """The implementation in use of each operator that has a fused kernel."""

    add_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor] = add_norm
    gated: Callable[[Tensor, bool], Tensor] = gated
    rotate_store: Callable[[Tensor, Angles, HeadNorms | None, Tensor, Tensor, Tensor], Tensor] = rotate_store


PLAIN = Operators()


def with_fused(names: Iterable[str]) -> Operators:
    """Return the plain operators, with the Triton kernel in the place of each that is named."""
    fused = {
        name: getattr(import_module("mainstay.engine.kernels.triton.fused"), name)
        for name in names
        if name in Operators._fields
    }
    return Operators(**fused)
