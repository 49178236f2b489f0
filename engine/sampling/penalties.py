"""Repetition, frequency and presence penalties. They follow from the tokens alone, so a resume loses none."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.device.transfers import upload

# Past this a repetition penalty changes no choice, and could overflow float32.
_REPETITION_LIMIT = 1e15


class _Penalties(NamedTuple):
    """A column for each distinct token of a sequence."""

    indices: NDArray[np.int64]  # its row of the logits, and its id
    amounts: NDArray[np.float64]  # what its logit is divided by, and what is then subtracted


def penalize(logits: Tensor, sequences: list[Sequence]) -> None:
    """Apply the penalties in place. Tokens are counted on the host, so the device has one task for all rows."""
    penalties = [_penalties(row, sequence) for row, sequence in enumerate(sequences) if _is_penalized(sequence)]
    if not penalties:
        return
    rows, ids = upload(np.concatenate([own.indices for own in penalties], axis=1), logits.device)
    amounts = np.concatenate([own.amounts for own in penalties], axis=1)
    divisor, subtracted = upload(amounts, logits.device, logits.dtype)
    seen = logits[rows, ids]
    logits[rows, ids] = torch.where(seen < 0, seen * divisor, seen / divisor) - subtracted


def _is_penalized(sequence: Sequence) -> bool:
    params = sequence.request.sampling
    return bool(
        params.frequency_penalty or params.presence_penalty or params.share_penalty or params.repetition_penalty != 1
    )


def _penalties(row: int, sequence: Sequence) -> _Penalties:
    params = sequence.request.sampling
    tokens = np.array(sequence.tokens)
    ids, index_in_ids, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    generated_counts = np.bincount(index_in_ids[sequence.request.prompt_length :], minlength=len(ids))
    divisor = min(max(params.repetition_penalty, 1 / _REPETITION_LIMIT), _REPETITION_LIMIT)
    by_share = counts * (params.share_penalty / len(tokens))
    by_frequency = generated_counts * params.frequency_penalty
    by_presence = np.where(generated_counts > 0, params.presence_penalty, 0.0)
    subtracted = by_share + (by_frequency + by_presence)
    return _Penalties(
        indices=np.stack([np.full_like(ids, row), ids]),
        amounts=np.stack([np.full_like(subtracted, divisor), subtracted]),
    )
