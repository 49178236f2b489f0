"""What a request says of particular tokens: a logit bias, a grammar, and no stop token before its minimum length."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.device.transfers import upload
from mainstay.engine.sampling.row import Row


def add_biases(logits: Tensor, rows: list[Row]) -> None:
    """Add each request's logit bias, in place."""
    biases = {index: _bias(row.sequence) for index, row in enumerate(rows) if row.sequence.request.bias}
    if not biases:
        return
    ids, amounts = zip(*biases.values(), strict=True)
    row_of_each_id = upload(np.repeat(list(biases), list(map(len, ids))), logits.device)
    all_ids = upload(np.concatenate(ids), logits.device)
    logits[row_of_each_id, all_ids] += upload(np.concatenate(amounts), logits.device, logits.dtype)


def _bias(sequence: Sequence) -> "tuple[array[int], array[float]]":
    """Return the bias as arrays. They are kept, since it may name every token."""
    if sequence.bias is None:
        ids = array("i", sequence.request.bias)
        amounts = array("f", sequence.request.bias.values())
        sequence.bias = (ids, amounts)
    return sequence.bias


def forbid(logits: Tensor, rows: list[Row]) -> None:
    """Set to -inf the logits of the tokens that a grammar or a minimum length rules out."""
    masked = [
        index
        for index, row in enumerate(rows)
        if row.sequence.grammar or row.position < row.sequence.request.min_length
    ]
    if not masked:
        return
    device = logits.device
    vocab_size = logits.shape[1]
    bitmasks = upload(np.stack([_allowed(rows[index], vocab_size) for index in masked]), device, torch.uint8)
    bit_values = upload([1 << bit for bit in range(8)], device, torch.uint8)
    forbidden = (bitmasks[:, :, None] & bit_values).flatten(1)[:, :vocab_size] == 0
    if len(masked) == len(rows):
        logits.masked_fill_(forbidden, -torch.inf)
    else:
        index = upload(masked, device)
        logits[index] = logits[index].masked_fill_(forbidden, -torch.inf)


def _allowed(row: Row, vocab_size: int) -> NDArray[np.uint8]:
    """Return a bitmask of the allowed tokens. It is never empty: a finished grammar ends an answer, however short."""
    sequence = row.sequence
    request = sequence.request
    size = -(-vocab_size // 8)
    bitmask = np.full(size, 255, np.uint8)
    if sequence.grammar:  # then it has no drafts
        allowed = sequence.grammar.allowed(sequence.tokens)
        if not sequence.grammar.error:  # or the request is about to fail, and any token will do
            bitmask = np.frombuffer(allowed[:size].ljust(size, b"\0"), np.uint8)
    if row.position >= request.min_length:
        return bitmask
    without_stops = bitmask.copy()
    for stop_id in request.stop_ids:
        if stop_id < vocab_size:
            without_stops[stop_id // 8] &= 255 - (1 << stop_id % 8)
    return without_stops if without_stops.any() else bitmask
