"""What is made of a quantization_config and of --quantize."""

import json

import pytest

from mainstay.container.config import values
from mainstay.engine.checkpoint import quantization_config
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization import online
from tests.infra.cloud import LLAMA_8B, LLAMA_70B
from tests.infra.planning.test_fit import verdict_on

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "modules_to_not_convert": None}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": -1}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8"}},
}


def compressed(layout="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int", "group_size": 128} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "sparsity_config": None}


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(LLAMA_8B | {"quantization_config": config}))
    return folder


def test_the_lists_of_methods_agree():
    assert set(quantization_config.AT_LOAD) == set(online.METHODS)
    assert all(values.quantization(each) == each for each in quantization_config.ACCEPTS | quantization_config.AT_LOAD)


@pytest.mark.parametrize(
    ("config", "flag", "form"),
    [
        (None, "eetq", ("eetq", 8, 0)),
        (None, "bitsandbytes-fp4", ("bitsandbytes-fp4", 4, 64)),
        *((AWQ, flag, ("awq", 4, 128)) for flag in (None, "awq", "gptq", "marlin")),
        ({"quant_method": "awq", "format": "gemm"}, None, ("awq", 4, 128)),
        (GPTQ, "marlin", ("gptq", 4, 0)),
        (GPTQ | {"format": "gptq_v2", "bits": 8}, "gptq", ("gptq", 8, 0)),
        (NF4, "bitsandbytes", ("bitsandbytes-nf4", 4, 64)),
        ({"load_in_8bit": True}, None, ("bitsandbytes", 8, 0)),
        ({"quant_method": "fbgemm_fp8"}, "fp8", ("fp8", 8, 0)),
        ({"quant_method": "mxfp4"}, None, ("mxfp4", 4, 32)),
        ({"quant_method": "mxfp8"}, "fp8", ("mxfp8", 8, 32)),
        (MODELOPT, None, ("modelopt-nvfp4", 4, 16)),
        ({"quantization": {"quant_algo": "fp8_pb_wo"}}, "fp8", ("modelopt-fp8", 8, 128)),
        (MIXED, None, ("modelopt-mixed", 8, 0)),
        (compressed(), "compressed-tensors", ("compressed-tensors", 4, 128)),
        (compressed("float-quantized", num_bits=8, type="float", group_size=None), "fp8", ("compressed-tensors", 8, 0)),
    ],
    ids=str,
)
def test_what_is_accepted(tmp_path, config, flag, form):
    chosen = quantization_config.choose(flag, quantization_config.read(saved(tmp_path, config)))
    assert (chosen.method, chosen.bits, chosen.group.size) == form


def compressed_fp8(*activations):
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {str(name): {"weights": weights, "input_activations": each} for name, each in enumerate(activations)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "allowed"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, True),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}, True),
        ({"quant_method": "fp8", "activation_scheme": "none"}, False),
        ({"quant_method": "fbgemm_fp8"}, True),
        ({"quant_method": "mxfp8"}, False),
        (MIXED, True),
        ({"quantization": {"quant_algo": "fp8_pb_wo"}}, False),
        (compressed_fp8({"num_bits": 8, "type": "float", "dynamic": True}), True),
        (compressed_fp8({"num_bits": 8, "type": "float"}, None), False),
        (compressed_fp8({"num_bits": 8, "type": "int"}), False),
        (compressed(), False),
        (None, False),
    ],
    ids=str,
)
def test_activations_may_be_fp8_only_if_the_checkpoint_was_made_for_that(tmp_path, config, allowed):
    chosen = quantization_config.choose(None if config else "fp8", quantization_config.read(saved(tmp_path, config)))
    assert chosen.fp8_activations == allowed


@pytest.mark.parametrize(
    ("config", "flag", "message"),
    [
        (None, "awq", "is awq, but the checkpoint is not quantized: .* with eetq"),
        (AWQ, "eetq", "is eetq, but the checkpoint is already quantized as awq: remove"),
        (GPTQ, "awq", "already quantized as gptq"),
        (compressed(), "awq", "already quantized as compressed-tensors"),
        (NF4, "bitsandbytes-fp4", "already quantized as bitsandbytes-nf4"),
        ({"quant_method": "exl2"}, None, "'exl2' is not supported; awq, gptq, compressed-tensors"),
        ({"quant_method": "eetq"}, None, "'eetq' is not supported"),
        (AWQ | {"version": "GEMV"}, None, "'gemv' is not supported; gemm is"),
        (AWQ | {"bits": 8}, None, "8 is not supported; 4 is"),
        (AWQ | {"bits": "four"}, None, "cannot be read"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "'marlin' is not supported; gptq, gptq_v2 are"),
        (GPTQ | {"is_marlin_format": True}, None, "'marlin' is not supported"),
        (GPTQ | {"bits": 5}, None, "5 is not supported"),
        (compressed("mxfp6-pack-quantized", type="float"), None, "'mxfp6-pack-quantized' is not supported"),
        (compressed("nvfp4-pack-quantized", type="float"), None, "the group_size 128 is not supported; 16 is"),
        (MODELOPT | {"quant_algo": "W4A16_AWQ"}, None, "quant_algo 'W4A16_AWQ' is not supported; NVFP4, "),
        (MODELOPT | {"group_size": 32}, None, "32 is not supported; 16 is"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, None, "'MIXED_PRECISION' is not supported"),
        (MODELOPT, "fp8", "already quantized as modelopt-nvfp4"),
        (compressed(num_bits=6), None, "'int6' is not supported"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparsity"),
        (compressed() | {"transform_config": {"config_groups": {}}}, None, "rotated"),
        ("awq", None, "not an object"),
    ],
    ids=str,
)
def test_what_is_refused(tmp_path, config, flag, message):
    with pytest.raises(StartError, match=message):
        quantization_config.choose(flag, quantization_config.read(saved(tmp_path, config)))


def test_quantized_models_fit_smaller_machines():
    assert "take 5.6 of" in verdict_on(LLAMA_8B | {"quantization_config": AWQ}, "g4dn.xlarge", {})
    assert "The model fits" in verdict_on(LLAMA_70B, "g5.12xlarge", {"HF_MODEL_QUANTIZE": "bitsandbytes-nf4"})
