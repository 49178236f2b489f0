"""Has each format's own library quantize a tiny model. Each writer returns what that library unpacks again."""

import json
from functools import partial
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from bench.rounding import layer_matrices, round_to_nearest
from mainstay.engine.loader.readers import open_files
from mainstay.engine.protocol.model_config import Quantization
from tests.engine.checkpoints import save_tiny
from tests.engine.loader.test_checkpoints import edit_config
from tests.engine.models.test_families import TINY
from tests.engine.quantization import make_gptq


def opened(folder, **how):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **how)


def awq_weights(tensors, name):
    from awq.utils.packing_utils import dequantize_gemm

    packed, zeros, scales = (tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales"))
    return dequantize_gemm(packed, zeros, scales.float(), 4, len(packed) // len(scales)).T


def awq(plain, out, group=32):
    net = opened(plain)
    round_to_nearest(net, group)
    net.save_pretrained(out)
    edit_config(out, quantization_config={"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"})
    tensors, modules = net.state_dict(), layer_matrices(net)
    biases = {f"{name}.bias": each.bias.float() for name, each in modules.items() if each.bias is not None}
    return biases | {f"{name}.weight": awq_weights(tensors, name) for name in modules}


def gptq(plain, out, variant):
    """Only the first layer is quantized. Our reading counts as GPTQModel's once it has that library's digest."""
    (config, names), saved, net = make_gptq.VARIANTS[variant], load_file(make_gptq.FILE), opened(plain)
    form = Quantization("gptq", 4, zeros_less_one=config["checkpoint_format"] == "gptq")
    source, fused = open_files([str(make_gptq.FILE)], form), {"qkv_proj": "qkv", "gate_up_proj": ("gate", "up")}
    unpacked = {name: source.matrix(f"{variant}.{name}", *make_gptq.SHAPES[name]).dequantize() for name in names}
    assert all(make_gptq.digest(each).equal(saved[f"{variant}.{name}.digest"]) for name, each in unpacked.items())
    weights = {}
    for name, module in layer_matrices(net).items():
        own = name.rpartition(".")[2]
        parts = [f"{each}_proj" for each in fused[own]] if own in fused else [own]
        if ".layers.0." in name and set(parts) <= set(names):
            del module.weight
            for key in ("qweight", "qzeros", "scales"):
                module.register_buffer(key, torch.cat([saved[f"{variant}.{part}.{key}"] for part in parts], 1))
            module.register_buffer("g_idx", saved[f"{variant}.{parts[0]}.g_idx"].clone())
            weights[f"{name}.weight"] = torch.cat([unpacked[part] for part in parts])
    net.save_pretrained(out)
    edit_config(out, quantization_config={"quant_method": "gptq", **config})
    return weights


def compressed(plain, out, activations=None, **scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    net = opened(plain)
    group = {"targets": ["Linear"], "weights": scheme, "input_activations": activations}
    apply_quantization_config(
        net, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head", "re:.*vision.*"])
    )
    for module in layer_matrices(net).values():
        rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
        height, width = scheme.get("block_structure") or (len(module.weight) // rows, module.in_features // columns)
        padding = (0, columns * width - module.in_features, 0, rows * height - len(module.weight))
        tiles = torch.nn.functional.pad(module.weight.data, padding).view(rows, height, columns, width)
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), module.quantization_scheme.weights)
        module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(net)
    compressor.compress_model(net)
    net.save_pretrained(out)
    compressor.update_config(out)
    compressor.decompress_model(net)
    return {f"{name}.weight": module.weight.data for name, module in layer_matrices(net).items()}


def microscaled(plain, out, scheme, modelopt=False):
    """compressed-tensors quantizes, and its float32 dequantizer is the reference: its model's own rounds to 16 bits."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    net, weights, preset = opened(plain), {}, preset_name_to_scheme(scheme, ["Linear"])
    layout = {"NVFP4A16": "nvfp4-pack-quantized", "MXFP4A16": "mxfp4-pack-quantized", "MXFP8A16": "mxfp8-quantized"}[
        scheme
    ]
    for name, module in layer_matrices(net).items():
        weight, groups = module.weight.data, module.weight.data.unflatten(1, (-1, preset.weights.group_size))
        overall = generate_gparam(weight.min(), weight.max()) if scheme == "NVFP4A16" else None
        scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), preset.weights, overall)
        tensors = {"weight": weight, "weight_scale": scales} | (
            {} if overall is None else {"weight_global_scale": overall}
        )
        tensors = BaseCompressor.get_value_from_registry(layout).compress(tensors, preset)
        packed, scales = tensors.get("weight_packed"), tensors["weight_scale"]
        levels = tensors["weight"] if packed is None else unpack_fp4_from_uint8(packed, *weight.shape)
        scales = decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales
        weights[f"{name}.weight"] = dequantize(
            levels.float(), scales.float(), None, preset.weights, global_scale=overall
        )
        if modelopt:  # the reverse of what that library's converter from ModelOpt does
            tensors = {"weight": packed, "weight_scale": tensors["weight_scale"], "weight_scale_2": 1 / overall[0]}
        del module.weight
        for key, tensor in (tensors | {"input_scale" if modelopt else "input_global_scale": torch.ones(())}).items():
            module.register_buffer(key, tensor)
    net.save_pretrained(out)
    if modelopt:
        config = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16, "exclude_modules": ["lm_head"]}
        (out / "hf_quant_config.json").write_text(
            json.dumps({"producer": {"name": "modelopt"}, "quantization": config})
        )
    else:
        config = {"format": layout, "config_groups": {"all": preset.model_dump(mode="json")}}
        edit_config(out, quantization_config={"quant_method": "compressed-tensors", **config})
    return weights


def fp8(plain, out, block=(32, 32), **config):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    net, weights = opened(plain), {}
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block, **config))
    for name, module in layer_matrices(net).items():
        values, scales = Fp8Quantize(owner).convert({f"{name}.weight": module.weight.data}).values()
        del module.weight
        module.register_buffer("weight", values)
        module.register_buffer("weight_scale_inv", scales)
        weights[f"{name}.weight"] = Fp8Dequantize(owner)._dequantize_one(values, scales, torch.float32)
    net.save_pretrained(out)
    edit_config(out, quantization_config=owner.quantization_config.to_dict())
    return weights


def bitsandbytes(plain, out, **config):
    from bitsandbytes import functional

    net = opened(plain, quantization_config=BitsAndBytesConfig(**config), device_map="cpu")
    net.save_pretrained(out)

    def unpack(weight):
        if weight.dtype == torch.int8:
            return functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        # As one row: its operator for CPUs goes wrong where blocks straddle rows.
        shape, weight.quant_state.shape = weight.quant_state.shape, torch.Size([1, weight.quant_state.shape.numel()])
        return functional.dequantize_4bit(weight.data, weight.quant_state).view(shape)

    return {f"{name}.weight": unpack(module.weight) for name, module in layer_matrices(net).items()}


_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
_FLOAT = {"num_bits": 8, "type": "float"}
_TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
WRITERS = {
    "awq": awq,
    "awq-64": partial(awq, group=64),  # which two ranks must divide
    **{variant: partial(gptq, variant=variant) for variant in make_gptq.VARIANTS},
    "w4a16": partial(compressed, **_INT4),
    "w4a16-asymmetric": partial(compressed, **_INT4, symmetric=False),
    "w4a16-channels": partial(compressed, num_bits=4, strategy="channel", symmetric=False),
    "w8a16": partial(compressed, num_bits=8, strategy="channel"),
    "w8a8": partial(compressed, activations=_TOKENS, num_bits=8, strategy="channel"),
    "w8a8-asymmetric": partial(compressed, activations=_TOKENS, num_bits=8, strategy="channel", symmetric=False),
    "fp8-channels": partial(compressed, activations=_TOKENS | _FLOAT, **_FLOAT, strategy="channel"),
    "fp8-static": partial(compressed, activations=_FLOAT | {"strategy": "tensor"}, **_FLOAT, strategy="tensor"),
    "fp8-ragged-blocks": partial(compressed, **_FLOAT, strategy="block", block_structure=[128, 128]),
    "fp8": fp8,
    "fp8-exponents": partial(fp8, block=(1, 32), scale_fmt="ue8m0"),
    "mxfp8": partial(microscaled, scheme="MXFP8A16"),
    "mxfp4": partial(microscaled, scheme="MXFP4A16"),
    "nvfp4": partial(microscaled, scheme="NVFP4A16"),
    "modelopt-nvfp4": partial(microscaled, scheme="NVFP4A16", modelopt=True),
    "nf4": partial(bitsandbytes, **_NF4),
    "nf4-double": partial(bitsandbytes, **_NF4, bnb_4bit_use_double_quant=True),
    "nf4-stored-as-floats": partial(bitsandbytes, **_NF4, bnb_4bit_quant_storage=torch.float32),
    "fp4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "llm-int8": partial(bitsandbytes, load_in_8bit=True),
}


def replace_weights(folder, weights):
    net = opened(folder)
    with torch.no_grad():
        for name, weight in weights.items():
            net.get_parameter(name).data = weight.float().clone(memory_format=torch.contiguous_format)
    net.save_pretrained(folder)


def save_plain(folder, family="llama", **changes):
    sizes = {"intermediate_size": 192} | ({"head_dim": 16} if "head_dim" in TINY[family] else {})
    return save_tiny(folder, family=family, **TINY[family] | sizes | changes)


def save_pair(folder, writer, family="llama", **changes):
    """A quantized checkpoint, and a plain one of the weights that it stands for."""
    plain, out = save_plain(folder / "plain", family, **changes), folder / "quantized"
    replace_weights(plain, WRITERS[writer](plain, out))
    return out, plain


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
