"""Draws a token with noise that is a function of (seed, position, token id) and of nothing else.

So a request gets the same tokens in any batch and on any engine. The draw is Gumbel-max, where a rounding error in
the logits matters only to a near tie; an inverse CDF would let it shift every later boundary. Choosing a block of
ids first, then an id within it, gives the same distribution for a few hundred hashes a row.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mainstay.engine.device.transfers import upload

BLOCK = 256
# SplitMix64's constants.
STRIDE = 0x9E3779B97F4A7C15
FIRST_FACTOR = 0xBF58476D1CE4E5B9
SECOND_FACTOR = 0x94D049BB133111EB


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _mix(x: Tensor) -> Tensor:
    """Return SplitMix64's output function of x. torch shifts with the sign, hence the masks."""
    x = (x ^ ((x >> 30) & (2**34 - 1))) * _signed(FIRST_FACTOR)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * _signed(SECOND_FACTOR)
    return x ^ ((x >> 31) & (2**33 - 1))


def _hash(state: Tensor, index: Tensor) -> Tensor:
    return _mix(state + index * _signed(STRIDE))


def _gumbel(state: Tensor, index: Tensor) -> Tensor:
    uniform = ((_hash(state[:, None], index) & (2**52 - 1)).double() + 0.5) * 2.0**-52
    return -(-uniform.log()).log()


def noise_keys(seeds: list[int], positions: list[int], device: torch.device) -> Tensor:
    """Return what the rows' noise follows from: their seeds, and under those their positions."""
    keys = np.array([[seed % 2**64 for seed in seeds], positions], np.uint64)
    return upload(keys.view(np.int64), device, torch.int64)


def draw(probabilities: Tensor, seeds: list[int], positions: list[int]) -> Tensor:
    """Return one id for each row, in proportion to `probabilities`, which need not sum to one."""
    device = probabilities.device
    rows, vocab_size = probabilities.shape
    seed, position = noise_keys(seeds, positions, device)
    state = _hash(_mix(seed), position)
    if vocab_size % BLOCK:
        probabilities = pad(probabilities, (0, -vocab_size % BLOCK))
    blocks = probabilities.view(rows, -1, BLOCK)
    block_keys = -1 - torch.arange(blocks.shape[1], device=device)  # no token has these, so none shares a block's noise
    block = (blocks.sum(-1).log() + _gumbel(state, block_keys)).argmax(-1)
    ids = block[:, None] * BLOCK + torch.arange(BLOCK, device=device)
    inside = blocks[torch.arange(rows, device=device), block]
    return block * BLOCK + (inside.log() + _gumbel(state, ids)).argmax(-1)
