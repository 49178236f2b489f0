"""GGUF's block types that `Codes` can hold without loss. Each function takes uint8 [blocks, bytes]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.quantization.weight import Codes, Kind

# Codes [blocks, weights], and scales and offsets [blocks, groups].
Parts = tuple[Tensor, Tensor, Tensor]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes gives the lowest field of every byte, then the next field of every byte, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: Tensor = packed.unflatten(1, (-1, 1, run)) >> shifts
    return fields.bitwise_and_((1 << bits) - 1).flatten(1)


def _centred(codes: Tensor, scales: Tensor, middle: int) -> Parts:
    return codes, scales, scales * -middle


def _q4_0(blocks: Tensor) -> Parts:
    return _centred(_fields(blocks[:, 2:], 4, 16), _half(blocks[:, :2]), 8)


def _q4_1(blocks: Tensor) -> Parts:
    scale, least, low = blocks.split([2, 2, 16], 1)
    return _fields(low, 4, 16), _half(scale), _half(least)


def _q5_0(blocks: Tensor) -> Parts:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return _centred(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(scale), 16)


def _q5_1(blocks: Tensor) -> Parts:
    scale, least, high, low = blocks.split([2, 2, 4, 16], 1)
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(scale), _half(least)


def _q8_0(blocks: Tensor) -> Parts:
    return _centred(blocks[:, 2:] ^ 128, _half(blocks[:, :2]), 128)


def _q2_k(blocks: Tensor) -> Parts:
    steps, low, scale, least = blocks.split([16, 64, 2, 2], 1)
    return _fields(low, 2, 32), _half(scale) * (steps & 15), -_half(least) * (steps >> 4)


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_steps, high_steps, scale = blocks.split([32, 64, 8, 4, 2], 1)
    steps = (_fields(low_steps, 4, 8) | _fields(high_steps, 2, 4) << 4).float() - 32
    return _centred(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, _half(scale) * steps, 4)


def _k_scales(head: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight offsets of 6 bits. The last four of each keep their top bits in the first four's bytes."""
    scale, least, scales, offsets, rest = head.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    offsets = torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], 1)
    return _half(scale) * scales, -_half(least) * offsets


def _q4_k(blocks: Tensor) -> Parts:
    return _fields(blocks[:, 16:], 4, 32), *_k_scales(blocks[:, :16])


def _q5_k(blocks: Tensor) -> Parts:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _fields(low, 4, 32) | _fields(high, 1, 32) << 4, *_k_scales(head)


def _q6_k(blocks: Tensor) -> Parts:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], 1)
    return _centred(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, _half(scale) * steps.view(torch.int8), 32)


def _iq4_nl(blocks: Tensor) -> Parts:
    return _centred(_fields(blocks[:, 2:], 4, 16), _half(blocks[:, :2]), 0)


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_steps, low_steps, low = blocks.split([2, 2, 4, 128], 1)
    steps = (_fields(low_steps, 4, 1) | _fields(high_steps, 2, 1) << 4).float() - 32
    return _centred(_fields(low, 4, 16), _half(scale) * steps, 0)


class BlockType(NamedTuple):
    kind: Kind
    group: int
    block_bytes: int
    unpack: Callable[[Tensor], Parts]

    def read(self, rows: Tensor) -> Codes:
        """From uint8 [outputs, bytes]."""
        # A few rows at a time, since a vocabulary's worth of each step in between would be large.
        pieces = [self.unpack(each.reshape(-1, self.block_bytes)) for each in rows.split(1024)]
        codes, scales, offsets = (torch.cat(each).view(len(rows), -1) for each in zip(*pieces, strict=True))
        table = torch.tensor(_IQ4_LEVELS, dtype=torch.float32) if self.kind is Kind.TABLE4 else None
        return Codes(self.kind, codes, scales, offsets, torch.arange(codes.shape[1]) // self.group, table)


BLOCK_TYPES = {
    "Q4_0": BlockType(Kind.UINT4, 32, 18, _q4_0),
    "Q4_1": BlockType(Kind.UINT4, 32, 20, _q4_1),
    "Q5_0": BlockType(Kind.UINT8, 32, 22, _q5_0),
    "Q5_1": BlockType(Kind.UINT8, 32, 24, _q5_1),
    "Q8_0": BlockType(Kind.UINT8, 32, 34, _q8_0),
    "Q2_K": BlockType(Kind.UINT4, 16, 84, _q2_k),
    "Q3_K": BlockType(Kind.UINT4, 16, 110, _q3_k),
    "Q4_K": BlockType(Kind.UINT4, 32, 144, _q4_k),
    "Q5_K": BlockType(Kind.UINT8, 32, 176, _q5_k),
    "Q6_K": BlockType(Kind.UINT8, 16, 210, _q6_k),
    "IQ4_NL": BlockType(Kind.TABLE4, 32, 18, _iq4_nl),
    "IQ4_XS": BlockType(Kind.TABLE4, 32, 136, _iq4_xs),
}
