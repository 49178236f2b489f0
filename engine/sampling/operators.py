"""The parts of sampling that pass over the whole vocabulary, and the choice of a kernel for each."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.cpu import ops as compiled
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling import draw, filters, penalties
from mainstay.engine.sampling.penalties import Penalties

SAMPLER = "sampler"  # Triton's three kernels, which pass or fail their self-check together


class SamplingOperators(NamedTuple):
    """Each takes contiguous float32 rows. `filter_logits` may overwrite them."""

    penalize: Callable[[Tensor, Tensor, Penalties], None]
    filter_logits: Callable[[Tensor, list[Sampling]], Tensor]
    draw: Callable[[Tensor, list[int], list[int]], Tensor]


REFERENCE = SamplingOperators(penalties.penalize, filters.filter_logits, draw.draw)
COMPILED = SamplingOperators(compiled.penalize, compiled.filter_logits, draw.draw)


def choose(hardware: Hardware, fused_kernels: tuple[str, ...]) -> SamplingOperators:
    """Return the fastest operators that may be used."""
    if SAMPLER in fused_kernels:
        kernels = import_module("mainstay.engine.kernels.triton.sampling")
        return SamplingOperators(kernels.penalize, kernels.filter_logits, kernels.draw)
    return COMPILED if hardware.has_native else REFERENCE
