"""AutoAWQ's GEMM layout: inputs by outputs, with eight outputs interleaved in a word."""

import torch
from torch import Tensor

from mainstay.engine.loader.safetensors import WHOLE
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.packing import MatrixPart, covering, integers
from mainstay.engine.quantization.weight import Codes

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's outputs lies


def read(cut: MatrixPart, _: Quantization) -> Codes:
    count, _outputs = cut.sizes("scales")
    scales = cut.take("scales", count, cut.outputs, part=(WHOLE, cut.rows)).T
    codes, zeros = _unpack(cut, "qweight", cut.inputs, cut.columns), _unpack(cut, "qzeros", count, WHOLE)
    return integers(4, codes, scales, zeros, cut.groups("scales", count))


def _unpack(cut: MatrixPart, name: str, length: int, part: slice) -> Tensor:
    needed, within = covering(cut.rows, 4)
    words = cut.words(name, length, -(-cut.outputs // 8), part=(part, needed)).T.contiguous()
    return torch.stack([(words >> 4 * nibble).byte() & 15 for nibble in _NIBBLES], 1).flatten(0, 1)[within]
