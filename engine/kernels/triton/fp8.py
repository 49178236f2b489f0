"""Converts between numbers and the bytes of an FP8 KV cache. `engine.kv_cache.fp8` is the reference.

GPUs before Ada have no instruction for it, so it is done by the bits. E5M2 is the upper byte of a float16. E4M3's seven
low bits, moved up by seven, are the float16 of a 256th of its magnitude, subnormals included.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def mantissa_bits(cached: Tensor) -> int:
    """Return what the kernels call `FP8`: 3 for E4M3, 2 for E5M2, and 0 for a cache of wider numbers."""
    return _MANTISSA_BITS.get(cached.dtype, 0)


def as_argument(cached: Tensor) -> Tensor:
    """Return FP8 as bytes, since Triton refuses even a pointer to E4M3 before Ada."""
    return cached.view(torch.int8) if mantissa_bits(cached) else cached


@triton.jit
def widened(stored: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr, HAS_INSTRUCTION: tl.constexpr) -> tl.tensor:
    """Return the numbers that were loaded from the cache, exactly."""
    if FP8 == 0:
        numbers = stored
    elif FP8 == 2:
        numbers = (stored.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif HAS_INSTRUCTION:
        numbers = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (stored.to(tl.int16) << 7) & ~0x4000  # extending the sign has set that bit too
        bits = tl.where((bits & 0x3F80) == 0x3F80, bits | 0x4000, bits)  # NaN
        numbers = bits.to(tl.float16, bitcast=True) * 256
    return numbers.to(dtype)


@triton.jit
def narrowed(numbers: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Return what the cache is to hold: the nearest FP8, with ties to even, or the largest that there is."""
    if FP8 == 0:
        stored = numbers
    else:
        LARGEST: tl.constexpr = 448.0 if FP8 == 3 else 57344.0
        LEAST_NORMAL: tl.constexpr = 1 / 64 if FP8 == 3 else 1 / 16384
        TO_FLOAT16: tl.constexpr = 1 / 256 if FP8 == 3 else 1.0
        wide = numbers.to(tl.float32)
        magnitude = tl.minimum(tl.abs(wide), LARGEST)
        exponent_bits = tl.maximum(magnitude, LEAST_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000
        # The last bit of this float32 is worth one step of FP8, so adding it rounds.
        offset = (exponent_bits + ((23 - FP8) << 23)).to(tl.float32, bitcast=True)
        rounded = (magnitude + offset) - offset
        codes = (rounded * TO_FLOAT16).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) >> (10 - FP8)
        signs = (wide.to(tl.int32, bitcast=True) >> 24) & 0x80
        stored = (tl.where(wide == wide, codes, 0x7F) | signs).to(tl.int8)
    return stored
