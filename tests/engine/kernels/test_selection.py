"""What is decided from the hardware: back ends, number formats and ranks."""

import importlib

import pytest
import torch
from msgspec import structs

from mainstay.engine.attention import flash, torch_flash
from mainstay.engine.attention.gather import GatherAttention
from mainstay.engine.device import hardware
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import collectives, tensor_parallel
from mainstay.engine.kernels import selection
from mainstay.engine.kernels.cpu import library
from mainstay.engine.loader import load as loading
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.model_config import AttentionShape, ModelConfig, RopeConfig
from mainstay.engine.worker.cuda_graphs import batch_sizes
from mainstay.engine.worker.worker import Worker, WorkerConfig
from tests.engine.attention.ragged import with_layers
from tests.engine.checkpoints import load, save_tiny

LLAMA = ModelConfig(32, 4096, 14336, 32, 8, 128, 128256, 131072, 1e-5, RopeConfig(5e5))
SINKS = AttentionShape(64, 8, 64, has_sinks=True)
LATENT = AttentionShape(128, 1, 576, latent_size=512)


def candidates(capability, dtype=torch.float16, shape=LLAMA, fp8=None, **given):
    card = Hardware(torch.device("cuda" if capability else "cpu"), dtype, capability=capability, kv_cache_dtype=fp8)
    return selection.candidates(EngineConfig(shape, [], 1, 1, 0, 1, **given), shape, card)


@pytest.mark.parametrize(
    ("installed", "given", "wanted"),
    [
        (True, {"capability": 86}, ["triton-flash", "flash-attn", "torch-flash", "triton", "gather"]),
        (False, {"capability": 86}, ["triton-flash", "torch-flash", "triton", "gather"]),
        (False, {"capability": 90}, ["triton-cudnn", "triton-flash", "torch-flash", "triton", "gather"]),
        (False, {"capability": 120}, ["triton-flash", "torch-flash", "triton", "gather"]),
        (False, {"capability": 86, "shape": structs.replace(LLAMA, score_cap=50.0)}, ["triton", "gather"]),
        (True, {"capability": 90, "fp8": torch.float8_e4m3fn}, ["triton", "gather"]),
        (True, {"capability": 0, "fp8": torch.float8_e5m2, "attention": "gather"}, ["gather"]),
        (True, {"capability": 75}, ["triton", "gather"]),
        (True, {"capability": 75, "dtype": torch.bfloat16}, ["gather"]),
        (True, {"capability": 70}, ["gather"]),
        (True, {"capability": 90, "dtype": torch.float32}, ["gather"]),
        (True, {"capability": 90, "shape": structs.replace(LLAMA, head_size=100)}, ["triton", "gather"]),
        (True, {"capability": 90, "shape": with_layers(SINKS)}, ["flash-attn", "triton", "gather"]),
        (True, {"capability": 90, "shape": with_layers(SINKS, AttentionShape(8, 1, 512))}, ["triton", "gather"]),
        (True, {"capability": 90, "shape": with_layers(LATENT)}, ["triton", "gather"]),
        (True, {"capability": 0, "shape": with_layers(LATENT)}, [*["native"] * bool(library.best()), "gather"]),
        (True, {"capability": 90, "attention": "triton"}, ["triton", "gather"]),
        (True, {"capability": 90, "custom_kernels": False}, ["torch-flash", "gather"]),
        (True, {"capability": 0}, [*["native"] * bool(library.best()), "in-place", "gather"]),
        (True, {"capability": 0, "custom_kernels": False}, ["in-place", "gather"]),
    ],
    ids=str,
)
def test_back_ends_in_the_order_that_they_are_tried(monkeypatch, installed, given, wanted):
    pytest.importorskip("triton")
    monkeypatch.setattr(flash, "find_spec", lambda name: installed)
    monkeypatch.setattr(torch_flash, "reads_pages", lambda: True)
    assert candidates(**given) == wanted


def test_a_back_end_that_was_asked_for_and_cannot_fit_is_refused():
    with pytest.raises(StartError, match=r"flash-attn cannot be used: it needs a GPU of compute capability 8\.0"):
        candidates(75, attention="flash-attn")
    with pytest.raises(StartError, match="torch-flash cannot be used: it cannot read the FP8"):
        candidates(90, attention="torch-flash", fp8=torch.float8_e5m2)
    with pytest.raises(StartError, match="an FP8 KV cache needs a GPU"):
        candidates(0, fp8=torch.float8_e5m2)


