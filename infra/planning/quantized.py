"""Which quantized checkpoints the server takes, and what they need in memory. Tests hold the two equal."""

from collections.abc import Mapping
from math import gcd
from typing import Any, NamedTuple

import msgspec

from infra.planning import variables
from infra.planning.variables import Environment
from infra.problem import Problem

Fields = dict[str, Any]


class Form(NamedTuple):
    method: str
    bits: int
    group: int = 0  # inputs that share a scale; 0 is all of them

    def bytes_per_weight(self, inputs: int) -> float:
        run = gcd(256, self.group, inputs)
        return self.bits / 8 + 8 / (run if run >= 16 else 32)


AT_LOAD = {
    "eetq": Form("eetq", 8),
    "bitsandbytes": Form("bitsandbytes", 8),
    "bitsandbytes-nf4": Form("bitsandbytes-nf4", 4, 64),
    "bitsandbytes-fp4": Form("bitsandbytes-fp4", 4, 64),
    "fp8": Form("fp8", 8),
}
ACCEPTS = {
    "awq": ("awq",),
    "gptq": ("gptq", "awq"),
    "marlin": ("gptq", "awq"),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("fp8", "compressed-tensors"),
    "bitsandbytes": ("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"),
    "bitsandbytes-nf4": ("bitsandbytes-nf4",),
    "bitsandbytes-fp4": ("bitsandbytes-fp4",),
}
OLD_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}
_METHODS = ("awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "bitsandbytes")
_COMPRESSED = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Scheme(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    quant_method: str = "bitsandbytes"  # whose oldest exports name none
    bits: int = 4
    group_size: int = 128
    version: str = ""
    format: str = ""
    checkpoint_format: str = ""
    is_marlin_format: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    weight_block_size: tuple[int, int] = (0, 0)
    config_groups: dict[str, _Scheme] = {}
    sparsity_config: Fields = {}
    transform_config: Fields = {}


def read(config: Fields, old_files: Mapping[str, bytes], model: str) -> Form | None:
    saved = msgspec.convert(config.get("quantization_config") or config.get("compression_config") or {}, Fields)
    for name, text in old_files.items():
        if saved.get("quant_method", OLD_FILES[name]) == OLD_FILES[name]:
            saved = {"quant_method": OLD_FILES[name]} | msgspec.json.decode(text, type=Fields) | saved
    if not saved:
        return None
    saved = {"bits": saved.get("w_bit"), "group_size": saved.get("q_group_size")} | saved
    found = msgspec.convert({key: value for key, value in saved.items() if value is not None}, _Config)

    def require(what: str, given: object, *supported: object) -> None:
        if given not in supported:
            raise Problem(f"{model} has {what} {given!r}, and Mainstay serves only {', '.join(map(str, supported))}")

    require("the quantization", method := found.quant_method.lower(), *_METHODS)
    if method == "awq":
        require("the AWQ version", (found.version or found.format or "gemm").lower(), "gemm")
        require("AWQ bits of", found.bits, 4)
        return Form(method, 4, max(found.group_size, 0))
    if method == "gptq":
        layout = "marlin" if found.is_marlin_format else found.checkpoint_format or found.format or "gptq"
        require("the GPTQ format", layout.lower(), "gptq", "gptq_v2")
        require("GPTQ bits of", found.bits, 2, 3, 4, 8)
        return Form(method, max(found.bits, 4), max(found.group_size, 0))
    if method == "bitsandbytes":
        return Form(f"{method}-{found.bnb_4bit_quant_type}", 4, 64) if found.load_in_4bit else Form(method, 8)
    if method != "compressed-tensors":
        return Form("fp8", 8, found.weight_block_size[1])
    require("the sparsity format", found.sparsity_config.get("format", "dense"), "dense")
    if found.transform_config:
        raise Problem(f"{model} has a transform_config (rotated weights), which Mainstay does not serve")
    bits, group = 0, 0
    for each in found.config_groups.values():
        if weights := each.weights:
            require("the compressed-tensors format", layout := each.format or found.format, *_COMPRESSED)
            require("the compressed-tensors type", f"{weights.type}{weights.num_bits}", "int4", "int8", "float8")
            bits = max(bits, weights.num_bits if layout == "pack-quantized" else 8)
            group = gcd(group, max(weights.group_size or 0, 0), (weights.block_structure or (0, 0))[1])
    return Form(method, bits or 16, group)


def asked(environment: Environment) -> str:
    value = variables.text(environment, *variables.QUANTIZE).lower().replace("_", "-")
    if value and value not in (known := ACCEPTS | AT_LOAD):
        name = variables.given(environment, *variables.QUANTIZE)
        raise Problem(f"{name} must be one of {', '.join(known)}. Given: {value!r}")
    return value


def served(saved: Form | None, environment: Environment) -> Form | None:
    value, name = asked(environment), variables.given(environment, *variables.QUANTIZE)
    if not value or (saved and saved.method in ACCEPTS.get(value, ())):
        return saved
    if saved or value not in AT_LOAD:
        state = f"already quantized as {saved.method}" if saved else "not quantized"
        raise Problem(f"{name} is {value}, but the model is {state}: pass --unset {name}")
    return AT_LOAD[value]
