"""Unpacks GGUF's block types into `Codes`, without loss. Each type's function takes uint8 [blocks, bytes]."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.quantization.bit_fields import unpack_fields
from mainstay.engine.quantization.codebook import Codebook
from mainstay.engine.quantization.scales import ScaleKind
from mainstay.engine.quantization.weight import Codes, Kind

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ1_LEVELS = (
    -0.875,
    0.125,
    1.125,
    0,
    0,
    0,
    0,
    0,
    -1.125,
    -0.125,
    0.875,
    0,
    0,
    0,
    0,
    0,
)  # -1, 0 or 1, plus or less 1/8


class Parts(NamedTuple):
    """The fields of `Codes`, each with a row for each block."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    super_scales: Tensor | None = None
    super_offsets: Tensor | None = None


def _fp16(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack fields of `bits`. Each `run` of bytes gives the lowest field of every byte, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: Tensor = packed.unflatten(1, (-1, 1, run)) >> shifts
    return fields.bitwise_and_((1 << bits) - 1).flatten(1)


def _q4_0(blocks: Tensor) -> Parts:
    return Parts(_fields(blocks[:, 2:], 4, 16), _fp16(blocks[:, :2]))


def _q4_1(blocks: Tensor) -> Parts:
    scale, minimum, low = blocks.split([2, 2, 16], 1)
    return Parts(_fields(low, 4, 16), _fp16(scale), _fp16(minimum))


def _q5_0(blocks: Tensor) -> Parts:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return Parts(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _fp16(scale))


def _q5_1(blocks: Tensor) -> Parts:
    scale, minimum, high, low = blocks.split([2, 2, 4, 16], 1)
    return Parts(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _fp16(scale), _fp16(minimum))


def _q8_0(blocks: Tensor) -> Parts:
    return Parts(blocks[:, 2:] ^ 128, _fp16(blocks[:, :2]))


def _q2_k(blocks: Tensor) -> Parts:
    sub_scales, low, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    return Parts(_fields(low, 2, 32), sub_scales, super_scales=_fp16(scale), super_offsets=-_fp16(minimum))


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], 1)
    sub_scales = (_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4).char() - 32
    return Parts(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, sub_scales, super_scales=_fp16(scale))


def _with_k_scales(codes: Tensor, head: Tensor) -> Parts:
    """Unpack eight 6-bit scales and offsets. The last four of each keep their top bits in the first four's bytes."""
    scale, minimum, scales, offsets, rest = head.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    offsets = torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], 1)
    return Parts(codes, scales.char(), offsets.char(), _fp16(scale), -_fp16(minimum))


def _q4_k(blocks: Tensor) -> Parts:
    return _with_k_scales(_fields(blocks[:, 16:], 4, 32), blocks[:, :16])


def _q5_k(blocks: Tensor) -> Parts:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _with_k_scales(_fields(low, 4, 32) | _fields(high, 1, 32) << 4, head)


def _q6_k(blocks: Tensor) -> Parts:
    low, high, sub_scales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return Parts(codes, sub_scales.view(torch.int8), super_scales=_fp16(scale))


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_scales, low_scales, low = blocks.split([2, 2, 4, 128], 1)
    sub_scales = (_fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4).char() - 32
    return Parts(_fields(low, 4, 16), sub_scales, super_scales=_fp16(scale))


def _mxfp4(blocks: Tensor) -> Parts:
    return Parts(_fields(blocks[:, 1:], 4, 16), blocks[:, :1])


def _tq1_0(blocks: Tensor) -> Parts:
    """Unpack digits of base 3. A byte is a fraction of 256, so each multiplication by 3 brings up the next digit."""
    *runs, scale = blocks.split([32, 16, 4, 2], 1)
    fractions = [run * 3**place for run, digits in zip(runs, (5, 5, 4), strict=True) for place in range(digits)]
    return Parts((torch.cat(fractions, 1).short() * 3 >> 8).byte(), _fp16(scale))


def _tq2_0(blocks: Tensor) -> Parts:
    return Parts(_fields(blocks[:, :64], 2, 32), _fp16(blocks[:, 64:]))


@cache
def _grid(type_name: str) -> Tensor:
    """Return a type's runs of magnitudes from the gguf library, each as its rank among the type's magnitudes."""
    quant = getattr(import_module("gguf.quants"), type_name)
    quant.init_grid()
    runs = torch.tensor(quant.grid).view(quant.grid_shape)
    return torch.bucketize(runs, torch.tensor(quant.grid_map, dtype=runs.dtype)).byte()


