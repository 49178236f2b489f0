"""Packs small unsigned numbers into rows of bits, lowest bit first. Each row is padded to whole 32-bit words."""

import torch
from torch import Tensor
from torch.nn import functional


def pack_fields(values: Tensor, bits: int) -> Tensor:
    """Return uint8 [rows, bytes], in memory of its own. Each of the values must fit in `bits`, which is 16 at most."""
    if 8 % bits:
        return _pack_across_bytes(values, bits)
    if padding := -values.shape[1] % (32 // bits):
        values = functional.pad(values, (0, padding))
    first, *others = torch.unflatten(values.byte(), 1, (-1, 8 // bits)).unbind(2)
    packed = first.clone(memory_format=torch.contiguous_format)
    for place, field in enumerate(others, start=1):
        packed |= field << place * bits
    return packed


def unpack_fields(packed: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` values of each row: as uint8 if `bits` divides 8, or else as int32."""
    mask = (1 << bits) - 1
    if bits == 8:
        return packed[:, :count]
    if 8 % bits == 0:
        return torch.stack([(packed >> shift) & mask for shift in range(0, 8, bits)], -1).flatten(1)[:, :count]
    stream = functional.pad(packed, (0, 2)).int()
    first_bits = torch.arange(count, dtype=torch.int32, device=packed.device) * bits
    first_bytes = first_bits // 8
    windows = stream[:, first_bytes] | stream[:, first_bytes + 1] << 8 | stream[:, first_bytes + 2] << 16
    return (windows >> first_bits % 8) & mask


def _pack_across_bytes(values: Tensor, bits: int) -> Tensor:
    rows, count = values.shape
    runs = torch.unflatten(functional.pad(values.int(), (0, -count % 32)), 1, (-1, 32))  # 32 values fill `bits` words
    words = runs.new_zeros(rows, runs.shape[1], bits)
    for place, field in enumerate(runs.unbind(2)):
        word, shift = divmod(place * bits, 32)
        words[..., word] |= field << shift
        if shift + bits > 32:
            words[..., word + 1] |= field >> 32 - shift
    word_count = -(-count * bits // 32)
    return words.flatten(1)[:, :word_count].clone(memory_format=torch.contiguous_format).view(torch.uint8)
