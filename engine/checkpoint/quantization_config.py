"""Reads a checkpoint's quantization_config, and checks it against --quantize."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from mainstay.engine.checkpoint.footprint import bytes_per_weight
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Group, Quantization

Fields = dict[str, Any]
Positive = Annotated[int, msgspec.Meta(gt=0)]

# Only integer formats have offsets.
_FP8_CHANNELS = Group(scale_bytes=4)
_BITSANDBYTES_GROUP = Group(64, scale_bytes=4)
_MX_BLOCK = (1, 32)
_MX_GROUP = Group(32, scale_bytes=1)
_NVFP4_GROUP = Group(16, scale_bytes=1, row_bytes=4)

# The values of --quantize that quantize a plain checkpoint as it loads.
AT_LOAD = {
    "eetq": Quantization("eetq", bits=8, at_load=True),
    "bitsandbytes": Quantization("bitsandbytes", bits=8, at_load=True),
    "bitsandbytes-nf4": Quantization("bitsandbytes-nf4", bits=4, group=_BITSANDBYTES_GROUP, at_load=True),
    "bitsandbytes-fp4": Quantization("bitsandbytes-fp4", bits=4, group=_BITSANDBYTES_GROUP, at_load=True),
    "fp8": Quantization("fp8", bits=8, group=_FP8_CHANNELS, at_load=True),
}
# The checkpoints that each value of --quantize accepts. In TGI, gptq and marlin name kernels that read AWQ too.
ACCEPTS = {
    "awq": ("awq",),
    "gptq": ("gptq", "awq"),
    "marlin": ("gptq", "awq"),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("fp8", "mxfp8", "compressed-tensors", "modelopt-fp8"),
    "bitsandbytes": ("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"),
    "bitsandbytes-nf4": ("bitsandbytes-nf4",),
    "bitsandbytes-fp4": ("bitsandbytes-fp4",),
}
_TYPICAL_INPUTS = 4096
_OLD_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}
_MODELOPT_FILE = "hf_quant_config.json"
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size", "format": "checkpoint_format"}


def choose(requested: str | None, saved: Quantization | None) -> Quantization | None:
    """Return the quantization to serve, given the value of --quantize and the checkpoint's own."""
    if requested is None or (saved and saved.method in ACCEPTS.get(requested, ())):
        return saved
    flag = f"--quantize (or QUANTIZE or HF_MODEL_QUANTIZE) is {requested}"
    if saved:
        raise StartError(f"{flag}, but the checkpoint is already quantized as {saved.method}: remove the setting")
    if requested not in AT_LOAD:
        raise StartError(
            f"{flag}, but the checkpoint is not quantized: name one that is (`mainstay quantize` makes AWQ), or"
            f" quantize this one as it loads with {', '.join(AT_LOAD)}"
        )
    return AT_LOAD[requested]


def read(folder: Path) -> Quantization | None:
    """Return how a checkpoint is quantized, or refuse a format that is not served."""
    if not (saved := saved_config(folder)):
        return None
    method = str(saved.get("quant_method")).lower()
    if method not in _READERS:
        raise StartError(f"the quantization {method!r} is not supported; {', '.join(_READERS)} are")
    try:
        return _READERS[method](saved)
    except msgspec.ValidationError as error:
        raise StartError(f"the model's quantization_config cannot be read: {error}") from error


def saved_config(folder: Path) -> Fields:
    """Return config.json's quantization_config, merged over an exporter's own file. Nulls are left out."""
    saved = _find_in_config(read_json(folder / "config.json"))
    if not isinstance(saved, dict):
        raise StartError("the model's quantization_config cannot be read: it is not an object")
    for name, method in _OLD_FILES.items():
        if (folder / name).is_file() and saved.get("quant_method", method) == method:
            saved = {"quant_method": method} | read_json(folder / name) | saved
    if _is_modelopt(saved) or not saved:
        saved = _modelopt_config(folder, saved)
    if saved.get("load_in_4bit") or saved.get("load_in_8bit"):
        saved = {"quant_method": "bitsandbytes"} | saved
    return {key: value for key, value in saved.items() if value is not None}


def _is_modelopt(saved: Fields) -> bool:
    if "quant_method" in saved:
        return str(saved["quant_method"]).lower().startswith("modelopt")
    return "quant_algo" in saved or "quantization" in saved


def _modelopt_config(folder: Path, saved: Fields) -> Fields:
    """Merge config.json's fields over those of ModelOpt's own file. Either may have them under `quantization`."""
    own_file = folder / _MODELOPT_FILE
    merged: Fields = {}
    for fields in (read_json(own_file) if own_file.is_file() else {}, saved):
        nested = fields.get("quantization")
        merged |= nested if isinstance(nested, dict) else fields
    return merged and merged | {"quant_method": "modelopt"}


