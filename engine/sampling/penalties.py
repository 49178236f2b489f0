"""Repetition, frequency and presence penalties, from the counts that `token_counts` keeps on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mainstay.engine.device.transfers import upload
from mainstay.engine.sampling.row import Row
from mainstay.engine.sampling.token_counts import COUNT_SHIFT, IN_COMPLETION

# Past this a repetition penalty changes no choice, and could overflow float32.
_REPETITION_LIMIT = 1e15


class Penalties(NamedTuple):
    """The penalized rows of some logits, on the device."""

    places: Tensor  # int32 [2, rows]: where each is in the logits, and its slot in the counts
    # float32 [rows, 3]: what a seen token's logit is divided by, what is subtracted for each count, and for presence
    amounts: Tensor


def penalized(rows: list[Row]) -> list[int]:
    """Return the indices of the rows that have a penalty."""
    return [
        index
        for index, own in enumerate([row.params for row in rows])
        if own.repetition_penalty != 1 or own.frequency_penalty or own.presence_penalty or own.share_penalty
    ]


def plan(rows: list[Row], indices: list[int], slots: list[int], device: torch.device) -> Penalties:
    """Return the penalties of these rows, which are at `indices` in the logits and have their counts in `slots`."""
    amounts = np.empty((len(rows), 3), np.float32)
    divisors = np.array([row.params.repetition_penalty for row in rows], np.float64)
    amounts[:, 0] = divisors.clip(1 / _REPETITION_LIMIT, _REPETITION_LIMIT)
    amounts[:, 1] = [row.params.frequency_penalty + row.params.share_penalty / row.position for row in rows]
    amounts[:, 2] = [row.params.presence_penalty for row in rows]
    return Penalties(upload(np.array([indices, slots], np.int32), device), upload(amounts, device, torch.float32))


def penalize(logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
    """Apply the penalties in place."""
    rows, slots = penalties.places
    divisor, per_count, presence = penalties.amounts.T[:, :, None]
    cells = counts[slots]
    own = logits[rows]
    is_in_completion = (cells & IN_COMPLETION) != 0
    subtracted = (cells >> COUNT_SHIFT) * per_count + torch.where(is_in_completion, presence, 0)
    divided = torch.where(own < 0, own * divisor, own / divisor)
    logits[rows] = torch.where(cells != 0, divided - subtracted, own)
