"""The compiled kernels that adapters need, beside the plain ones."""

import pytest
import torch

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import lora_check, matmul, selfcheck
from mainstay.engine.kernels.cpu import lora
from mainstay.engine.kernels.cpu.matmul import CpuMatmul
from mainstay.engine.lora.dora import ProbedMatrix
from mainstay.engine.quantization.weight import fuse
from tests.engine.checkpoints import CPU
from tests.engine.layers.mixtures import matrix


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_deltas_of_ragged_sizes(build, threads, dtype):
    for inputs, part_sizes in ((64, [32, 16, 16]), (37, [5, 43]), (3, [1])):
        actual, expected = lora_check.results(lora.KERNEL, Hardware(CPU.device, dtype), inputs, part_sizes, 256)
        assert selfcheck.distance(actual, expected) < 1e-5


@pytest.mark.parametrize("form", ["plain", "pairs", "act-order", "fp8", "nvfp4", "q3_k"])
def test_dora_s_norms_are_those_of_the_weights_as_served(build, form):
    saved = matrix("plain" if form == "pairs" else form, 40, 512, seed=0)[:, 24:]
    saved = saved.bfloat16() if form == "pairs" else saved
    weight = saved.float() if isinstance(saved, torch.Tensor) else saved.dequantize()
    bias, a, b = torch.full((40,), 3.0), torch.randn(4, 488) / 20, torch.randn(30, 4) * weight.std()
    dtype = {"pairs": torch.bfloat16, "plain": torch.float32}.get(form, torch.float16)
    for served in (CpuMatmul(fuse([saved]), bias, dtype, pairs=True), matmul.plain(fuse([saved]), bias, CPU)):
        squares = ProbedMatrix(served, 488, CPU).adapted_squares(a, b, slice(10, 40))
        torch.testing.assert_close(
            squares, (weight[10:] + b @ a).square().sum(1), rtol=1e-3 if form == "pairs" else 2e-5, atol=0
        )
