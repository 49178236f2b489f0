"""Experts that are saved stacked in one tensor, against transformers' dequantizers."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mainstay.engine.checkpoint import footprint, quantization_config
from mainstay.engine.loader import readers
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization import online
from tests.engine.checkpoint.test_quantization_config import saved
from tests.engine.quantization.compare import held_bytes

STACK = "backbone.layers.0.mixer.experts.gate_up_proj"
EXPERTS, OUTPUTS, INPUTS = 3, 128, 256


def mxfp4(transposed):
    blocks = torch.randint(256, (EXPERTS, OUTPUTS, INPUTS // 32, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, blocks.shape[:-1], dtype=torch.uint8)
    plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{STACK}_blocks": blocks, f"{STACK}_scales": scales}, {"quant_method": "mxfp4"}, plain


def fp8(transposed, block=(128, 128), **config):
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block, **config))
    weight = torch.randn(EXPERTS, OUTPUTS, INPUTS)
    tensors = Fp8Quantize(owner).convert({STACK: weight.mT.contiguous() if transposed else weight})
    plain = Fp8Dequantize(owner)._dequantize_one(*tensors.values(), torch.float32)
    return tensors | {f"{STACK}_activation_scale": torch.ones(EXPERTS)}, owner.quantization_config.to_dict(), plain


def opened(folder, tensors, config, quantize=None):
    save_file(tensors, folder / "model.safetensors")
    form = quantization_config.choose(quantize, quantization_config.read(saved(folder, config)))
    return readers.open_files([str(folder / "model.safetensors")], form), form


@pytest.mark.parametrize(
    ("write", "transposed", "options", "over_disk"),
    [
        (mxfp4, True, {}, 1),
        (fp8, False, {}, 1.032),
        (fp8, False, {"scale_fmt": "ue8m0"}, 1.008),
        (fp8, True, {"block": (64, 64)}, 1.063),
        (fp8, False, {"block": None}, 1.016),
        (fp8, False, {"block": (1, 32), "scale_fmt": "ue8m0"}, 1),
    ],
)
def test_a_stack_looks_plain_and_keeps_its_size(tmp_path, write, transposed, options, over_disk):
    torch.manual_seed(0)
    tensors, config, plain = write(transposed, **options)
    others = {f"{STACK}_bias": torch.ones(EXPERTS, OUTPUTS), "router.per_expert_scale": torch.ones(EXPERTS)}
    reader, form = opened(tmp_path, tensors | others, config)
    assert sorted(reader.names()) == sorted([STACK, *others])
    assert STACK in reader
    assert reader.shape(STACK) == list(plain.shape)

    experts = [reader.expert(STACK, index, EXPERTS, OUTPUTS, INPUTS, transposed).pack() for index in range(EXPERTS)]
    assert torch.stack([each.dequantize() for each in experts]).equal(plain.mT if transposed else plain)
    assert reader.take(STACK, *plain.shape).equal(plain)
    held = sum(map(held_bytes, experts))
    assert held == footprint.tensor_bytes(reader.headers, form, value_bytes=2)[STACK]
    assert held <= over_disk * sum(each.nbytes for each in tensors.values())

    with pytest.raises(StartError, match=r"has 2 tensors that .* leaves no place for"):
        reader.check_all_taken()
    with pytest.raises(StartError, match=rf"{STACK}\w* has shape \[3, .*calls for \[4, "):
        reader.expert(STACK, 0, EXPERTS + 1, OUTPUTS, INPUTS, transposed)


def test_a_tensor_that_a_format_has_no_use_for_is_not_ignored_with_its_matrix(tmp_path):
    tensors, config, _ = mxfp4(True)
    reader, _ = opened(tmp_path, tensors | {f"{STACK}_zero_point": torch.ones(EXPERTS)}, config)
    reader.ignore(STACK)
    with pytest.raises(StartError, match=f"no place for: {STACK}_zero_point"):
        reader.check_all_taken()


def test_tensors_that_do_not_fit_together_are_named():
    form = quantization_config.Quantization("awq", 4)
    with pytest.raises(StartError, match=r"no tensor a\.scales"):
        footprint.tensor_bytes({"a.qweight": ("I32", [64, 8])}, form, 2)
    with pytest.raises(StartError, match=r"a\.weight have shapes that do not fit together: qweight \[64\]"):
        footprint.tensor_bytes({"a.qweight": ("I32", [64])}, form, 2)


@pytest.mark.parametrize("method", quantization_config.AT_LOAD)
def test_quantizing_at_load_takes_experts_and_any_module_that_allows_it(tmp_path, method):
    stack, matrix = torch.randn(EXPERTS, INPUTS, 2 * INPUTS), torch.randn(OUTPUTS, INPUTS)
    modules = {
        "transformer.h.0.attn.qkv": True,
        "transformer.wte": False,
        "h.0.mlp.gate": False,
        "h.0.kv_b_proj": False,
    }
    tensors = {STACK: stack} | {f"{module}.weight": matrix.clone() for module in modules}
    reader, form = opened(tmp_path, tensors, None, method)
    reckoned = footprint.tensor_bytes(reader.headers, form, value_bytes=4)

    expert = reader.expert(STACK, 1, EXPERTS, 2 * INPUTS, INPUTS, transposed=True)
    assert expert.dequantize().equal(online.METHODS[method](stack[1].T.contiguous()).dequantize())
    assert reckoned[STACK] == EXPERTS * held_bytes(expert.pack())
    for module, quantized in modules.items():
        weight = reader.matrix(module, OUTPUTS, INPUTS, quantize_at_load=quantized)
        assert reckoned[f"{module}.weight"] == held_bytes(weight.pack() if quantized else weight)
