"""Dequantizes a tile of a `Quantized` in registers, for the kernels that multiply by it.

Any format can be read by words. The common ones are read by bytes: Triton then loads each byte in the thread that hands
its weights to the tensor cores, so that no weight passes through shared memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mainstay.engine.quantization.weight import Quantized

_BITS_OF_256 = tl.constexpr(0x43800000)  # as a float32, in which bit 15 is worth 1


class Pointers(NamedTuple):
    """The tensors of a `Quantized`, as one argument of a kernel."""

    words: Tensor
    high_codes: Tensor | None  # an element for each word
    scales: Tensor
    offsets: Tensor | None
    super_scales: Tensor | None
    super_offsets: Tensor | None
    table: Tensor | None
    codebook: Tensor | None


def pointers_of(weight: Quantized) -> Pointers:
    high_codes = weight.high_codes
    if high_codes is not None and weight.encoding.low_bits == 2 * weight.encoding.high_bits:
        high_codes = high_codes.view(torch.int16)
    return Pointers(
        words=weight.codes.view(torch.int32),
        high_codes=high_codes,
        scales=weight.scales,
        offsets=weight.offsets,
        super_scales=weight.super_scales,
        super_offsets=weight.super_offsets,
        table=weight.table,
        codebook=weight.codebook.entries if weight.codebook else None,
    )


@triton.jit
def _small_float(codes: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """Convert FP4 or FP8 by its bits, since GPUs before Ada have no instruction for either."""
    SIGN: tl.constexpr = 1 << (BITS - 1)
    normal = (((codes & (SIGN - 1)) << (23 - MANTISSA)) + ((127 - BIAS) << 23)).to(tl.float32, bitcast=True)
    magnitude = tl.minimum(normal, 2 * normal - 2.0 / (1 << BIAS))  # the second is less only for a subnormal
    return tl.where(codes >= SIGN, -magnitude, magnitude)


@triton.jit
def _codes(matrix: Pointers, output: tl.tensor, start: int, ENCODING: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return a tile's codes as [output, word, place in the word]."""
    PER_WORD: tl.constexpr = 32 // ENCODING.low_bits
    WORDS: tl.constexpr = ENCODING.columns // PER_WORD
    word = start // PER_WORD + tl.arange(0, BLOCK // PER_WORD)[None, :]
    if ENCODING.index_bits:  # each half of a word is an entry of the codebook, and two indices may straddle words
        ROW: tl.constexpr = (WORDS * 2 * ENCODING.index_bits + 31) // 32
        bit = word * 2 * ENCODING.index_bits
        at = matrix.words + output[:, None] * ROW + bit // 32
        earlier = tl.load(at, bit // 32 < ROW, 0).to(tl.int64) & 0xFFFFFFFF
        later = tl.load(at + 1, bit // 32 + 1 < ROW, 0).to(tl.int64)
        indices = ((earlier | later << 32) >> (bit % 32)).to(tl.int32)
        INDEX: tl.constexpr = (1 << ENCODING.index_bits) - 1
        first = tl.load(matrix.codebook + (indices & INDEX))
        packed = first | tl.load(matrix.codebook + (indices >> ENCODING.index_bits & INDEX)) << 16
    else:
        packed = tl.load(matrix.words + output[:, None] * WORDS + word, word < WORDS, 0)
    place = tl.arange(0, PER_WORD)[None, None, :]
    codes = (packed[:, :, None] >> place * ENCODING.low_bits) & ((1 << ENCODING.low_bits) - 1)
    if ENCODING.high_bits:
        HIGH_ROW: tl.constexpr = (ENCODING.columns * ENCODING.high_bits + 31) // 32 * ENCODING.low_bits
        high = tl.load(matrix.high_codes + output[:, None] * (HIGH_ROW // ENCODING.high_bits) + word, word < WORDS, 0)
        high = (high.to(tl.int32)[:, :, None] >> place * ENCODING.high_bits) & ((1 << ENCODING.high_bits) - 1)
        codes |= high << (ENCODING.bits - ENCODING.high_bits)
    return codes


@triton.jit
def _scale(stored: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "e4m3":
        scale = _small_float(stored.to(tl.int32), 8, 3, 7)
    elif KIND == "e8m0":
        scale = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif KIND == "nibbles":
        scale = (stored & 15).to(tl.float32)
    else:
        scale = stored.to(tl.float32)
    return scale


@triton.jit
def load_within(pointers: tl.tensor, mask: tl.tensor, IS_WHOLE: tl.constexpr) -> tl.tensor:
    """Load with a mask, unless the tiles divide the matrix."""
    return tl.load(pointers) if IS_WHOLE else tl.load(pointers, mask, 0)


@triton.jit
def group_scales(
    matrix: Pointers, output: tl.tensor, start: int, ENCODING: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scales and the offsets of a tile's groups, each as float32 [output, group]."""
    SCALE_KIND: tl.constexpr = ENCODING.scale_kind  # Triton 3.6 cannot pass a bare string to a function
    IS_WHOLE: tl.constexpr = ENCODING.columns % BLOCK == 0
    GROUPS: tl.constexpr = ENCODING.columns // ENCODING.group
    SUPER_BLOCKS: tl.constexpr = (ENCODING.skipped_groups + GROUPS - 1) // ENCODING.super_groups + 1
    group = start // ENCODING.group + tl.arange(0, (BLOCK + ENCODING.group - 1) // ENCODING.group)[None, :]
    mask = group < GROUPS
    index = output[:, None] * GROUPS + group
    super_index = output[:, None] * SUPER_BLOCKS + (group + ENCODING.skipped_groups) // ENCODING.super_groups
    stored = load_within(matrix.scales + index, mask, IS_WHOLE)
    scales = _scale(stored, SCALE_KIND)
    if ENCODING.super_bytes:
        scales *= load_within(matrix.super_scales + super_index, mask, IS_WHOLE).to(tl.float32)
    offsets = tl.zeros_like(scales)
    if ENCODING.has_offsets:
        if SCALE_KIND == "nibbles":
            offsets = (stored >> 4).to(tl.float32)
        else:
            offsets = _scale(load_within(matrix.offsets + index, mask, IS_WHOLE), SCALE_KIND)
        if ENCODING.super_bytes:
            offsets *= load_within(matrix.super_offsets + super_index, mask, IS_WHOLE).to(tl.float32)
    return scales, offsets


@triton.jit
def _spread(of_groups: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeat each group's value, so that [output, group] broadcasts to [output, WIDTH]."""
    OUTPUTS: tl.constexpr = of_groups.shape[0]
    GROUPS: tl.constexpr = of_groups.shape[1]
    if GROUPS > 1:
        repeated = tl.broadcast_to(of_groups[:, :, None], (OUTPUTS, GROUPS, WIDTH // GROUPS))
        of_groups = tl.reshape(repeated, (OUTPUTS, WIDTH))
    return of_groups


@triton.jit
def _by_words(
    matrix: Pointers, output: tl.tensor, start: int, ENCODING: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    codes = _codes(matrix, output, start, ENCODING, BLOCK)
    if ENCODING.kind == "table4":
        levels = tl.load(matrix.table + codes)
    elif ENCODING.kind == "fp8":
        levels = _small_float(codes, 8, 3, 7)
    elif ENCODING.kind == "fp4":
        levels = _small_float(codes, 4, 1, 1)
    else:  # the bits of 2^23 + code: a conversion would run at a quarter of the rate
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ENCODING.zero)
    scales, offsets = group_scales(matrix, output, start, ENCODING, BLOCK)
    weights = tl.reshape(levels, (output.shape[0], scales.shape[1], BLOCK // scales.shape[1])) * scales[:, :, None]
    if ENCODING.has_offsets:
        weights += offsets[:, :, None]
    return tl.reshape(weights, (output.shape[0], BLOCK))


@triton.jit
def code_bytes(
    matrix: Pointers, output: tl.tensor, start: int, ENCODING: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return a tile's codes of 4 or 8 bits as they lie in memory: uint8 [output, byte]."""
    PER_BYTE: tl.constexpr = 8 // ENCODING.bits
    ROW: tl.constexpr = ENCODING.columns // PER_BYTE
    first = tl.multiple_of(start // PER_BYTE, BLOCK // PER_BYTE)
    byte = first + tl.arange(0, BLOCK // PER_BYTE)[None, :]
    pointers = matrix.words.to(tl.pointer_type(tl.uint8)) + output[:, None] * ROW + byte
    return load_within(pointers, byte < ROW, ENCODING.columns % BLOCK == 0)


@triton.jit
def _scaled_integers(bits: tl.tensor, scales: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Return the weights of codes that come as the bits of `256.0 + code`. They are exact to 2^-15 of the scale."""
    WIDTH: tl.constexpr = bits.shape[1]
    return bits.to(tl.float32, bitcast=True) * _spread(scales, WIDTH) + _spread(offsets - 256 * scales, WIDTH)


@triton.jit
def _scaled_floats(codes: tl.tensor, scales: tl.tensor, offsets: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Return the weights of FP4 or FP8 codes that come as the top bits of a byte.

    With its exponent's field widened, a code is a float16 that is too small by a power of two, for a subnormal too.
    """
    WIDTH: tl.constexpr = codes.shape[1]
    signed = codes.to(tl.int8, bitcast=True).to(tl.int16)
    if ENCODING.bits == 8:
        halves = (signed << 7) & (0x3F80 - 0x8000)
        scales *= 2.0**8
    else:
        halves = (signed << 5) & (0x0E00 - 0x8000)
        scales *= 2.0**14
    weights = halves.to(tl.float16, bitcast=True).to(tl.float32) * _spread(scales, WIDTH)
    if ENCODING.has_offsets:
        weights += _spread(offsets, WIDTH)
    return weights


@triton.jit
def _by_bytes(
    matrix: Pointers, output: tl.tensor, start: int, ENCODING: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Put each code's bits into a float, and fold whatever else that float holds into its group's scale and offset."""
    codes = code_bytes(matrix, output, start, ENCODING, BLOCK)
    scales, offsets = group_scales(matrix, output, start, ENCODING, BLOCK)
    if ENCODING.zero:
        offsets -= ENCODING.zero * scales
    if ENCODING.kind == "fp8":
        weights = _scaled_floats(codes, scales, offsets, ENCODING).to(DTYPE)
    elif ENCODING.kind == "uint8":
        weights = _scaled_integers(codes.to(tl.int32) << 15 | _BITS_OF_256, scales, offsets).to(DTYPE)
    else:
        if ENCODING.kind == "fp4":
            low = _scaled_floats(codes << 4, scales, offsets, ENCODING)
            high = _scaled_floats(codes, scales, offsets, ENCODING)
        else:
            # The ones touch only bits that are masked off. They make this one multiply-add, and not a shift and an or.
            bits = codes.to(tl.int32) * ((1 << 15) + 1) + (_BITS_OF_256 + 1)
            low = _scaled_integers(bits & (_BITS_OF_256 | 0x0F << 15), scales, offsets)
            high = _scaled_integers(bits & (_BITS_OF_256 | 0xF0 << 15), scales * 0.0625, offsets)
        weights = tl.reshape(tl.join(low.to(DTYPE), high.to(DTYPE)), (output.shape[0], BLOCK))
    return weights


@triton.jit
def dequantize_tile(
    matrix: Pointers,
    output: tl.tensor,
    start: int,
    ENCODING: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    BY_BYTES: tl.constexpr,
) -> tl.tensor:
    """Dequantize a tile to DTYPE [output, BLOCK columns from `start`]. Past the last column it is only finite."""
    if BY_BYTES:
        weights = _by_bytes(matrix, output, start, ENCODING, BLOCK, DTYPE)
    else:
        weights = _by_words(matrix, output, start, ENCODING, BLOCK).to(DTYPE)
    return weights
