"""What weights take in memory, worked out without torch."""

import re
from collections.abc import Iterable
from math import gcd, prod

from msgspec import structs

from mainstay.engine.checkpoint import saved_matrices
from mainstay.engine.checkpoint.saved_matrices import Headers
from mainstay.engine.checkpoint.saved_sizes import Sizes, sizes_of
from mainstay.engine.protocol.model_config import GgufLayout, GgufTensor, Group, ModelConfig, Quantization

# How many inputs share a scale in memory.
MIN_GROUP = 16  # a tensor core's depth
MAX_GROUP = 256
PADDED_GROUP = 32  # where a checkpoint's groups do not divide into runs of MIN_GROUP, and so are padded

# The GGUF types that stay quantized, with the bits that a weight takes in memory, its scales included.
GGUF_BITS = {
    "Q4_0": 4.5,
    "Q4_1": 5,
    "Q5_0": 5.5,
    "Q5_1": 6,
    "Q8_0": 8.5,
    "Q2_K": 2.625,
    "Q3_K": 3.5625,
    "Q4_K": 4.625,
    "Q5_K": 5.625,
    "Q6_K": 6.5625,
    "IQ4_NL": 4.5,
    "IQ4_XS": 4.3125,
    "MXFP4": 4.25,
    "TQ1_0": 2.0625,
    "TQ2_0": 2.0625,
    "IQ1_S": 2.6875,
    "IQ1_M": 2.9375,
    "IQ2_XXS": 2.3125,
    "IQ2_XS": 2.6875,
    "IQ2_S": 2.8125,
    "IQ3_XXS": 3.3125,
    "IQ3_S": 3.5625,
}

# The modules that look up or score tokens, and the others that --quantize leaves alone.
_TABLE = re.compile(r"(^|\.)(\w*embed\w*|wte|wpe|lm_head|output)\.weight$")
_KEPT_PLAIN = re.compile(r"\.(router(\.\w+)?|gate|shared_expert_gate|kv_b_proj|\w*conv\w*)\.weight$|bias$")
_NATIVE_MATRIX = re.compile(r"(language_model\.)?model(\.language_model)?\.layers\.\d+\.\w+\.\w+_proj\.weight")


def bytes_per_weight(bits: float, group: Group, inputs: int) -> float:
    """Return a weight's bytes, with its share of the scales, in a matrix with this many inputs."""
    size = gcd(MAX_GROUP, group.size, inputs)
    if size < MIN_GROUP:
        size = PADDED_GROUP
    return bits / 8 + group.scale_bytes / size + group.row_bytes / max(inputs, 1)


def tensor_bytes(headers: Headers, quantization: Quantization | None, value_bytes: int) -> dict[str, int]:
    """Return what each tensor of a safetensors checkpoint takes in memory, where a plain value takes `value_bytes`.

    A quantized matrix is listed once, under the name that it would have if it were plain. Under --quantize, the
    matrices that stay plain are told by their names: embeddings, the head, routers, convolutions and `kv_b_proj`.
    """
    plain, quantized = _split(headers, quantization)
    sizes = {name: prod(headers[name][1]) * value_bytes for name in plain}
    for name, (shape, bits, group) in quantized.items():
        sizes[name] = round(prod(shape) * bytes_per_weight(bits, group, shape[-1]))
    return sizes


def with_layer_share(quantization: Quantization | None, headers: Headers, config: ModelConfig) -> Quantization | None:
    """Return `quantization` with the share of a native model's layers' weights that really is quantized."""
    if not quantization or quantization.at_load or not config.is_native:
        return quantization
    plain_names = saved_matrices.plain_names(headers, saved_matrices.find(headers, quantization))
    plain_weights = sum(prod(headers[name][1]) for name in plain_names if _NATIVE_MATRIX.fullmatch(name))
    all_weights = config.layers * config.layer_weights
    return structs.replace(quantization, layer_share=max(1 - plain_weights / all_weights, 0))


def _split(headers: Headers, quantization: Quantization | None) -> tuple[list[str], dict[str, Sizes]]:
    """Return the names of the tensors that will be plain in memory, and the sizes of those that will not."""
    if not quantization:
        return list(headers), {}
    if quantization.at_load:
        quantized = {
            name: Sizes(list(shape), int(quantization.bits), quantization.group)
            for name, (_, shape) in headers.items()
            if _is_layer_matrix(name, headers) and not _KEPT_PLAIN.search(name)
        }
        return [name for name in headers if name not in quantized], quantized
    matrices = saved_matrices.find(headers, quantization)
    quantized = {name: sizes_of(name, matrix, headers, quantization) for name, matrix in matrices.items()}
    return saved_matrices.plain_names(headers, matrices), quantized


def _is_layer_matrix(name: str, headers: Headers) -> bool:
    _, shape = headers[name]
    is_matrix = len(shape) == 2 and name.endswith(".weight")
    is_stack = len(shape) == 3 and min(shape) > 1
    return (is_matrix or is_stack) and not _TABLE.search(name)


def of_gguf(layout: GgufLayout) -> Quantization:
    """Summarize a GGUF model's quantization. Its tensors differ in type, so `bits` is their mean, scales included."""
    embedding = layout.tensors["token_embd.weight"]
    tables = [embedding, layout.tensors.get("output.weight", embedding)]
    layers = [tensor for name, tensor in layout.tensors.items() if name.startswith("blk.") and len(tensor.shape) == 2]

    quantized = [tensor for tensor in layers + tables if tensor.type in GGUF_BITS]
    all_bits = sum(prod(tensor.shape) * GGUF_BITS[tensor.type] for tensor in quantized)
    return Quantization(
        "gguf",
        bits=all_bits / max(_count_weights(quantized), 1),
        group=Group(scale_bytes=0),
        layer_share=_quantized_share(layers),
        table_share=_quantized_share(tables),
    )


def _count_weights(tensors: Iterable[GgufTensor]) -> int:
    return sum(prod(tensor.shape) for tensor in tensors)


def _quantized_share(tensors: list[GgufTensor]) -> float:
    quantized = _count_weights(tensor for tensor in tensors if tensor.type in GGUF_BITS)
    return quantized / max(_count_weights(tensors), 1)
