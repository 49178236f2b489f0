"""Finds a checkpoint's quantized matrices from its tensors' names, dtypes and shapes alone, without torch.

Formats are mixed within a checkpoint, and a config's lists of quantized modules are unreliable.
"""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from mainstay.engine.protocol.model_config import Quantization

# Each tensor's dtype, as safetensors names it, and its shape.
Headers = Mapping[str, tuple[str, Sequence[int]]]

# Activations and the KV cache are never rounded here, so their scales have no use.
ACTIVATION_SCALE = re.compile(
    r"\.((input|output|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub|input_global_scale|(\w+_)?activation_scale)$"
)


class Format(Enum):
    """A way in which one matrix, or a stack of experts' matrices, is saved."""

    AWQ = auto()
    GPTQ = auto()
    PACKED_INTEGERS = auto()  # compressed-tensors' 4 or 8 bits, in int32 words
    BYTES = auto()  # int8 or FP8
    FP4 = auto()  # NVFP4, or compressed-tensors' MXFP4
    FP4_BLOCKS = auto()  # gpt-oss's MXFP4
    BITSANDBYTES_4 = auto()
    BITSANDBYTES_8 = auto()


# The tensors that each format may have, for a matrix that would be called `weight` if it were plain. One that its
# format has no use for is not counted as part of a matrix, so the checkpoint is refused.
_PARTS = {
    Format.AWQ: ("qweight", "qzeros", "scales"),
    Format.GPTQ: ("qweight", "qzeros", "scales", "g_idx"),
    Format.PACKED_INTEGERS: ("weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx"),
    Format.BYTES: ("weight", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"),
    Format.FP4: ("weight", "weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale"),
    Format.FP4_BLOCKS: ("weight_blocks", "weight_scales"),
    Format.BITSANDBYTES_4: (
        *("weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"),
        *("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"),
    ),
    Format.BITSANDBYTES_8: ("weight", "SCB", "weight_format"),
}
_MARK_OF_A_MODULE = re.compile(r"(.+)\.(qweight|SCB|weight(_packed|_scale|_scale_inv|\.absmax))")
_MARK_OF_A_STACK = re.compile(r"(.+)_(scale|scale_inv|blocks)")


def part_name(matrix: str, part: str) -> str:
    """Return the name of one of a matrix's tensors. A stack's are named after it, as a module's are after `weight`."""
    if part.startswith("weight"):
        return matrix + part.removeprefix("weight")
    return f"{matrix.rpartition('.')[0]}.{part}"


class SavedMatrix(NamedTuple):
    """A quantized matrix, or a stack of them."""

    format: Format
    tensors: dict[str, str]  # the name of each part that it has


def find(headers: Headers, quantization: Quantization) -> dict[str, SavedMatrix]:
    """Return the quantized matrices, each under the name that it would have if it were plain."""
    found = {}
    for name in dict.fromkeys(filter(None, (_marked_matrix(name, headers) for name in headers))):
        saved_format = _format_of(name, headers, quantization)
        tensors = {part: saved for part in _PARTS[saved_format] if (saved := part_name(name, part)) in headers}
        found[name] = SavedMatrix(saved_format, tensors)
    return found


def plain_names(headers: Headers, matrices: Mapping[str, SavedMatrix]) -> list[str]:
    """Return the names of the tensors that are neither part of a quantized matrix nor an activation's scale."""
    parts = {name for matrix in matrices.values() for name in matrix.tensors.values()}
    return [name for name in headers if name not in parts and not ACTIVATION_SCALE.search(name)]


def _marked_matrix(name: str, headers: Headers) -> str | None:
    """Return the matrix that this tensor shows to be quantized, if any."""
    if match := _MARK_OF_A_MODULE.fullmatch(name):
        return f"{match[1]}.weight"
    if match := _MARK_OF_A_STACK.fullmatch(name):  # a model's own parameter may be named so too
        dtype, shape = headers.get(name if match[2] == "blocks" else match[1], ("", ()))
        if len(shape) >= 3 and dtype in ("U8", "I8", "F8_E4M3"):
            return match[1]
    return None


def _format_of(matrix: str, headers: Headers, quantization: Quantization) -> Format:
    def dtype(part: str) -> str | None:
        header = headers.get(part_name(matrix, part))
        return header[0] if header else None

    if dtype("qweight"):
        return Format.AWQ if quantization.method == "awq" else Format.GPTQ
    if dtype("weight_packed"):
        return Format.FP4 if dtype("weight_packed") == "U8" else Format.PACKED_INTEGERS
    if dtype("weight_blocks"):
        return Format.FP4_BLOCKS
    if dtype("weight_scale") or dtype("weight_scale_inv"):
        return Format.FP4 if dtype("weight") == "U8" else Format.BYTES
    return Format.BITSANDBYTES_4 if dtype("weight.absmax") else Format.BITSANDBYTES_8
