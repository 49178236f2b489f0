"""What a request says of particular tokens: a bias, a grammar, and no end before its least length."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mainstay.engine.core.scheduler import Sequence
from mainstay.engine.device.transfers import upload


def add_biases(logits: Tensor, sequences: list[Sequence]) -> None:
    biased = {row: _bias(each) for row, each in enumerate(sequences) if each.request.bias}
    if biased:
        ids, amounts = zip(*biased.values(), strict=True)
        rows = np.repeat(list(biased), list(map(len, ids)))
        at = upload(rows, logits.device), upload(np.concatenate(ids), logits.device)
        logits[at] += upload(np.concatenate(amounts), logits.device, logits.dtype)


def _bias(sequence: Sequence) -> "tuple[array[int], array[float]]":
    if sequence.bias is None:
        sequence.bias = array("i", sequence.request.bias), array("f", sequence.request.bias.values())
    return sequence.bias


def forbid(logits: Tensor, sequences: list[Sequence]) -> None:
    rows = [row for row, each in enumerate(sequences) if each.guide or len(each.tokens) < each.request.min_length]
    if not rows:
        return
    device, vocabulary = logits.device, logits.shape[1]
    bits = upload(np.stack([_allowed(sequences[row], vocabulary) for row in rows]), device, torch.uint8)
    places = upload([1 << bit for bit in range(8)], device, torch.uint8)
    forbidden = (bits[:, :, None] & places).flatten(1)[:, :vocabulary] == 0
    if len(rows) == len(sequences):
        logits.masked_fill_(forbidden, -torch.inf)
    else:
        at = upload(rows, device)
        logits[at] = logits[at].masked_fill_(forbidden, -torch.inf)


def _allowed(sequence: Sequence, vocabulary: int) -> NDArray[np.uint8]:
    """A bit for each token. Never all zeros: a finished grammar ends the answer, however short that is."""
    size, guide, request = -(-vocabulary // 8), sequence.guide, sequence.request
    bits = np.full(size, 255, np.uint8)
    if guide:
        given = guide.allowed(sequence.tokens)
        if not guide.error:  # or the request is about to fail, and any token will do
            bits = np.frombuffer(given[:size].ljust(size, b"\0"), np.uint8)
    if len(sequence.tokens) >= request.min_length:
        return bits
    going_on = bits.copy()
    for stop in request.stop_ids:
        if stop < vocabulary:
            going_on[stop // 8] &= 255 - (1 << stop % 8)
    return going_on if going_on.any() else bits
