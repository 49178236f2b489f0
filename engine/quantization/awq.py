"""Reads AutoAWQ's GEMM layout: inputs by outputs, with eight outputs interleaved in a word."""

import torch
from torch import Tensor

from mainstay.engine.loader.safetensors import WHOLE
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.packing import MatrixPart, count_words, covering_words, from_unsigned
from mainstay.engine.quantization.weight import Codes

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's outputs lies


def read(matrix: MatrixPart, _: Quantization) -> Codes:
    group_count, _outputs = matrix.shape_2d("scales")
    scales = matrix.take("scales", group_count, matrix.outputs, part=(WHOLE, matrix.rows)).T
    codes = _unpack(matrix, "qweight", matrix.inputs, matrix.columns)
    zeros = _unpack(matrix, "qzeros", group_count, WHOLE)
    return from_unsigned(4, codes, scales, zeros, matrix.groups("scales", group_count))


def _unpack(matrix: MatrixPart, name: str, length: int, part: slice) -> Tensor:
    """Return uint8 [the wanted outputs, `part`] of a tensor that is saved as [`length`, packed outputs]."""
    needed, within = covering_words(matrix.rows, bits=4)
    words = matrix.take_words(name, length, count_words(matrix.outputs, bits=4), part=(part, needed)).T.contiguous()
    return torch.stack([(words >> 4 * nibble).byte() & 15 for nibble in _NIBBLES], 1).flatten(0, 1)[within]