def _from_grid(type_name: str, indices: Tensor, top_bits: Tensor, sub_scales: Tensor, scale: Tensor) -> Parts:
    """Return the parts of a type with a codebook. In all of them, a saved sub-scale n stands for 2n + 1."""
    magnitudes = _grid(type_name)[indices.flatten(1).int()].flatten(1)
    codes = magnitudes | top_bits.flatten(1) << 3
    return Parts(codes, 2 * sub_scales.flatten(1).char() + 1, super_scales=_fp16(scale))


def _with_parity(signs: Tensor) -> Tensor:
    """Return eight signs for each seven. A run has an even number of negative weights."""
    bits = _fields(signs.reshape(-1, 1).byte(), 1, 1)
    bits[:, 7] = bits.sum(1) % 2
    return bits.view(len(signs), -1)


def _signs_and_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack uint8 [blocks, words, 4]. A word has the signs of four runs, and a sub-scale in its top four bits."""
    signs = unpack_fields(words.reshape(-1, 4), 7, count=4).view(len(words), -1)
    return _with_parity(signs), words[..., 3] >> 4


def _shorts(pairs: Tensor) -> Tensor:
    return pairs[:, ::2].int() | pairs[:, 1::2].int() << 8


def _iq2_xxs(blocks: Tensor) -> Parts:
    indices, words = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _from_grid("IQ2_XXS", indices, *_signs_and_scales(words), blocks[:, :2])


def _iq2_xs(blocks: Tensor) -> Parts:
    scale, pairs, sub_scales = blocks.split([2, 64, 8], 1)
    runs = _shorts(pairs)
    return _from_grid("IQ2_XS", runs & 511, _with_parity(runs >> 9), _fields(sub_scales, 4, 1), scale)


def _iq2_s(blocks: Tensor) -> Parts:
    scale, low, signs, high, sub_scales = blocks.split([2, 32, 32, 8, 8], 1)
    indices = low | _fields(high, 2, 1).int() << 8
    return _from_grid("IQ2_S", indices, _fields(signs, 1, 1), _fields(sub_scales, 4, 1), scale)


def _iq3_xxs(blocks: Tensor) -> Parts:
    scale, indices, words = blocks.split([2, 64, 32], 1)
    return _from_grid("IQ3_XXS", indices, *_signs_and_scales(words.unflatten(1, (8, 4))), scale)


def _iq3_s(blocks: Tensor) -> Parts:
    scale, low, high, signs, sub_scales = blocks.split([2, 64, 8, 32, 4], 1)
    indices = low | _fields(high, 1, 1).int() << 8
    return _from_grid("IQ3_S", indices, _fields(signs, 1, 1), _fields(sub_scales, 4, 1), scale)


def _triples(shorts: Tensor) -> Tensor:
    """Return the four lowest 3-bit fields of each number."""
    return torch.stack([shorts >> shift & 7 for shift in range(0, 12, 3)], -1).flatten(1)


def _iq1_s(blocks: Tensor) -> Parts:
    scale, low, pairs = blocks.split([2, 32, 16], 1)
    groups = _shorts(pairs)
    is_lowered = (groups >> 15).byte().repeat_interleave(32, 1)
    return _from_grid("IQ1_S", low | _triples(groups) << 8, is_lowered, groups >> 12 & 7, scale)


def _iq1_m(blocks: Tensor) -> Parts:
    low, high, pairs = blocks.split([32, 16, 8], 1)
    high = _fields(high, 4, 1)
    is_lowered = (high >> 3).repeat_interleave(8, 1)
    scale = pairs[:, 1::4] >> 4 | pairs[:, 3::4] & 0xF0  # it is spread over the top bits of the sub-scales' words
    return _from_grid("IQ1_M", low | (high & 7).int() << 8, is_lowered, _triples(_shorts(pairs)), scale)


def _signed(*magnitudes: float) -> tuple[float, ...]:
    """Return the 16 levels of codes that have a magnitude's rank in three bits, and a sign in the fourth."""
    padded = (*magnitudes, *[0] * (8 - len(magnitudes)))
    return (*padded, *(-magnitude for magnitude in padded))


# The constant factors of these types' scales are in their levels.
_IQ2_LEVELS = _signed(8 / 8, 25 / 8, 43 / 8)
_IQ3_XXS_LEVELS = _signed(1, 3, 5, 7, 9, 11, 13, 62 / 4)
_IQ3_S_LEVELS = _signed(1, 3, 5, 7, 9, 11, 13, 15)