def _find_in_config(config: Fields) -> Any:
    for section in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(section, dict) and section.get(key):
                return section[key]
    return {}


def read_json(file: Path) -> Fields:
    try:
        return msgspec.convert(json.loads(file.read_bytes()), Fields)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartError(f"the model's {file.name} cannot be read: {error}") from error


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        listed = ", ".join(map(str, supported))
        verb = "are" if len(supported) > 1 else "is"
        raise StartError(f"{what} {value!r} is not supported; {listed} {verb}")


class _Grouped(Struct):
    """The fields of AWQ and GPTQ."""

    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    backend: str = ""
    checkpoint_format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"


def _grouped(saved: Fields) -> _Grouped:
    renamed = {new: saved[old] for old, new in _OLD_KEYS.items() if old in saved}
    return msgspec.convert(renamed | saved, _Grouped)


def _awq(saved: Fields) -> Quantization:
    config = _grouped(saved)
    layout = "llm-awq" if config.backend == "llm-awq" else saved.get("version") or saved.get("format") or "gemm"
    _require("the AWQ version", str(layout).lower(), "gemm")
    _require("AWQ's bits of", config.bits, 4)
    _require("AWQ's zero_point of", config.zero_point, True)
    return Quantization("awq", bits=4, group=Group(max(config.group_size, 0)))


def _gptq(saved: Fields) -> Quantization:
    config = _grouped(saved)
    layout = "marlin" if config.is_marlin_format else config.checkpoint_format.lower()
    _require("the GPTQ format", layout, "gptq", "gptq_v2")
    _require("GPTQ's bits of", config.bits, 2, 3, 4, 8)
    _require("GPTQ's pack_dtype", config.pack_dtype.removeprefix("torch."), "int32")
    return Quantization("gptq", config.bits, Group(max(config.group_size, 0)), zeros_less_one=layout == "gptq")


class _Fp8(Struct):
    weight_block_size: tuple[Positive, Positive] | None = None
    activation_scheme: str = "dynamic"  # as transformers assumes


def _fp8(saved: Fields) -> Quantization:
    _require("the FP8 format", saved.get("fmt", "e4m3"), "e4m3", "float8_e4m3fn")
    config = msgspec.convert(saved, _Fp8)
    block = config.weight_block_size
    if block == _MX_BLOCK or saved["quant_method"].lower() == "mxfp8":
        return Quantization("mxfp8", bits=8, group=_MX_GROUP, block=block or _MX_BLOCK)
    group = Group(block[1] if block else 0, scale_bytes=4)
    fp8_activations = config.activation_scheme.lower() in ("dynamic", "static")
    return Quantization("fp8", bits=8, group=group, block=block, fp8_activations=fp8_activations)


def _mxfp4(_: Fields) -> Quantization:
    return Quantization("mxfp4", bits=4, group=_MX_GROUP)


class _ModelOpt(Struct):
    quant_algo: str | None = None
    group_size: Positive | None = None
    quantized_layers: dict[str, "_ModelOpt"] = {}


def _modelopt(saved: Fields) -> Quantization:
    config = msgspec.convert(saved, _ModelOpt)
    if config.quant_algo is None:  # only the KV cache was quantized
        return Quantization("modelopt-fp8", bits=8, layer_share=0)
    is_mixed = config.quant_algo.upper() == "MIXED_PRECISION" and config.quantized_layers
    formats = [_modelopt_format(layer) for layer in (config.quantized_layers.values() if is_mixed else [config])]
    blocks = [each.block for each in formats]
    costliest = _costliest([(each.bits, each.group) for each in formats])
    methods = {each.method for each in formats}
    method = methods.pop() if len(methods) == 1 else "modelopt-mixed"
    fp8_activations = _all_of_some([each.fp8_activations for each in formats if each.bits == 8])
    return Quantization(method, *costliest, block=_only_block("ModelOpt", blocks), fp8_activations=fp8_activations)


