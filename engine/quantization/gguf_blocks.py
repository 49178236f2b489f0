"""Unpacks the GGUF block types that `Codes` can hold without loss. Each type's function takes uint8 [blocks, bytes]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.quantization.weight import Codes, Kind

# Codes [blocks, weights], and scales and offsets [blocks, groups].
Parts = tuple[Tensor, Tensor, Tensor]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _fp16(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack fields of `bits`. Each `run` of bytes gives the lowest field of every byte, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: Tensor = packed.unflatten(1, (-1, 1, run)) >> shifts
    return fields.bitwise_and_((1 << bits) - 1).flatten(1)


def _with_zero(codes: Tensor, scales: Tensor, zero: int) -> Parts:
    """Return the parts of `weight = (code - zero) * scale`."""
    return codes, scales, scales * -zero


def _q4_0(blocks: Tensor) -> Parts:
    return _with_zero(_fields(blocks[:, 2:], 4, 16), _fp16(blocks[:, :2]), 8)


def _q4_1(blocks: Tensor) -> Parts:
    scale, minimum, low = blocks.split([2, 2, 16], 1)
    return _fields(low, 4, 16), _fp16(scale), _fp16(minimum)


def _q5_0(blocks: Tensor) -> Parts:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return _with_zero(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _fp16(scale), 16)


def _q5_1(blocks: Tensor) -> Parts:
    scale, minimum, high, low = blocks.split([2, 2, 4, 16], 1)
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4, _fp16(scale), _fp16(minimum)


def _q8_0(blocks: Tensor) -> Parts:
    return _with_zero(blocks[:, 2:] ^ 128, _fp16(blocks[:, :2]), 128)


def _q2_k(blocks: Tensor) -> Parts:
    sub_scales, low, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    return _fields(low, 2, 32), _fp16(scale) * (sub_scales & 15), -_fp16(minimum) * (sub_scales >> 4)


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], 1)
    sub_scales = (_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4).float() - 32
    return _with_zero(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, _fp16(scale) * sub_scales, 4)


def _k_scales(head: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack eight 6-bit scales and offsets. The last four of each keep their top bits in the first four's bytes."""
    scale, minimum, scales, offsets, rest = head.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    offsets = torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], 1)
    return _fp16(scale) * scales, -_fp16(minimum) * offsets


def _q4_k(blocks: Tensor) -> Parts:
    return _fields(blocks[:, 16:], 4, 32), *_k_scales(blocks[:, :16])


def _q5_k(blocks: Tensor) -> Parts:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _fields(low, 4, 32) | _fields(high, 1, 32) << 4, *_k_scales(head)


def _q6_k(blocks: Tensor) -> Parts:
    low, high, sub_scales, scale = blocks.split([128, 64, 16, 2], 1)
    return _with_zero(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, _fp16(scale) * sub_scales.view(torch.int8), 32)


def _iq4_nl(blocks: Tensor) -> Parts:
    return _with_zero(_fields(blocks[:, 2:], 4, 16), _fp16(blocks[:, :2]), 0)


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_scales, low_scales, low = blocks.split([2, 2, 4, 128], 1)
    sub_scales = (_fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4).float() - 32
    return _with_zero(_fields(low, 4, 16), _fp16(scale) * sub_scales, 0)


class BlockType(NamedTuple):
    """One of GGUF's quantization types, and how to unpack it."""

    kind: Kind
    group: int  # the inputs that share a scale
    block_bytes: int
    unpack: Callable[[Tensor], Parts]

    def read(self, rows: Tensor) -> Codes:
        """Unpack a matrix from uint8 [outputs, bytes]."""
        # A few rows at a time, since a vocabulary's worth of each step in between would be large.
        chunks = [self.unpack(chunk.reshape(-1, self.block_bytes)) for chunk in rows.split(1024)]
        codes, scales, offsets = (torch.cat(parts).view(len(rows), -1) for parts in zip(*chunks, strict=True))
        table = torch.tensor(_IQ4_LEVELS, dtype=torch.float32) if self.kind is Kind.TABLE4 else None
        groups = torch.arange(codes.shape[1]) // self.group
        return Codes(self.kind, codes, scales, offsets, groups, table)


BLOCK_TYPES = {
    "Q4_0": BlockType(Kind.UINT4, group=32, block_bytes=18, unpack=_q4_0),
    "Q4_1": BlockType(Kind.UINT4, group=32, block_bytes=20, unpack=_q4_1),
    "Q5_0": BlockType(Kind.UINT8, group=32, block_bytes=22, unpack=_q5_0),
    "Q5_1": BlockType(Kind.UINT8, group=32, block_bytes=24, unpack=_q5_1),
    "Q8_0": BlockType(Kind.UINT8, group=32, block_bytes=34, unpack=_q8_0),
    "Q2_K": BlockType(Kind.UINT4, group=16, block_bytes=84, unpack=_q2_k),
    "Q3_K": BlockType(Kind.UINT4, group=16, block_bytes=110, unpack=_q3_k),
    "Q4_K": BlockType(Kind.UINT4, group=32, block_bytes=144, unpack=_q4_k),
    "Q5_K": BlockType(Kind.UINT8, group=32, block_bytes=176, unpack=_q5_k),
    "Q6_K": BlockType(Kind.UINT8, group=16, block_bytes=210, unpack=_q6_k),
    "IQ4_NL": BlockType(Kind.TABLE4, group=32, block_bytes=18, unpack=_iq4_nl),
    "IQ4_XS": BlockType(Kind.TABLE4, group=32, block_bytes=136, unpack=_iq4_xs),
}
