"""Every way to multiply by a matrix on a CPU, against float64."""

import pytest
import torch

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels import matmul
from mainstay.engine.kernels.cpu.matmul import CpuMatmul
from mainstay.engine.layers.embedding import ParallelLMHead
from mainstay.engine.quantization.weight import Kind, fuse, permute_inputs
from tests.engine.quantization.matrices import FORMS, defined, error, random_codes, random_form

CPU = torch.device("cpu")
INTEGER_KINDS = [kind for kind in Kind if kind.name.startswith("UINT")]
# Inputs, their group, whether groups are scattered, and the inputs that one rank holds.
GROUPINGS = {
    "whole": (384, 128, False, slice(None)),
    "smallest": (288, 16, False, slice(None)),
    "by-row": (768, 768, False, slice(None)),
    "ragged": (300, 128, False, slice(None)),
    "scattered": (384, 64, True, slice(None)),
    "cut-inside-a-group": (768, 128, False, slice(192, 384)),
    "scattered-and-cut": (512, 128, True, slice(256, 512)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (64, 256), (100, 530), (630, 300)])
def test_compiled_dense_products(build, dtype, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs) + 5
    multiply = CpuMatmul([weight], bias, dtype, pairs=False)
    x = torch.randn(600, inputs)
    together = multiply(x)
    assert error(together, x, weight, bias) < 1e-5
    for rows in range(1, 27):
        assert multiply(x[-rows:]).equal(together[-rows:])


