"""Temperature, min-p, top-k, top-p and typical-p, in that order. Tokens that tie are kept or dropped together."""

import torch
from torch import Tensor

from engine.messages import Sampling
from engine.native.operators import keep_top
from engine.transfers import upload

# On a CPU, sorting a whole vocabulary costs more than a small model's step, and the nucleus is nearly always narrow.
# A GPU sorts it all, since to ask whether that was needed would make the host wait.
_FIRST_WIDTH = 256
_MAX_TEMPERATURE = 1e30


def filtered(logits: Tensor, settings: list[Sampling], native: bool = False) -> Tensor:
    """Each row's probabilities, with 0 for a token that was filtered out. They are not scaled up again."""
    device, vocabulary = logits.device, logits.shape[1]

    def each_row(values: list[float]) -> Tensor:
        return upload(values, device, logits.dtype)

    temperature = each_row([min(each.temperature, _MAX_TEMPERATURE) for each in settings])
    probabilities = (logits / temperature[:, None]).softmax(-1)
    if any(each.min_p for each in settings):
        min_p = each_row([each.min_p for each in settings])
        probabilities *= probabilities >= (probabilities.amax(-1) * min_p)[:, None]
    if any(each.top_k or each.top_p < 1 for each in settings):
        top_k = upload([min(each.top_k, vocabulary) or vocabulary for each in settings], device, torch.int64)
        top_p = each_row([each.top_p for each in settings])
        if native:
            keep_top(probabilities, top_k, top_p)
        else:
            width = _FIRST_WIDTH if device.type == "cpu" else vocabulary
            probabilities *= probabilities >= _cutoff(probabilities, top_k, top_p, width)[:, None]
    if rows := [row for row, each in enumerate(settings) if each.typical_p < 1]:
        at = upload(rows, device)
        probabilities[at] = _typical(probabilities[at], each_row([settings[row].typical_p for row in rows]))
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
