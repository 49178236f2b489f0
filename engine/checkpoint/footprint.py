"""What quantized weights take in memory, worked out without torch."""

from math import gcd, prod

from mainstay.engine.protocol.model_config import GgufLayout, GgufTensor, Quantization

# The fewest inputs that may share a scale in memory: a tensor core's depth.
LEAST_GROUP = 16
SCATTERED_GROUP = 32
MOST_GROUP = 256

# The GGUF types that keep their codes: the bits of one in memory, and the inputs that share a scale.
GGUF_CODES = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS"), (4, 32)),
    **dict.fromkeys(("Q2_K", "Q3_K"), (4, 16)),
    **dict.fromkeys(("Q5_0", "Q5_1", "Q5_K", "Q8_0"), (8, 32)),
    "Q6_K": (8, 16),
}


def bytes_per_weight(bits: float, group: int, inputs: int) -> float:
    """Return a weight's bytes, with its group's float32 scale and offset. A `group` of 0 is all the inputs."""
    run = gcd(MOST_GROUP, group, inputs)
    return bits / 8 + 8 / (run if run >= LEAST_GROUP else SCATTERED_GROUP)


def of_gguf(layout: GgufLayout) -> Quantization:
    """Sum up a GGUF model. Its tensors differ in type, so `bits` is what would give their total in groups of 32."""
    tensors, group = layout.tensors, 32
    tables = [tensors["token_embd.weight"], tensors.get("output.weight", tensors["token_embd.weight"])]
    layers = [each for name, each in tensors.items() if name.startswith("blk.") and len(each.shape) == 2]

    def weights(among: list[GgufTensor]) -> int:
        return sum(prod(each.shape) for each in among)

    def kept(among: list[GgufTensor]) -> list[GgufTensor]:
        return [each for each in among if each.type in GGUF_CODES]

    def size(tensor: GgufTensor) -> float:
        return prod(tensor.shape) * bytes_per_weight(*GGUF_CODES[tensor.type], tensor.shape[-1])

    mean = sum(map(size, kept(layers + tables))) / max(weights(kept(layers + tables)), 1)
    layer_share, table_share = (weights(kept(each)) / max(weights(each), 1) for each in (layers, tables))
    bits = max(8 * (mean - bytes_per_weight(0, group, group)), 0)
    return Quantization("gguf", bits, group, layer_share=layer_share, table_share=table_share)
