"""`engine.layers.ops`, penalties and filters, compiled. All tensors are contiguous, and floats are float32."""

from torch import Tensor

from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.library import Code
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling import filters
from mainstay.engine.sampling.penalties import Penalties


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


def penalize(logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
    library.call(Code.PENALIZE, logits, counts, *penalties, len(penalties.amounts), logits.shape[1])


def filter_logits(logits: Tensor, params: list[Sampling]) -> Tensor:
    """Turn logits into filtered probabilities, in place."""
    library.call(Code.FILTER, logits, filters.settings(params, logits), *logits.shape)
    return logits
