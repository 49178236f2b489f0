"""The self-check of the sampler's kernels, on random rows. That also compiles them, so no step waits for a compiler."""

import torch
from torch import Tensor

from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling.operators import REFERENCE, SamplingOperators
from mainstay.engine.sampling.penalties import Penalties

_FILTERS = [
    Sampling(temperature=0.8, top_k=40, top_p=0.8),
    Sampling(temperature=1.3, min_p=0.003, typical_p=0.6),
    Sampling(temperature=2.0),
]
_SEEDS = [1, 2**64 - 1, 2**40]
_POSITIONS = [1, 70_000, 33]
_PLACES = [[2, 0], [1, 2]]
_AMOUNTS = [[1.5, 0.25, -0.5], [0.7, -0.1, 1.0]]


@torch.inference_mode()
def results(tested: SamplingOperators, device: torch.device, vocab_size: int) -> list[tuple[Tensor, Tensor]]:
    """Return the operators' results, each beside the reference's."""
    generator = torch.Generator().manual_seed(0)
    size = (len(_FILTERS), vocab_size)
    # In quarters, so that no token is within rounding of a cutoff, where both answers would be right.
    logits = (8 * torch.randn(size, generator=generator)).round().to(device) / 4
    counts = torch.randint(16, size, generator=generator, dtype=torch.int32).to(device)
    penalties = Penalties(
        torch.tensor(_PLACES, dtype=torch.int32, device=device), torch.tensor(_AMOUNTS, device=device)
    )

    def outputs(operators: SamplingOperators) -> list[Tensor]:
        penalized = logits.clone()
        operators.penalize(penalized, counts, penalties)
        weights = operators.filter_logits(logits.clone(), _FILTERS)
        ids = operators.draw(weights, _SEEDS, _POSITIONS)
        return [penalized, weights, weights > 0, ids[:, None] == torch.arange(vocab_size, device=device)]

    return list(zip(outputs(tested), outputs(REFERENCE), strict=True))
