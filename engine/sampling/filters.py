"""Temperature, min-p, top-k, top-p and typical-p, in that order. Tokens that tie are kept or dropped together.

Nothing is sorted. Each filter gives every token a key from 0 to 1, and keeps those whose key reaches a cutoff. Such
floats are ordered as their bits are, so the cutoff is found a few bits at a time. The kernels do likewise.
"""

import numpy as np
import torch
from torch import Tensor

from mainstay.engine.device.transfers import upload
from mainstay.engine.protocol.messages import Sampling

KEY_BITS = 30  # the others are 0 in a float32 from 0 to 1
_DIGIT_BITS = 10
# Masses are summed as integers, since a GPU's sum of floats would depend on the order of its threads.
_UNITS_PER_WEIGHT = 2.0**40
_MAX_TEMPERATURE = 1e30


def settings(params: list[Sampling], logits: Tensor) -> Tensor:
    """Return each row's temperature, min-p, top-k, top-p and typical-p, on the device."""
    vocab_size = logits.shape[1]
    table = np.empty((len(params), 5), np.float32)
    table[:, 0] = np.minimum([own.temperature for own in params], _MAX_TEMPERATURE)
    table[:, 1] = [own.min_p for own in params]
    table[:, 2] = [own.top_k if own.top_k < vocab_size else 0 for own in params]
    table[:, 3] = [own.top_p for own in params]
    table[:, 4] = [own.typical_p for own in params]
    return upload(table, logits.device, torch.float32)


def filter_logits(logits: Tensor, params: list[Sampling]) -> Tensor:
    """Return each row's weights: unnormalized probabilities, with 1 for the best token and 0 for a filtered one."""
    temperature, min_p, top_k, top_p, typical_p = settings(params, logits).T[:, :, None]
    weights: Tensor = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp_()
    if any(own.min_p for own in params):
        weights.masked_fill_(weights < min_p, 0)
    if any(own.top_k for own in params):
        ones = torch.ones(1, dtype=torch.int64, device=logits.device).expand_as(weights)
        cutoff = _highest_cutoff(weights, ones, wanted=top_k.long())
        weights.masked_fill_(weights < cutoff.where(top_k > 0, 0), 0)
    if any(own.top_p < 1 for own in params):
        _keep_share(weights, keys=weights, share=top_p)
    if any(own.typical_p < 1 for own in params):
        _keep_share(weights, keys=_closeness(weights), share=typical_p)
    return weights


def _closeness(weights: Tensor) -> Tensor:
    """Return exp(-|surprise - entropy|) of each token, which ranks them as typical-p does."""
    mean_log = weights.xlogy(weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
    typical_weight = mean_log.exp()
    return weights.minimum(typical_weight) / weights.maximum(typical_weight)


def _keep_share(weights: Tensor, keys: Tensor, share: Tensor) -> None:
    """Keep the tokens with the highest keys, up to this share of each row's mass."""
    masses = (weights * _UNITS_PER_WEIGHT).long()
    wanted = (masses.sum(-1, keepdim=True) * share.double()).ceil().long().clamp(min=1)
    cutoff = _highest_cutoff(keys, masses, wanted)
    weights.masked_fill_(keys < cutoff.where(share < 1, 0), 0)


def _highest_cutoff(keys: Tensor, amounts: Tensor, wanted: Tensor) -> Tensor:
    """Return each row's highest key for which the tokens from that key up have the `wanted` amount, by radix select."""
    bits = keys.view(torch.int32)
    bins = 1 << _DIGIT_BITS
    found = torch.zeros_like(wanted, dtype=torch.int32)
    for shift in reversed(range(0, KEY_BITS, _DIGIT_BITS)):
        digits = (bits - found).bitwise_right_shift_(shift).clamp_(0, bins - 1)
        up_to_digit = amounts.new_zeros(len(keys), bins).scatter_add_(1, digits.long(), amounts).cumsum(-1)
        above_digit = up_to_digit[:, -1:] - up_to_digit[:, :-1]
        found += (above_digit >= wanted).sum(-1, keepdim=True, dtype=torch.int32) << shift
    return found.view(torch.float32)