def _modelopt_format(config: _ModelOpt) -> Quantization:
    side = config.group_size or 128
    nvfp4 = Quantization("modelopt-nvfp4", bits=4, group=_NVFP4_GROUP)
    fp8 = Quantization("modelopt-fp8", bits=8, group=_FP8_CHANNELS, fp8_activations=True)
    formats = {
        "NVFP4": nvfp4,
        "W4A16_NVFP4": nvfp4,
        "FP8": fp8,
        "FP8_PER_CHANNEL_PER_TOKEN": fp8,
        "FP8_PB_WO": Quantization("modelopt-fp8", bits=8, group=Group(side, scale_bytes=4), block=(side, side)),
        "MXFP8": Quantization("modelopt-fp8", bits=8, group=_MX_GROUP),
    }
    algorithm = str(config.quant_algo).upper()
    _require("ModelOpt's quant_algo", algorithm, *formats)
    if formats[algorithm] is nvfp4:
        _require("NVFP4's group_size of", config.group_size or _NVFP4_GROUP.size, _NVFP4_GROUP.size)
    return formats[algorithm]


def _costliest(formats: list[tuple[float, Group]]) -> tuple[float, Group]:
    """Return the bits and the group that take the most memory. Where layers differ, it is reckoned for those."""
    return max(formats, key=lambda each: bytes_per_weight(each[0], each[1], _TYPICAL_INPUTS))


def _all_of_some(answers: list[bool]) -> bool:
    return bool(answers) and all(answers)


def _only_block(method: str, blocks: list[tuple[int, int] | None]) -> tuple[int, int] | None:
    sizes = set(filter(None, blocks))
    if len(sizes) > 1:
        raise StartError(f"{method} with several block sizes is not supported; with one, it is")
    return next(iter(sizes), None)


def _bitsandbytes(saved: Fields) -> Quantization:
    if not (saved.get("load_in_4bit") or saved.get("_load_in_4bit")):
        return Quantization("bitsandbytes", bits=8)
    quant_type = saved.get("bnb_4bit_quant_type", "fp4")
    _require("the bnb_4bit_quant_type", quant_type, "nf4", "fp4")
    return Quantization(f"bitsandbytes-{quant_type}", bits=4, group=_BITSANDBYTES_GROUP)


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | None = None


class _Activations(Struct):
    num_bits: int = 8
    type: str = "int"


class _Scheme(Struct):
    weights: _Weights | None = None
    input_activations: _Activations | None = None
    format: str | None = None


class _Compressed(Struct):
    config_groups: dict[str, _Scheme] = {}
    format: str = "dense"
    sparsity_config: Fields = {}
    transform_config: Fields = {}


def _compressed_tensors(saved: Fields) -> Quantization:
    config = msgspec.convert(saved, _Compressed)
    _require("the sparsity format", config.sparsity_config.get("format", "dense"), "dense")
    if config.transform_config:
        raise StartError(
            "compressed-tensors with a transform_config (rotated weights) is not supported; without, it is"
        )
    schemes = [
        (scheme.format or config.format, scheme.weights) for scheme in config.config_groups.values() if scheme.weights
    ]
    if not schemes:  # only the KV cache was quantized
        return Quantization("compressed-tensors", bits=8, layer_share=0)
    costliest = _costliest([_compressed_format(layout, weights) for layout, weights in schemes])
    block = _only_block("compressed-tensors", [weights.block_structure for _, weights in schemes])
    of_fp8_weights = [each.input_activations for each in config.config_groups.values() if _is_fp8(each.weights)]
    fp8_activations = _all_of_some([_is_fp8(activations) for activations in of_fp8_weights])
    return Quantization("compressed-tensors", *costliest, block=block, fp8_activations=fp8_activations)


def _is_fp8(numbers: _Weights | _Activations | None) -> bool:
    return numbers is not None and (numbers.type, numbers.num_bits) == ("float", 8)


def _compressed_format(layout: str, weights: _Weights) -> tuple[float, Group]:
    """Return the bits and the group of one scheme in memory, or refuse it."""
    fixed = {
        "nvfp4-pack-quantized": (4, _NVFP4_GROUP),
        "mxfp4-pack-quantized": (4, _MX_GROUP),
        "mxfp8-quantized": (8, _MX_GROUP),
    }
    others = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    _require("the compressed-tensors format", layout, *others, *fixed)
    number_type = f"{weights.type}{weights.num_bits}"
    if layout in fixed:
        bits, group = fixed[layout]
        _require(f"in {layout}, the type", number_type, f"float{bits}")
        _require(f"in {layout}, the group_size", weights.group_size, group.size)
        return bits, group
    _require("the compressed-tensors type", number_type, "int4", "int8", "float8")
    _require("the compressed-tensors strategy", weights.strategy or "group", "tensor", "channel", "group", "block")
    size = weights.block_structure[1] if weights.block_structure else max(weights.group_size or 0, 0)
    bits = weights.num_bits if layout == "pack-quantized" else 8
    return bits, Group(size, scale_bytes=4 if weights.type == "float" else 8)


_READERS: dict[str, Callable[[Fields], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
}
