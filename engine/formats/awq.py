"""AutoAWQ's GEMM layout: inputs by outputs, with eight outputs interleaved in a word."""

import torch
from torch import Tensor

from engine.formats.stored import Cut, covering, integers
from engine.quantized import Codes
from engine.settings import Quantization
from engine.weights import WHOLE

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's outputs lies


def read(cut: Cut, _: Quantization) -> Codes:
    count, _outputs = cut.sizes("scales")
    scales = cut.take("scales", count, cut.outputs, part=(WHOLE, cut.rows)).T
    codes, zeros = _unpack(cut, "qweight", cut.inputs, cut.columns), _unpack(cut, "qzeros", count, WHOLE)
    return integers(4, codes, scales, zeros, cut.groups("scales", count))


def _unpack(cut: Cut, name: str, length: int, part: slice) -> Tensor:
    needed, within = covering(cut.rows, 4)
    words = cut.words(name, length, -(-cut.outputs // 8), part=(part, needed)).T.contiguous()
    return torch.stack([(words >> 4 * nibble).byte() & 15 for nibble in _NIBBLES], 1).flatten(0, 1)[within]
