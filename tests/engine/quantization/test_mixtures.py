"""Whole models with quantized experts, against transformers on the weights that they stand for."""

import random
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mainstay.engine.layers.experts import Experts
from mainstay.engine.protocol.messages import PromptScores
from tests.engine.checkpoints import Oracle, load, real_engine
from tests.engine.fakes import run, submit
from tests.engine.loader.test_checkpoints import edit_config
from tests.engine.models import first_class
from tests.engine.quantization.matrices import FP4
from tests.engine.quantization.writers import edit_tensors

pytestmark = pytest.mark.slow

BLOCKS = FineGrainedFP8Config(weight_block_size=(32, 32))


def mxfp4(name, plain):
    experts, inputs, outputs = plain.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
    weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, weight


def fp8(name, plain):
    owner = SimpleNamespace(quantization_config=BLOCKS)
    tensors = Fp8Quantize(owner).convert({name: plain})
    return tensors, Fp8Dequantize(owner)._dequantize_one(*tensors.values(), torch.float32)


def nvfp4(name, plain):
    codes = torch.randint(16, plain.shape, dtype=torch.uint8)
    scales, overall = (
        (torch.rand(len(plain), plain.shape[1] // 16) * 448).to(torch.float8_e4m3fn),
        torch.rand(()) / 2000,
    )
    weight = torch.tensor(FP4)[codes.int()] * scales.float().repeat_interleave(16, 1) * overall
    return {name: codes[:, ::2] | codes[:, 1::2] << 4, f"{name}_scale": scales, f"{name}_scale_2": overall}, weight


@pytest.mark.parametrize(
    ("family", "pattern", "quantize", "config"),
    [
        ("gpt_oss", r"experts\.\w+_proj$", mxfp4, {"quant_method": "mxfp4"}),
        ("qwen3_moe", r"_proj\.weight$", fp8, BLOCKS.to_dict()),
        ("granitemoe", r"put_linear\.weight$", fp8, BLOCKS.to_dict()),
        ("nemotron_h", r"_proj\.weight$", nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    ],
    ids=["mxfp4", "fp8-by-expert", "fp8-stacked", "nvfp4"],
)
def test_a_model_with_quantized_experts_scores_as_transformers_does(tmp_path, family, pattern, quantize, config):
    plain = first_class.save(tmp_path / "plain", family)
    folder, weights = shutil.copytree(plain, tmp_path / "quantized"), {}

    def convert(tensors):
        for name in list(filter(re.compile(pattern).search, tensors)):
            parts, weights[name] = quantize(name, tensors.pop(name))
            tensors.update(parts)

    edit_tensors(folder, convert)
    edit_tensors(plain, lambda tensors: tensors.update(weights))
    edit_config(folder, quantization_config=config)

    model, prompt = load(folder), random.Random(0).choices(range(300), k=30)
    tensors = [each.named_tensors() for each in model.modules() if isinstance(each, Experts)]
    assert {tensor.dtype for each in tensors for name, tensor in each.items() if "panels" in name} == {torch.uint8}
    [events] = run(real_engine(model), submit(prompt, 1, score_prompt=True))
    [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
    assert scores == pytest.approx(Oracle(plain).scores(prompt), abs=2e-3)
