"""The Triton kernels for quantized matrices, against the weights' definition in float64."""

from dataclasses import replace

import pytest
import torch
from triton.runtime.jit import KernelInterface

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels import matmul, selection
from mainstay.engine.kernels.matmul import QUANTIZED_MATMUL, WIDENED_MATMUL
from mainstay.engine.kernels.triton import quantized
from mainstay.engine.loader.safetensors import WHOLE, SafetensorsReader
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.quantization.weight import Codes, Kind
from mainstay.engine.worker.worker import Worker
from tests.engine.checkpoints import load, on_device, read, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit
from tests.engine.quantization.matrices import FORMS, defined, error, random_codes, random_form


@pytest.mark.parametrize(
    ("kind", "inputs", "group", "scattered", "capability"),
    [
        (Kind.UINT4, 640, 128, False, 86),
        (Kind.UINT4, 200, 64, True, 75),
        (Kind.TABLE4, 192, 64, False, 90),
        (Kind.UINT8, 144, 16, False, 86),
        (Kind.FP8, 512, 512, False, 80),
    ],
    ids=str,
)
def test_products_with_few_rows_and_many(card, kind, inputs, group, scattered, capability):
    card = card if card.is_gpu else replace(card, capability=capability)
    codes = random_codes(kind, 70, inputs, group, scattered)
    weight, bias = codes.pack().to(card.device), torch.randn(70).to(card.device, card.dtype)
    multiply, widened = quantized.multiply, quantized.multiply_widened
    sizes = [(multiply, 1, None), (multiply, 17, bias), (widened, 65, bias)]
    if card.dtype != torch.float32 and capability != 75:  # these have larger tiles
        sizes.append((multiply, 100, bias))
    for product, rows, added in sizes:
        x = torch.randn(rows, inputs).to(card.device, card.dtype)
        allowed = max(2 * torch.finfo(card.dtype).eps, 1e-5)
        assert error(product(x, weight, added, card), x, defined(codes), added) < allowed


@pytest.mark.parametrize("kind", [Kind.UINT4, Kind.UINT8, Kind.FP4, Kind.FP8], ids=str)
def test_every_byte_gives_its_own_weights(card, kind):
    """Subnormals are too small to show in a product. Here each result is one weight."""
    card = card if card.is_gpu else replace(card, capability=86)
    every = torch.arange(256, dtype=torch.uint8)
    every = torch.stack([every & 15, every >> 4], 1) if kind.bits == 4 else every
    every = every.masked_fill(every & 127 == 127, 0) if kind is Kind.FP8 else every  # that one is NaN
    scales, groups = torch.full((every.numel() // 32, 1), 0.25), torch.zeros(32, dtype=torch.int64)
    codes = Codes(kind, every.view(-1, 32), scales, None, groups, zero=8 * kind.value.startswith("uint"))
    identity = torch.eye(32).to(card.device, card.dtype)
    for product in (quantized.multiply, quantized.multiply_widened):
        assert product(identity, codes.pack().to(card.device), None, card).T.double().cpu().equal(defined(codes))


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
def test_no_matrix_is_widened_in_memory_below_512_rows(monkeypatch, capability):
    launches = {}

    def note(kernel, grid):
        return lambda *given, **named: launches.update({kernel.fn.__name__: (grid, named)})

    monkeypatch.setattr(KernelInterface, "__getitem__", note)
    card = Hardware(torch.device("meta"), torch.bfloat16, capability=capability, processors=100)
    for kind in (Kind.UINT4, Kind.UINT6):
        linear = matmul.plain([random_codes(kind, 64, 256, 32).pack()], None, card)
        linear.use((QUANTIZED_MATMUL, WIDENED_MATMUL))
        covered = {}
        for rows in (1, 16, 17, 33, 65, 128, 129, 300, 511, 512):
            launches.clear()
            linear(torch.empty(rows, 256, dtype=card.dtype, device=card.device))
            assert ("_widen" in launches, "_multiply" in launches) == (rows >= 512, rows < 512)
            if rows < 512:
                grid, named = launches["_multiply"]
                covered[rows] = grid[0] * named["BLOCK_ROWS"]
        assert (covered[16], covered[17], covered[33], covered[128]) == (16, 32, 64, 128)
        assert all(rows <= padded < 2 * max(rows, 16) for rows, padded in covered.items())


@pytest.mark.parametrize("form", FORMS)
def test_narrow_codes_and_scales_cut_inside_a_super_block(card, form):
    card = card if card.is_gpu else replace(card, capability=86)
    codes = random_form(form, 20, 512)[:, 208:416]
    x = torch.randn(2 if card.dtype == torch.float16 else 65, 208).to(card.device, card.dtype)
    product = quantized.multiply if card.dtype == torch.float16 else quantized.multiply_widened
    got = product(x, codes.pack().to(card.device), None, card)
    assert error(got, x, defined(codes)) < max(2 * torch.finfo(card.dtype).eps, 1e-5)


class Rounded(SafetensorsReader):
    def matrix(self, module, outputs, inputs, rows=WHOLE, columns=WHOLE, quantize_at_load=True):
        weight = super().matrix(module, outputs, inputs, rows, columns)
        codes, ones = (weight * 10 + 8).round().clamp(0, 15).byte(), torch.ones(len(weight), 1)
        return Codes(Kind.UINT4, codes, ones / 10, ones * -0.8, torch.zeros(weight.shape[1], dtype=torch.int64))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this runs the interpreter; a GPU has bench.gpu")
def test_a_model_takes_the_kernel_only_if_it_passes_its_check(tmp_path, monkeypatch):
    shape = load(save_tiny(tmp_path, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)).config
    saved = read(shape, Rounded([str(tmp_path / "model.safetensors")]), TensorParallelRank())
    decoder = on_device(saved, Hardware(torch.device("cpu"), torch.float32), pack=matmul.plain)
    settings = EngineConfig(shape, [], 300, 8, 0, 1, attention="triton", graph_rows=())
    monkeypatch.setattr(selection, "candidates", lambda *given: ["gather", "triton"])

    def fused():
        return selection.select(
            Worker(decoder, TensorParallelGroup(), 8, lambda: None), settings, tmp_path
        ).worker_config.fused_kernels

    assert QUANTIZED_MATMUL in fused()
    calls, multiply = [], quantized.multiply
    monkeypatch.setattr(quantized, "multiply", lambda *given: (calls.append(1), multiply(*given))[1])
    [wanted] = run(real_engine(decoder), submit([5, 6, 7], 3))
    assert not calls
    [got] = run(real_engine(decoder, fused_kernels=(QUANTIZED_MATMUL,)), submit([5, 6, 7], 3))
    assert (ids(got), len(calls)) == (ids(wanted), 3 * 5)
    monkeypatch.setattr(quantized, "multiply", lambda x, *rest: multiply(x, *rest) * (1 + (len(x) > 16)))
    remaining = fused()
    assert (QUANTIZED_MATMUL in remaining, WIDENED_MATMUL in remaining) == (False, True)
    [got] = run(real_engine(decoder, fused_kernels=(WIDENED_MATMUL,)), submit([5, 6, 7], 3))
    assert ids(got) == ids(wanted)
    assert {linear.kernel_for(1) for linear in matmul.quantized_in(decoder.matmuls())} == {WIDENED_MATMUL}
