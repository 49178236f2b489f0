"""`engine.layers.ops` and sampling's filters, compiled. All tensors are contiguous, and floats are float32."""

from torch import Tensor

from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.library import Code


def add_norm(residual: Tensor, delta: Tensor, weight: Tensor, eps: float, delta_weight: Tensor | None) -> Tensor:
    out = library.empty(*delta.shape)
    library.call(Code.ADD_NORM, residual, delta, weight, delta_weight, out, *delta.shape, float(eps))
    return out


def gated(gate_up: Tensor, gelu: bool) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = library.empty(rows, width)
    library.call(Code.GATED, gate_up, out, rows, width, gelu)
    return out


def filter_logits(logits: Tensor, settings: Tensor) -> Tensor:
    """Turn logits into filtered probabilities, in place. A row's settings are temperature, min-p, top-k and top-p."""
    library.call(Code.FILTER, logits, settings, *logits.shape)
    return logits
