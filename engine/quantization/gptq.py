"""Reads GPTQ: weights packed along the inputs, zero points along the outputs, and groups that may be scattered."""

from torch import Tensor

from mainstay.engine.loader.safetensors import WHOLE
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.packing import (
    MatrixPart,
    ceil_div,
    count_words,
    covering_words,
    from_unsigned,
    infer_bits,
    unpack,
)
from mainstay.engine.quantization.weight import Codes


def read(matrix: MatrixPart, quantization: Quantization) -> Codes:
    # The bits and the groups come from the shapes, since GPTQModel may give each layer its own.
    word_count, _ = matrix.shape_2d("qweight")
    group_count, _ = matrix.shape_2d("scales")
    bits = infer_bits(matrix.inputs, word_count, candidates=(4, 8, 3, 2))
    if bits is None:
        raise matrix.shape_error("qweight")

    needed, within = covering_words(matrix.columns, bits)
    words = matrix.take_words("qweight", word_count, matrix.outputs, part=(needed, matrix.rows))
    codes = unpack(words.T, bits)[:, within]
    scales = matrix.take("scales", group_count, matrix.outputs, part=(WHOLE, matrix.rows)).T
    zero_words = matrix.take_words("qzeros", group_count, count_words(matrix.outputs, bits))
    zeros = _unpack_zeros(zero_words, bits, quantization.zeros_less_one)[:, matrix.rows].T

    group_size = quantization.group.size
    if not matrix.has("g_idx") and group_size and ceil_div(matrix.inputs, group_size) == group_count:
        groups = matrix.groups_of_size(group_size)  # the last one may be short
    else:
        groups = matrix.groups("scales", group_count, "g_idx")
    return from_unsigned(bits, codes, scales, zeros, groups)


def _unpack_zeros(words: Tensor, bits: int, less_one: bool) -> Tensor:
    """Return the zero points, which GPTQ's first format saves less one.

    GPTQModel subtracts those ones from whole words, so a zero point of 0 borrows from its neighbour.
    """
    if not less_one:
        return unpack(words, bits)
    if bits == 3:
        return (unpack(words, bits) + 1) & 7
    ones = 0xFFFFFFFF // ((1 << bits) - 1)  # a 1 in each field of a word
    return unpack(words + ones, bits)
