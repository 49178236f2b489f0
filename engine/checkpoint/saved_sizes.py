"""The sizes of a quantized matrix, as far as the shapes of its tensors show them."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from mainstay.engine.checkpoint.saved_matrices import Format, Headers, SavedMatrix, part_name
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Group, Quantization

_SCALE_BYTES = {"U8": 1, "F8_E8M0": 1, "F8_E4M3": 1, "F16": 2, "BF16": 2}


class Sizes(NamedTuple):
    """A matrix's shape, and how it is held in memory."""

    shape: list[int]  # [experts,] outputs, inputs
    bits: int
    group: Group


def sizes_of(name: str, matrix: SavedMatrix, headers: Headers, quantization: Quantization) -> Sizes:
    """Return a matrix's sizes. bitsandbytes saves 4-bit ones flat, so for those the shape is that of their blocks."""
    try:
        return _sizes_of(name, matrix, headers, quantization)
    except KeyError as error:
        raise StartError(f"the checkpoint has no tensor {error.args[0]}, which its config.json calls for") from error
    except (ValueError, IndexError, ZeroDivisionError, StopIteration) as error:
        shapes = ", ".join(f"{part} {list(headers[saved][1])}" for part, saved in matrix.tensors.items())
        raise StartError(f"the tensors of {name} have shapes that do not fit together: {shapes}") from error


def _sizes_of(name: str, matrix: SavedMatrix, headers: Headers, quantization: Quantization) -> Sizes:
    def header(*parts: str) -> tuple[str, Sequence[int]]:
        """Return that of the first of these parts that the matrix has."""
        return headers[part_name(name, next((part for part in parts if part in matrix.tensors), parts[0]))]

    def shape(*parts: str) -> Sequence[int]:
        return header(*parts)[1]

    match matrix.format:
        case Format.AWQ:
            inputs, _ = shape("qweight")
            groups, outputs = shape("scales")
            return Sizes([outputs, inputs], 4, Group(inputs // groups))
        case Format.GPTQ:
            words, outputs = shape("qweight")
            groups, zero_words = shape("qzeros")
            bits = next(bits for bits in (4, 8, 3, 2) if -(-outputs * bits // 32) == zero_words)
            inputs = shape("g_idx")[0] if "g_idx" in matrix.tensors else words * 32 // bits
            return Sizes([outputs, inputs], bits, Group(_group_size(inputs, groups, quantization.group.size)))
        case Format.PACKED_INTEGERS:
            *outer, words = shape("weight_packed")
            bits = int(quantization.bits)
            inputs = words * 32 // bits
            groups = _count_groups(shape("weight_scale"), len(outer))
            return Sizes([*outer, inputs], bits, Group(_group_size(inputs, groups, quantization.group.size)))
        case Format.BYTES:
            dtype, (*outer, inputs) = header("weight")
            scale_dtype, scale_shape = header("weight_scale", "weight_scale_inv")
            size = _group_size(inputs, _count_groups(scale_shape, len(outer)), quantization.group.size)
            has_offsets = dtype == "I8" or "weight_zero_point" in matrix.tensors
            return Sizes([*outer, inputs], 8, Group(size, 8 if has_offsets else _SCALE_BYTES.get(scale_dtype, 4)))
        case Format.FP4:
            *outer, pairs = shape("weight_packed", "weight")
            scale_dtype, scale_shape = header("weight_scale")
            has_global_scale = matrix.tensors.keys() & {"weight_scale_2", "weight_global_scale"}
            group = Group(2 * pairs // scale_shape[-1], _SCALE_BYTES.get(scale_dtype, 4), 4 if has_global_scale else 0)
            return Sizes([*outer, 2 * pairs], 4, group)
        case Format.FP4_BLOCKS:
            *outer, groups, pairs = shape("weight_blocks")
            return Sizes([*outer, 2 * pairs * groups], 4, Group(2 * pairs, scale_bytes=1))
        case Format.BITSANDBYTES_4:
            dtype, flat = header("weight")
            weights = 2 * prod(flat) * {"U8": 1, "F32": 4}.get(dtype, 2)
            [blocks] = shape("weight.absmax")
            return Sizes([blocks, -(-weights // blocks)], 4, Group(scale_bytes=4))
        case Format.BITSANDBYTES_8:
            return Sizes(list(shape("weight")), 8, Group())


def _count_groups(scale_shape: Sequence[int], outer_dimensions: int) -> int:
    return prod(scale_shape[outer_dimensions:][-2:])  # ModelOpt's blocks have two more dimensions, of size 1


def _group_size(inputs: int, groups: int, configured: int) -> int:
    """Return the inputs in a group. Where the last group is short, only the config says so."""
    return configured if configured and -(-inputs // configured) == groups else inputs // groups
