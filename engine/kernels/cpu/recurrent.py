"""`engine.layers.recurrent`, compiled. Floats are float32."""

from torch import Tensor

from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.library import Code
from mainstay.engine.layers.recurrent import StateMetadata, with_dense_tokens


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, metadata: StateMetadata
) -> Tensor:
    width, channels = weight.shape
    out = library.empty(len(x), channels)
    library.call(
        Code.CAUSAL_CONV, *_runs(states, metadata), *_rows(x), weight.contiguous(), bias, out, channels, width, silu
    )
    return out


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, metadata: StateMetadata
) -> Tensor:
    return _scan(q, k, v, log_decay, beta, states, metadata, is_delta_rule=True)


def mamba2_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, states: Tensor, metadata: StateMetadata
) -> Tensor:
    return _scan(c, b, x, (dt * a)[..., None], dt, states, metadata, is_delta_rule=False)


def _scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    states: Tensor,
    metadata: StateMetadata,
    is_delta_rule: bool,
) -> Tensor:
    tokens, heads, value_size = v.shape
    _, key_heads, key_size = k.shape
    out = library.empty(tokens, heads * value_size)
    library.call(
        Code.SCAN,
        *_runs(states, metadata),
        *_rows(q),
        *_rows(k),
        *_rows(v),
        log_decay.contiguous(),
        strength.contiguous(),
        out,
        heads,
        key_heads,
        key_size,
        value_size,
        log_decay.shape[-1],
        is_delta_rule,
    )
    return out.view(v.shape)


def _runs(states: Tensor, metadata: StateMetadata) -> tuple[Tensor | int, ...]:
    return states, states.stride(0), *metadata, len(metadata.sources)


def _rows(activations: Tensor) -> tuple[Tensor, int]:
    activations = with_dense_tokens(activations)
    return activations, activations.stride(0)
