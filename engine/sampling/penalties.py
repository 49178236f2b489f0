"""Penalties for tokens that have appeared. They are worked out from the tokens each time, so a resume loses none."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mainstay.engine.core.scheduler import Sequence
from mainstay.engine.device.transfers import upload

# Past this a penalty changes no choice, and could overflow float32.
_REPETITION_LIMIT = 1e15


def penalize(logits: Tensor, sequences: list[Sequence]) -> None:
    """Change the logits in place. Tokens are counted on the host, so the device has one task for all rows."""
    listed = [_penalties(row, sequence) for row, sequence in enumerate(sequences) if _is_penalized(sequence)]
    if not listed:
        return
    places, amounts = (np.concatenate(each, axis=1) for each in zip(*listed, strict=True))
    rows, ids = upload(places, logits.device)
    scale, less = upload(amounts, logits.device, logits.dtype)
    seen = logits[rows, ids]
    logits[rows, ids] = torch.where(seen < 0, seen * scale, seen / scale) - less


def _is_penalized(sequence: Sequence) -> bool:
    given = sequence.request.sampling
    return bool(
        given.frequency_penalty or given.presence_penalty or given.share_penalty or given.repetition_penalty != 1
    )


def _penalties(row: int, sequence: Sequence) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each distinct token: its row and id, and what to divide its logit by and then take from it."""
    sampling, tokens = sequence.request.sampling, np.array(sequence.tokens)
    ids, which, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    generated = np.bincount(which[sequence.request.prompt_length :], minlength=len(ids))
    scale = min(max(sampling.repetition_penalty, 1 / _REPETITION_LIMIT), _REPETITION_LIMIT)
    less = counts * (sampling.share_penalty / len(tokens))
    less += generated * sampling.frequency_penalty + (generated > 0) * sampling.presence_penalty
    return np.stack([np.full_like(ids, row), ids]), np.stack([np.full_like(less, scale), less])
