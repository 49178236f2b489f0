"""Temperature, min-p, top-k, top-p and typical-p, in that order. Tokens that tie are kept or dropped together."""

import torch
from torch import Tensor

from mainstay.engine.device.transfers import upload
from mainstay.engine.kernels.cpu import ops as compiled
from mainstay.engine.protocol.messages import Sampling

# On a CPU, sorting a whole vocabulary costs more than a small model's step, and the nucleus is nearly always narrow.
# So it sorts this many first. A GPU sorts it all, since to ask whether that was needed would make the host wait.
_FIRST_WIDTH = 256
_MAX_TEMPERATURE = 1e30


def filtered(logits: Tensor, params: list[Sampling], use_cpu_kernel: bool = False) -> Tensor:
    """Return each row's probabilities, unnormalized, with 0 for a filtered token. May overwrite `logits`."""
    device = logits.device
    vocab_size = logits.shape[1]
    settings = upload(
        [(min(own.temperature, _MAX_TEMPERATURE), own.min_p, min(own.top_k, vocab_size), own.top_p) for own in params],
        device,
        logits.dtype,
    )
    if use_cpu_kernel:
        probabilities = compiled.filter_logits(logits.contiguous(), settings)
    else:
        probabilities = _filter_logits(logits, params, settings)
    if typical_rows := [row for row, own in enumerate(params) if own.typical_p < 1]:
        index = upload(typical_rows, device)
        typical_p = upload([params[row].typical_p for row in typical_rows], device, logits.dtype)
        probabilities[index] = _keep_typical(probabilities[index], typical_p)
    return probabilities


def _filter_logits(logits: Tensor, params: list[Sampling], settings: Tensor) -> Tensor:
    temperature, min_p, top_k, top_p = settings.T
    vocab_size = logits.shape[1]
    probabilities: Tensor = (logits / temperature[:, None]).softmax(-1)
    if any(own.min_p for own in params):
        threshold = probabilities.amax(-1) * min_p
        probabilities.masked_fill_(probabilities < threshold[:, None], 0)
    if any(own.top_k or own.top_p < 1 for own in params):
        top_k = top_k.long().masked_fill_(top_k == 0, vocab_size)
        threshold = _threshold(probabilities, top_k, top_p, width=_FIRST_WIDTH if logits.is_cpu else vocab_size)
        probabilities.masked_fill_(probabilities < threshold[:, None], 0)
    return probabilities


def _threshold(probabilities: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> Tensor:
    """Return the least probability that top-k and then top-p keep.

    Only the best `width` tokens are sorted. The rows whose threshold lies past those are done again, with more.
    """
    vocab_size = probabilities.shape[1]
    width = min(width, vocab_size)
    best = probabilities.topk(width).values
    has_top_k = top_k < vocab_size
    has_top_p = top_p < 1

    kth = best.gather(1, top_k.clamp(max=width)[:, None] - 1)
    top_k_threshold = torch.where(has_top_k[:, None], kth, 0)

    if width < vocab_size and not has_top_k.any():
        mass = probabilities.sum(-1)
    else:
        mass = torch.where(probabilities >= top_k_threshold, probabilities, 0).sum(-1)
    last_of_nucleus = (best.cumsum(-1) < (mass * top_p)[:, None]).sum(-1)
    least_of_nucleus = best.gather(1, last_of_nucleus.clamp(max=width - 1)[:, None])
    top_p_threshold = torch.where(has_top_p[:, None], least_of_nucleus, 0)

    threshold = torch.maximum(top_k_threshold, top_p_threshold)[:, 0]
    is_past_width = torch.where(has_top_k, top_k > width, has_top_p & (last_of_nucleus == width))
    if width < vocab_size and is_past_width.any():
        rows = is_past_width
        threshold[rows] = _threshold(probabilities[rows], top_k[rows], top_p[rows], width * 16)
    return threshold


def _keep_typical(probabilities: Tensor, typical_p: Tensor) -> Tensor:
    """Keep the tokens whose surprise is nearest to the entropy, up to a mass of `typical_p`."""
    normalized = probabilities / probabilities.sum(-1, keepdim=True)
    negative_entropy = normalized.xlogy(normalized).sum(-1, keepdim=True)
    distances = (normalized.log() - negative_entropy).abs()
    sorted_distances, order = distances.sort()
    masses = normalized.gather(1, order).cumsum(-1)
    last_kept = (masses < typical_p[:, None]).sum(-1).clamp(max=normalized.shape[1] - 1)
    is_kept = distances <= sorted_distances.gather(1, last_kept[:, None])
    return torch.where(is_kept, probabilities, 0)
