"""Temperature, min-p, top-k, top-p and typical-p, in that order. Tokens that tie are kept or dropped together."""

import torch
from torch import Tensor

from mainstay.engine.device.transfers import upload
from mainstay.engine.kernels.cpu.ops import weigh
from mainstay.engine.protocol.messages import Sampling

# On a CPU, sorting a whole vocabulary costs more than a small model's step, and the nucleus is nearly always narrow.
# A GPU sorts it all, since to ask whether that was needed would make the host wait.
_FIRST_WIDTH = 256
_MAX_TEMPERATURE = 1e30


def filtered(logits: Tensor, settings: list[Sampling], native: bool = False) -> Tensor:
    """In proportion to each row's probabilities, with 0 for a token that was filtered out. May overwrite `logits`."""
    device, vocabulary = logits.device, logits.shape[1]
    listed = [
        (min(each.temperature, _MAX_TEMPERATURE), each.min_p, min(each.top_k, vocabulary), each.top_p)
        for each in settings
    ]
    numbers = upload(listed, device, logits.dtype)
    probabilities = weigh(logits.contiguous(), numbers) if native else _weighed(logits, settings, *numbers.T)
    if rows := [row for row, each in enumerate(settings) if each.typical_p < 1]:
        at, typical_p = upload(rows, device), upload([settings[row].typical_p for row in rows], device, logits.dtype)
        probabilities[at] = _typical(probabilities[at], typical_p)
    return probabilities


def _weighed(
    logits: Tensor, settings: list[Sampling], temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    probabilities, vocabulary = (logits / temperature[:, None]).softmax(-1), logits.shape[1]
    if any(each.min_p for each in settings):
        probabilities *= probabilities >= (probabilities.amax(-1) * min_p)[:, None]
    if any(each.top_k or each.top_p < 1 for each in settings):
        top_k, width = top_k.long().masked_fill_(top_k == 0, vocabulary), _FIRST_WIDTH if logits.is_cpu else vocabulary
        probabilities *= probabilities >= _cutoff(probabilities, top_k, top_p, width)[:, None]
    return probabilities


def _cutoff(probabilities: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> Tensor:
    """The least probability that top-k and then top-p keep, looking further only for rows that need it."""
    vocabulary = probabilities.shape[1]
    width = min(width, vocabulary)
    best = probabilities.topk(width).values
    limited = top_k < vocabulary
    kth = best.gather(1, top_k.clamp(max=width)[:, None] - 1) * limited[:, None]
    unlimited = width < vocabulary and not limited.any()
    mass = (probabilities if unlimited else probabilities * (probabilities >= kth)).sum(-1)
    before_last = (best.cumsum(-1) < (mass * top_p)[:, None]).sum(-1)
    nucleus = best.gather(1, before_last.clamp(max=width - 1)[:, None]) * (top_p < 1)[:, None]
    cutoff = torch.maximum(kth, nucleus)[:, 0]
    unsettled = torch.where(limited, top_k > width, (top_p < 1) & (before_last == width))
    if width < vocabulary and unsettled.any():
        cutoff[unsettled] = _cutoff(probabilities[unsettled], top_k[unsettled], top_p[unsettled], width * 16)
    return cutoff


def _typical(probabilities: Tensor, typical_p: Tensor) -> Tensor:
    """Keep the tokens whose surprise is nearest to the entropy."""
    shares = probabilities / probabilities.sum(-1, keepdim=True)
    distance = (shares.log() - shares.xlogy(shares).sum(-1, keepdim=True)).abs()
    nearest, order = distance.sort()
    last = (shares.gather(1, order).cumsum(-1) < typical_p[:, None]).sum(-1).clamp(max=shares.shape[1] - 1)
    return probabilities * (distance <= nearest.gather(1, last[:, None]))