def test_nothing_is_served_on_a_back_end_that_fails_its_check(tmp_path, monkeypatch):
    worker = Worker(load(save_tiny(tmp_path)), collectives.TensorParallelGroup(), 8, lambda: None)
    monkeypatch.setattr(GatherAttention, "attend", lambda back_end, q, *given: q.flatten(1))
    with pytest.raises(StartError, match="no attention back end passed"):
        selection.select(worker, EngineConfig(LLAMA, [], 1, 1, 0, 1, attention="gather"), tmp_path)
    with pytest.raises(RuntimeError, match="has failed it on this one"):
        selection.confirm(worker, WorkerConfig("gather", 32, 1, 32))


def test_flash_attn_4_is_not_taken_for_the_flash_attn_extra(tmp_path, monkeypatch):
    (tmp_path / "flash_attn/cute").mkdir(parents=True)  # all that its wheel holds
    monkeypatch.syspath_prepend(tmp_path)
    assert "flash-attn" not in candidates(90)
    (tmp_path / "flash_attn_2_cuda.py").touch()
    importlib.invalidate_caches()
    assert "flash-attn" in candidates(90)


@pytest.mark.parametrize(
    ("gemma", "saved", "capability", "wanted"),
    [
        (False, "float16", 86, torch.float16),
        (False, "bfloat16", 86, torch.bfloat16),
        (False, "bfloat16", 75, torch.float16),
        (True, "float16", 86, torch.bfloat16),
        (True, "bfloat16", 75, torch.float16),
    ],
)
def test_gemma_gets_bfloat16_wherever_there_is_any(gemma, saved, capability, wanted):
    settings = EngineConfig(structs.replace(LLAMA, float32_residual=gemma), [], 1, 1, 0, 1, saved_dtype=saved)
    assert hardware.gpu_dtype(settings, capability) == wanted


def test_graphs_stop_at_the_largest_batch():
    assert batch_sizes(None, 20) == (1, 2, 4, 8, 16, 20)
    assert (batch_sizes((1, 32), 128), batch_sizes((), 128), batch_sizes(None, 1000)[-1]) == ((1, 32), (), 256)


@pytest.mark.parametrize(
    ("asked", "gpus", "wanted"), [(None, 0, 1), (None, 8, 8), (None, 3, 2), (2, 4, 2), (16, 0, 16)]
)
def test_the_number_of_ranks(asked, gpus, wanted):
    assert tensor_parallel.count_ranks(LLAMA, asked, gpus) == wanted


@pytest.mark.parametrize(
    ("asked", "gpus", "message"), [(4, 1, "is 4, but only 1 of the GPUs"), (3, 4, "only 1, 2, 4, 8, 16, 32 ways")]
)
def test_a_number_of_ranks_that_cannot_be_is_refused(asked, gpus, message):
    with pytest.raises(StartError, match=message):
        tensor_parallel.count_ranks(LLAMA, asked, gpus)


def test_for_gpus_the_standby_keeps_each_rank_s_slice_if_there_is_room(tmp_path):
    whole, file = load(save_tiny(tmp_path)), tmp_path / "model.safetensors"
    settings = EngineConfig(whole.config, [str(file)], 300, 1, 0, 1, gpus=2, shards=2)
    assert loading.preload(settings, Heartbeat(Heartbeat.blank(1)), 1000, is_first=True, stores=[]) == [None, None]
    first, second = loading.preload(settings, Heartbeat(Heartbeat.blank(1)), 1 << 30, is_first=True, stores=[])
    file.unlink()
    assert torch.equal(torch.cat([first.embedding.weight, second.embedding.weight]), whole.embedding.weight)
    for layer in second.layers:
        [qkv], [down] = layer.attention.qkv_proj.weights, layer.mlp.down_proj.weights
        assert (qkv.shape, down.shape) == ((64, 64), (64, 48))
        assert down.untyped_storage().nbytes() == 64 * 48 * 4