class BlockType(NamedTuple):
    """One of GGUF's quantization types, and how to unpack it."""

    unpack: Callable[[Tensor], Parts]
    block_bytes: int
    kind: Kind
    scale_kind: ScaleKind
    zero: int = 0
    levels: tuple[float, ...] = ()  # for TABLE4
    grid: str = ""  # the type whose codebook it has

    def read(self, rows: Tensor) -> Codes:
        """Unpack a matrix from uint8 [outputs, bytes]."""
        # A few rows at a time, since a vocabulary's worth of each step in between would be large.
        chunks = [self.unpack(chunk.reshape(-1, self.block_bytes)) for chunk in rows.split(1024)]
        fields = zip(*chunks, strict=True)
        codes, scales, offsets, super_scales, super_offsets = (
            None if field[0] is None else torch.cat(field).view(len(rows), -1) for field in fields
        )
        assert codes is not None
        assert scales is not None
        group_size = codes.shape[1] // scales.shape[1]
        return Codes(
            self.kind,
            codes,
            scales,
            offsets,
            groups=torch.arange(codes.shape[1]) // group_size,
            table=torch.tensor(self.levels, dtype=torch.float32) if self.levels else None,
            zero=self.zero,
            scale_kind=self.scale_kind,
            super_scales=super_scales,
            super_offsets=super_offsets,
            super_groups=1 if super_scales is None else scales.shape[1] // super_scales.shape[1],
            codebook=Codebook.of(_grid(self.grid)) if self.grid else None,
        )


BLOCK_TYPES = {
    "Q4_0": BlockType(_q4_0, 18, Kind.UINT4, ScaleKind.FLOAT16, zero=8),
    "Q4_1": BlockType(_q4_1, 20, Kind.UINT4, ScaleKind.FLOAT16),
    "Q5_0": BlockType(_q5_0, 22, Kind.UINT5, ScaleKind.FLOAT16, zero=16),
    "Q5_1": BlockType(_q5_1, 24, Kind.UINT5, ScaleKind.FLOAT16),
    "Q8_0": BlockType(_q8_0, 34, Kind.UINT8, ScaleKind.FLOAT16, zero=128),
    "Q2_K": BlockType(_q2_k, 84, Kind.UINT2, ScaleKind.NIBBLES),
    "Q3_K": BlockType(_q3_k, 110, Kind.UINT3, ScaleKind.INT8, zero=4),
    "Q4_K": BlockType(_q4_k, 144, Kind.UINT4, ScaleKind.INT8),
    "Q5_K": BlockType(_q5_k, 176, Kind.UINT5, ScaleKind.INT8),
    "Q6_K": BlockType(_q6_k, 210, Kind.UINT6, ScaleKind.INT8, zero=32),
    "IQ4_NL": BlockType(_q4_0, 18, Kind.TABLE4, ScaleKind.FLOAT16, levels=_IQ4_LEVELS),
    "IQ4_XS": BlockType(_iq4_xs, 136, Kind.TABLE4, ScaleKind.INT8, levels=_IQ4_LEVELS),
    "MXFP4": BlockType(_mxfp4, 17, Kind.FP4, ScaleKind.E8M0),
    "TQ1_0": BlockType(_tq1_0, 54, Kind.UINT2, ScaleKind.FLOAT16, zero=1),
    "TQ2_0": BlockType(_tq2_0, 66, Kind.UINT2, ScaleKind.FLOAT16, zero=1),
    "IQ1_S": BlockType(_iq1_s, 50, Kind.TABLE4, ScaleKind.INT8, levels=_IQ1_LEVELS, grid="IQ1_S"),
    "IQ1_M": BlockType(_iq1_m, 56, Kind.TABLE4, ScaleKind.INT8, levels=_IQ1_LEVELS, grid="IQ1_M"),
    "IQ2_XXS": BlockType(_iq2_xxs, 66, Kind.TABLE4, ScaleKind.INT8, levels=_IQ2_LEVELS, grid="IQ2_XXS"),
    "IQ2_XS": BlockType(_iq2_xs, 74, Kind.TABLE4, ScaleKind.INT8, levels=_IQ2_LEVELS, grid="IQ2_XS"),
    "IQ2_S": BlockType(_iq2_s, 82, Kind.TABLE4, ScaleKind.INT8, levels=_IQ2_LEVELS, grid="IQ2_S"),
    "IQ3_XXS": BlockType(_iq3_xxs, 98, Kind.TABLE4, ScaleKind.INT8, levels=_IQ3_XXS_LEVELS, grid="IQ3_XXS"),
    "IQ3_S": BlockType(_iq3_s, 110, Kind.TABLE4, ScaleKind.INT8, levels=_IQ3_S_LEVELS, grid="IQ3_S"),
}
