"""FP8 weights on FP8 tensor cores, against the definition in float64 on inputs that torch has rounded."""

from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from mainstay.engine.attention.base import Span
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import matmul, matmul_check, selection, selfcheck
from mainstay.engine.kernels.matmul import FP8_MATMUL, QUANTIZED_KERNELS, QUANTIZED_MATMUL
from mainstay.engine.kernels.triton import quantized
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.weight import Kind
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig
from tests.engine.checkpoints import on_device, read, save_tiny, source
from tests.engine.quantization import writers
from tests.engine.quantization.matrices import defined, error, random_codes
from tests.engine.starting import start

pytestmark = pytest.mark.parametrize("card", ["float16", "bfloat16"][: 1 + torch.cuda.is_available()], indirect=True)


@pytest.fixture
def ada(card):
    card = card if card.is_gpu else replace(card, capability=89)
    if card.capability < 89:
        pytest.skip("this GPU has no FP8 tensor cores")
    return card


def fp8_codes(outputs, inputs, group):
    return replace(random_codes(Kind.FP8, outputs, inputs, group), offsets=None)


def linear_of(codes, card, bias=None):
    linear = matmul.plain([codes.pack()], bias, card)
    linear.use(QUANTIZED_KERNELS)
    return linear


def test_inputs_are_rounded_as_torch_rounds_them(ada):
    every = torch.arange(1 << 16, dtype=torch.int32).short().view(ada.dtype)
    x = every.where(every.abs() <= 448, 448).view(-1, 8).T.reshape(-1, 2048).clone()
    x[:, 0] = 448
    codes, scales = quantized.round_to_fp8(x.to(ada.device), 2048)
    assert scales.flatten().tolist() == pytest.approx([1] * len(x), rel=1e-6)
    scaled = x.float() * (1 / scales.cpu())
    differs = codes.cpu().view(torch.float8_e4m3fn).float() != scaled.to(torch.float8_e4m3fn).float()
    assert not differs.any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_zeros_stays_zero_and_one_that_is_not_finite_spoils_only_itself(ada):
    x = torch.ones(4, 256).to(ada.device, ada.dtype)
    x[0], x[1, 5], x[2, 5] = 0, torch.nan, torch.inf
    out = linear_of(fp8_codes(32, 256, 256), ada)(x)
    assert not out[0].any()
    assert out.isfinite().all(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize(("group", "input_group"), [(384, 384), (128, 128)], ids=["channels", "blocks"])
def test_products_of_rounded_inputs(ada, group, input_group):
    codes, bias = fp8_codes(80, 384, group), torch.randn(80).to(ada.dtype)
    linear = linear_of(codes, ada, bias)
    assert linear.fp8_scaling.input_group == input_group
    for rows in (1, 70):
        x = (torch.randn(rows, 384) * (1 + 9 * torch.rand(rows, 1))).to(ada.device, ada.dtype)
        levels, scales = quantized.round_to_fp8(x, input_group)
        rounded = levels.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(input_group, 1)
        got = linear(x)
        assert error(got, rounded, defined(codes), bias) < 4 * torch.finfo(ada.dtype).eps
        assert 0.01 < error(got, x, defined(codes), bias) < 0.06


@pytest.mark.parametrize(("outputs", "inputs"), [(384, 256), (32, 384)])
def test_no_launch_reaches_past_its_32_bit_offsets(ada, monkeypatch, outputs, inputs):
    linear = linear_of(fp8_codes(outputs, inputs, 128), replace(ada, processors=0))
    x = (torch.randn(242, inputs) * (1 + 9 * torch.rand(242, 1))).to(ada.device, ada.dtype)
    whole = linear(x)
    launched_rows = []
    multiply_into = quantized._multiply_into

    def noted(out, *arguments):
        launched_rows.append(len(out))
        multiply_into(out, *arguments)

    monkeypatch.setattr(quantized, "_multiply_into", noted)
    monkeypatch.setattr(quantized, "MAX_ELEMENTS", 384 * 128)
    assert torch.equal(linear(x), whole)
    assert launched_rows == [128, 114]


def test_which_matrices_and_checkpoints_take_it(ada):
    channels = fp8_codes(32, 256, 256)
    assert {linear_of(channels, ada).kernel_for(rows) for rows in (1, 4096)} == {FP8_MATMUL}
    others = [
        linear_of(channels, replace(ada, capability=86)),
        linear_of(channels, replace(ada, dtype=torch.float32)),
        linear_of(fp8_codes(32, 256, 32), ada),
        linear_of(random_codes(Kind.FP8, 32, 256, 256), ada),  # with offsets
        linear_of(replace(channels, kind=Kind.UINT8), ada),
    ]
    assert {linear.kernel_for(1) for linear in others} == {QUANTIZED_MATMUL}
    made_for_it = Quantization("fp8", 8, fp8_activations=True)
    assert FP8_MATMUL in matmul_check.candidates([*others, linear_of(channels, ada)], made_for_it)
    assert FP8_MATMUL not in matmul_check.candidates(others, made_for_it)
    assert FP8_MATMUL not in matmul_check.candidates([linear_of(channels, ada)], Quantization("fp8", 8))


@pytest.mark.parametrize("group", [256, 128], ids=["channels", "blocks"])
def test_the_self_check_passes_it_and_fails_scales_in_the_wrong_order(ada, monkeypatch, group):
    linears = [linear_of(fp8_codes(16, 256, group), ada)]
    assert selfcheck.error_of_matmuls(linears, FP8_MATMUL) < selfcheck.tolerance(ada.dtype)
    round_to_fp8 = quantized.round_to_fp8

    def misplaced(x, group):
        codes, scales = round_to_fp8(x, group)
        return codes, scales.flatten().roll(1).view_as(scales)

    monkeypatch.setattr(quantized, "round_to_fp8", misplaced)
    assert selfcheck.error_of_matmuls(linears, FP8_MATMUL) > 0.3


@pytest.mark.slow
def test_a_checkpoint_takes_it_unless_the_setting_forbids(ada, tmp_path):
    folder = tmp_path / "fp8"
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128}
    plain = save_tiny(tmp_path / "plain", num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, **sizes)
    writers.fp8(plain, folder, block=(128, 128))
    Tokenizer(WordLevel({"a": 0, "b": 1, "c": 2}, "a")).save(str(folder / "tokenizer.json"))
    logits = []
    for allowed in (True, False):
        config = start(folder, MAINSTAY_FP8_ACTIVATIONS=allowed).config
        model = on_device(read(config.model_config, source(folder)), ada, pack=matmul.plain)
        worker = Worker(model, TensorParallelGroup(), 8, lambda: None)
        kernels = tuple(name for name in selection._fused_candidates(worker, config) if name in QUANTIZED_KERNELS)
        assert (FP8_MATMUL in kernels) == allowed
        assert not allowed or worker.passes_self_check(FP8_MATMUL, ())
        worker.open(WorkerConfig("gather", 32, 2, 32, fused_kernels=kernels))
        worker.forward(Batch([5, 6, 7], [Span(0, 3, [0])], [0, 1, 2]))
        logits.append(worker.logits(0, 3))
    assert 0.002 < selfcheck.distance(*logits) < 0.2