@pytest.mark.parametrize("inputs", [2, 64, 530, 1024, 2066])
def test_compiled_products_of_bfloat16_pairs(build, inputs):
    weight, x = torch.randn(630, inputs).bfloat16(), torch.randn(300, inputs)
    multiply = CpuMatmul([weight], None, torch.bfloat16, pairs=True)
    together = multiply(x)
    assert error(together, x.bfloat16(), weight) < 1e-5
    for rows in range(1, 5):
        assert multiply(x[-rows:]).equal(together[-rows:])
    x[3, 1] = torch.nan
    assert multiply(x).isnan().all(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_compiled_quantized_products(build, kind, grouping):
    inputs, group, scattered, own = GROUPINGS[grouping]
    codes = random_codes(kind, 70, inputs, group, scattered)[:, own]
    multiply, x = CpuMatmul([codes.pack()], None, torch.float32, False), torch.randn(30, codes.codes.shape[1])
    together = multiply(x)
    assert error(together, x, defined(codes)) < 1e-5
    for rows in range(1, 6):
        assert multiply(x[:rows]).equal(together[:rows])


# The inputs that one rank holds, of 1,024.
CUTS = {
    "whole": slice(None),
    "inside-super-blocks": slice(208, 928),
    "inside-one-super-block": slice(272, 320),
    "inside-a-run": slice(250, 700),
    "picked": torch.randperm(1024, generator=torch.Generator().manual_seed(0))[:600],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cut", CUTS)
def test_narrow_codes_and_scales_wherever_a_rank_cuts_them(build, form, cut):
    codes = random_form(form, 37, 1024)[:, CUTS[cut]]
    weight, wanted, x = codes.pack(), defined(codes), torch.randn(9, codes.codes.shape[1])
    torch.testing.assert_close(codes.dequantize(), wanted.float())
    assert error(matmul.plain([weight], None, Hardware(CPU, torch.float32))(x), x, wanted) < 1e-5
    multiply = CpuMatmul([weight], None, torch.float32, False)
    together = multiply(x)
    assert error(together, x, wanted) < 1e-5
    assert multiply(x[:2]).equal(together[:2])


def rounded_to_int8(x, weight):
    """Return the inputs as the integer kernel should see them: each span of its columns has a scale."""
    spans = permute_inputs(x, weight.order).unflatten(1, (-1, min(weight.group, 32)))
    largest = spans.abs().amax(2, keepdim=True).clamp(min=1e-30)
    return ((spans * torch.div(127, largest)).round().double() * largest / 127).flatten(1)


@pytest.mark.parametrize("kind", INTEGER_KINDS)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_integer_products_are_exact_but_for_the_rounding_of_the_inputs(build, kind, grouping):
    inputs, group, scattered, own = GROUPINGS[grouping]
    codes = random_codes(kind, 70, inputs, group, scattered)[:, own]
    weight, bias, x = codes.pack(), torch.randn(70), torch.randn(300, codes.codes.shape[1])
    multiply = CpuMatmul([weight], bias, torch.float16, False)
    together = multiply(x)
    assert error(together, rounded_to_int8(x, weight), weight.dequantize(), bias) < 2e-5
    wanted = x.double() @ defined(codes).T + bias
    assert (together - wanted).norm() < 0.01 * wanted.norm()
    for rows in (1, 2, 3, 49):
        assert multiply(x[-rows:]).equal(together[-rows:])


def test_the_lm_head_s_inputs_are_not_rounded(build):
    codes, x = random_codes(Kind.UINT8, 70, 256, 32), torch.randn(9, 256)
    head = ParallelLMHead(config=None, rank=TensorParallelRank(), embedding=None)
    head.weights = [codes.pack()]
    head.to_device(Hardware(CPU, torch.float16), matmul.packed)
    assert error(head(x), x, defined(codes)) < 1e-5


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_integer_products_at_the_extremes(build, kind):
    codes = random_codes(kind, 16, 256, 32)
    codes.codes[:] = 2**kind.bits - 1  # the largest sums that 16 bits must hold
    x = torch.tensor([1, -1, 0, 1e-40, 1e30, 1, 1])[:, None].repeat(1, 256)
    x[5, 70], x[6, 255] = torch.nan, torch.inf
    got = CpuMatmul([codes.pack()], None, torch.float16, False)(x)
    for row in (0, 1, 4):
        assert error(got[row, None], x[row, None], defined(codes)) < 1e-5
    assert not got[2:4].any()
    assert got[5:].isnan().all()


def test_compiled_fp8_reads_every_code_exactly(build):
    codes = random_codes(Kind.FP8, 1, 256, 256)
    codes.codes[0], codes.scales[:], codes.offsets[:] = torch.arange(256), 1, 0
    got, wanted = CpuMatmul([codes.pack()], None, torch.float32, False)(torch.eye(256)).T, defined(codes)
    assert got[~wanted.isnan()].tolist() == wanted[~wanted.isnan()].tolist()


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-5), (torch.float16, 0.02)])
@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_quantized_products_by_torch_alone(dtype, allowed, kind, grouping):
    inputs, group, scattered, own = GROUPINGS[grouping]
    codes, bias = random_codes(kind, 48, inputs, group, scattered)[:, own], torch.randn(48)
    x = torch.randn(3, codes.codes.shape[1])
    multiply = matmul.packed([codes.pack()], bias, Hardware(CPU, dtype, custom_kernels=False))
    assert error(multiply(x), x, defined(codes), bias) < allowed


@pytest.mark.parametrize("custom_kernels", [True, False])
def test_matrices_in_unlike_formats_share_an_input(custom_kernels):
    pieces = [random_codes(Kind.UINT4, 20, 64, 32, seed=seed) for seed in range(2)]
    pieces += [random_codes(Kind.UINT4, 9, 64, 32, True), torch.randn(40, 64), random_codes(Kind.UINT8, 5, 64, 16)]
    parts, bias, x = fuse(pieces), torch.randn(94), torch.randn(7, 64)
    assert [len(part) for part in parts] == [40, 9, 40, 5]
    whole = torch.cat([each if torch.is_tensor(each) else defined(each) for each in pieces])
    multiply = matmul.packed(parts, bias, Hardware(CPU, torch.float32, custom_kernels=custom_kernels))
    assert error(multiply(x), x, whole, bias) < 1e-5


def test_four_bit_weights_stay_four_bits():
    weight = random_codes(Kind.UINT4, 64, 1024, 128).pack()
    assert 8 * (weight.codes.nbytes + weight.scales.nbytes + weight.offsets.nbytes) / (64 * 1024) == 4.5
