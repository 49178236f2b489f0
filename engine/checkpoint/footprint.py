"""What quantized weights take in memory, worked out without torch."""

from collections.abc import Iterable
from math import gcd, prod

from mainstay.engine.protocol.model_config import GgufLayout, GgufTensor, Quantization

# How many inputs share a scale in memory.
MIN_GROUP = 16  # a tensor core's depth
MAX_GROUP = 256
PADDED_GROUP = 32  # where a checkpoint's groups do not divide into runs of MIN_GROUP, and so are padded

# The GGUF types that stay quantized in memory, with the bits of a code there and the size of a group.
GGUF_CODES = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS"), (4, 32)),
    **dict.fromkeys(("Q2_K", "Q3_K"), (4, 16)),
    **dict.fromkeys(("Q5_0", "Q5_1", "Q5_K", "Q8_0"), (8, 32)),
    "Q6_K": (8, 16),
}


def bytes_per_weight(bits: float, group: int, inputs: int) -> float:
    """Return a weight's bytes, with its group's float32 scale and offset. A `group` of 0 is all the inputs."""
    group = gcd(MAX_GROUP, group, inputs)
    if group < MIN_GROUP:
        group = PADDED_GROUP
    return bits / 8 + 8 / group


def of_gguf(layout: GgufLayout) -> Quantization:
    """Summarize a GGUF model's quantization.

    Its tensors differ in type, so `bits` is the mean that would give their total size in groups of 32.
    """
    group = 32
    embedding = layout.tensors["token_embd.weight"]
    tables = [embedding, layout.tensors.get("output.weight", embedding)]
    layers = [tensor for name, tensor in layout.tensors.items() if name.startswith("blk.") and len(tensor.shape) == 2]

    quantized = [tensor for tensor in layers + tables if tensor.type in GGUF_CODES]
    mean_bytes = sum(map(_size_bytes, quantized)) / max(_count_weights(quantized), 1)
    scale_bytes = bytes_per_weight(bits=0, group=group, inputs=group)
    bits = max(8 * (mean_bytes - scale_bytes), 0)
    return Quantization("gguf", bits, group, layer_share=_quantized_share(layers), table_share=_quantized_share(tables))


def _count_weights(tensors: Iterable[GgufTensor]) -> int:
    return sum(prod(tensor.shape) for tensor in tensors)


def _size_bytes(tensor: GgufTensor) -> float:
    bits, group = GGUF_CODES[tensor.type]
    return prod(tensor.shape) * bytes_per_weight(bits, group, inputs=tensor.shape[-1])


def _quantized_share(tensors: list[GgufTensor]) -> float:
    quantized = _count_weights(tensor for tensor in tensors if tensor.type in GGUF_CODES)
    return quantized / max(_count_weights(tensors), 1)
