"""GPTQ: weights packed along the inputs, zero points along the outputs, and groups that may be scattered."""

from torch import Tensor

from mainstay.engine.loader.safetensors import WHOLE
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.packing import MatrixPart, count_words, covering, integers, unpack
from mainstay.engine.quantization.weight import Codes


def read(cut: MatrixPart, quantization: Quantization) -> Codes:
    # From the shapes, since GPTQModel may give each layer its own.
    (depth, _), (count, _) = cut.sizes("qweight"), cut.sizes("scales")
    if not (bits := next((bits for bits in (4, 8, 3, 2) if count_words(cut.inputs, bits) == depth), 0)):
        raise cut.misshapen("qweight")
    needed, within = covering(cut.columns, bits)
    codes = unpack(cut.words("qweight", depth, cut.outputs, part=(needed, cut.rows)).T, bits)[:, within]
    scales = cut.take("scales", count, cut.outputs, part=(WHOLE, cut.rows)).T
    zeros = _zeros(cut.words("qzeros", count, count_words(cut.outputs, bits)), bits, quantization.zeros_less_one)
    size = quantization.group
    ragged = not cut.has("g_idx") and size and -(-cut.inputs // size) == count
    groups = cut.runs(size) if ragged else cut.groups("scales", count, "g_idx")
    return integers(bits, codes, scales, zeros[:, cut.rows].T, groups)


def _zeros(words: Tensor, bits: int, less_one: bool) -> Tensor:
    """Undoes the first format as GPTQModel writes it: from whole words, so that a zero point of 0 borrows."""
    if not less_one:
        return unpack(words, bits)
    if bits == 3:
        return unpack(words, bits) + 1 & 7
    return unpack(words + 0xFFFFFFFF // ((1 << bits) - 1), bits)
