"""The work between matrix products, in torch's own operators. A fused Triton kernel may take the place of each."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu as gelu_of
from torch.nn.functional import silu

from mainstay.engine.layers.rotary import Angles, rotate


class HeadNorms(NamedTuple):
    weights: Tensor  # float32 [2, head size]: for queries, then for keys
    eps: float


def add_norm(residual: Tensor, delta: Tensor, weight: Tensor, eps: float, delta_weight: Tensor | None) -> Tensor:
    """Add to the residual in place, and return it normed. With a `delta_weight`, what is added is normed first.

    The weights have the residual's dtype, which may be wider than that of `delta` and of the result.
    """
    added = delta if delta_weight is None else torch.rms_norm(delta.to(residual.dtype), weight.shape, delta_weight, eps)
    return torch.rms_norm(residual.add_(added), weight.shape, weight, eps).to(delta.dtype)


def gated(gate_up: Tensor, gelu: bool) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return (gelu_of(gate, approximate="tanh") if gelu else silu(gate)).mul_(up)


def rotated(qkv: Tensor, angles: Angles, norms: HeadNorms | None, kv_heads: int) -> Tensor:
    """The queries and then the keys, normed and rotated."""
    qk = qkv[:, :-kv_heads]
    if norms is not None:
        qk = torch.rms_norm(qk.float(), qk.shape[-1:], None, norms.eps)
        qk[:, :-kv_heads] *= norms.weights[0]
        qk[:, -kv_heads:] *= norms.weights[1]
    return rotate(qk, angles).to(qkv.dtype)


def rotate_store(
    qkv: Tensor, angles: Angles, norms: HeadNorms | None, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """Write the rotated keys and the values to their slots, and return the rotated queries. `qkv` may be changed."""
    kv_heads = keys.shape[1]
    qk = rotated(qkv, angles, norms, kv_heads)
    keys[slots], values[slots] = qk[:, -kv_heads:], qkv[:, -kv_heads:]
    return qk[:, :-kv_heads]


class Operators(NamedTuple):
    add_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor] = add_norm
    gated: Callable[[Tensor, bool], Tensor] = gated
    rotate_store: Callable[[Tensor, Angles, HeadNorms | None, Tensor, Tensor, Tensor], Tensor] = rotate_store


PLAIN = Operators()


def with_fused(names: Iterable[str]) -> Operators:
    wanted = [name for name in names if name in Operators._fields]
    return Operators(**{name: getattr(import_module("mainstay.engine.kernels.triton.fused"), name) for name in wanted})
