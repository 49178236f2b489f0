"""Checksums of the KV cache's slots, in torch's operators. They run on the device, and the host does not wait."""

from collections.abc import Callable

import torch
from torch import Tensor

from mainstay.engine.device.transfers import upload

# How many words are summed at once. Each takes 12 bytes beside the cache.
_WORDS_ON_A_CPU = 1 << 18
_WORDS_ON_A_GPU = 1 << 23
_WORD_BYTES = 4
MODULUS = (1 << 44) - 17  # a prime, so that every bit of a sum counts


class SlotChecksums:
    """Multiplies each 32-bit word of a slot by a random factor of its own, and sums the products in 64 bits.

    Whatever the damage, the sum stays the same with a chance of about one in 2^31.
    """

    def __init__(self, token_bytes: int, device: torch.device) -> None:
        words = token_bytes // _WORD_BYTES
        words_at_once = _WORDS_ON_A_CPU if device.type == "cpu" else _WORDS_ON_A_GPU
        self._slots_at_once = max(words_at_once // words, 1)
        generator = torch.Generator().manual_seed(0)  # every engine must draw the same
        self._factors = upload(torch.randint(1, 1 << 31, (words,), generator=generator), device, torch.int64)

    def __call__(self, read_words: Callable[[Tensor], Tensor], slots: Tensor) -> Tensor:
        """Return each slot's checksum. `read_words` is given slots, and returns what they hold as [slot, word]."""
        sums = [(read_words(part) * self._factors).sum(1) for part in slots.split(self._slots_at_once)]
        return torch.cat(sums) % MODULUS
