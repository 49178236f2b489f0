"""What is done with a GPU's memory, on a CPU that reports a card's figures."""

import os
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs

from mainstay.engine.attention.gather import GatherAttention
from mainstay.engine.device import driver, hardware, transfers
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.loader import load as loading
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig
from mainstay.engine.worker import memory_profile, startup
from mainstay.engine.worker.worker import Worker, WorkerConfig
from tests.engine.attention.ragged import shape_of
from tests.engine.checkpoints import fill_cache, load, save_tiny
from tests.engine.lora.peft_adapters import stored, write_adapter

GIB = 1 << 30


@dataclass(frozen=True)
class Metered(Hardware):
    free: list[int] = field(default_factory=list)
    spared: list[int] = field(default_factory=list)

    def free_bytes(self, fraction):
        return self.free[-1]

    def cap_allocator(self, fraction, spared_bytes, least_bytes):
        self.spared.append(spared_bytes)
        return least_bytes


@pytest.mark.parametrize(
    ("budget", "max_batch_size", "context"), [(4096, 128, 131072), (4096, 1, 8192), (16, 128, 100), (4096, 128, 1000)]
)
def test_the_worst_step_fills_the_budget_and_the_rows(budget, max_batch_size, context):
    rows = memory_profile.worst_step(budget, max_batch_size, context, 32)
    assert (len(rows), max(row.end for row in rows)) == (min(max_batch_size, budget), context)
    assert 0.99 * budget <= sum(row.size for row in rows) <= budget
    assert all(row.samples for row in rows)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    decoder, steps = load(save_tiny(tmp_path)), []
    card = Metered(torch.device("cpu"), torch.float32, "A10G", free=[8 * GIB])
    decoder.hardware = card
    worker = Worker(decoder, TensorParallelGroup(), 8, lambda: None)
    settings = EngineConfig(decoder.config, [], 300, 8, 0, 1, max_total_tokens=900)

    def run(during_step):
        forward = worker.forward
        monkeypatch.setattr(
            worker, "forward", lambda batch: (steps.append(batch), during_step(card), forward(batch))[-1]
        )
        return memory_profile.measure(worker, settings, WorkerConfig("gather", 32, 3, 96), 400), steps

    return run


def test_the_pool_gets_what_is_free_after_the_worst_step(measure):
    profile, [step] = measure(lambda card: card.free.append(5 * GIB))
    assert profile.cache_bytes == 5 * GIB - memory_profile.MARGIN_BYTES
    assert (len(step.tokens), len(step.spans), max(span.end for span in step.spans)) == (400, 8, 900)


def test_the_pool_and_a_spare_both_leave_room_for_a_back_end_s_copied_blocks(measure, monkeypatch):
    without, _ = measure(lambda card: None)
    monkeypatch.setattr(GatherAttention, "scratch_bytes", lambda back_end, config: GIB)
    profile, _ = measure(lambda card: None)
    assert profile.cache_bytes == without.cache_bytes - GIB
    assert profile.spare_bytes == without.spare_bytes - memory_profile.SPARE_MARGIN_BYTES + GIB


def test_a_step_that_cannot_fit_is_refused(measure):
    with pytest.raises(StartError, match="leave 8192 MiB of the A10G, too little for a step of 400 tokens in 8"):
        measure(lambda card: torch.empty(2**60, dtype=torch.uint8))


@pytest.fixture
def prove(tmp_path, monkeypatch):
    decoder, steps = load(save_tiny(tmp_path)), []
    card = Metered(torch.device("cpu"), torch.float32, "A10G")
    decoder.hardware = card
    worker = Worker(decoder, TensorParallelGroup(), 8, lambda: None)
    worker.open(WorkerConfig("gather", 32, 40, 900))
    fill_cache(worker.attention, torch.nan)
    capacity = Capacity("cuda", "A10G", "float32", "gather", 32, 40, 400, 899, 900)

    def run(first, step_bytes=0):
        forward = worker.forward

        def hungry_forward(batch):
            steps.append(batch)
            torch.empty(step_bytes, dtype=torch.uint8)
            forward(batch)

        monkeypatch.setattr(worker, "forward", hungry_forward)
        memory_profile.prove_cache(worker, EngineConfig(decoder.config, [], 300, 8, 0, 1), capacity, first)
        assert all(tensor[-1].isfinite().all() for tensor in worker.attention.cache.tensors())
        assert all(tensor[:-1].isnan().all() for tensor in worker.attention.cache.tensors())
        return steps, card.spared

    return run


@pytest.mark.parametrize(("first", "context"), [(True, 900), (False, 400)])
def test_every_engine_runs_a_full_step_on_the_real_pool_and_then_caps_the_allocator(prove, first, context):
    [step], spared = prove(first)
    assert (len(step.tokens), max(span.end for span in step.spans), spared) == (
        400,
        context,
        [memory_profile.DRIVER_BYTES],
    )


def test_a_step_that_does_not_fit_beside_the_pool_stops_a_start_but_not_a_heal(prove):
    with pytest.raises(StartError, match="ran out of the A10G's memory beside a KV pool of 1280: lower"):
        prove(first=True, step_bytes=2**60)
    with capture_logs() as lines:
        prove(first=False, step_bytes=2**60)
    assert [line["event"] for line in lines] == ["The GPU has less memory free than the first engine had"]


@pytest.mark.parametrize(("fraction", "held", "free", "cap"), [(1, 20, 3, 22), (0.75, 10, 10, 13), (1, 20, 0.5, 20)])
def test_the_cap_leaves_the_driver_its_part_of_what_is_free(monkeypatch, fraction, held, free, cap):
    caps = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: held * GIB)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", caps.append)
    Hardware(torch.device("cuda"), torch.bfloat16).cap_allocator(fraction, GIB)
    Hardware(torch.device("cuda"), torch.bfloat16).cap_allocator(fraction, GIB, least_bytes=21 * GIB)
    assert caps == pytest.approx([cap / 24, max(cap, 21) / 24])


@pytest.mark.parametrize(
    ("error", "out_of_memory"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("Triton Error [CUDA]: device-side assert triggered"), False),
    ],
    ids=str,
)
def test_a_kernel_that_finds_no_memory_is_no_device_fault(error, out_of_memory):
    assert (hardware.is_out_of_memory(error), hardware.is_device_fault(error)) == (out_of_memory, not out_of_memory)


def test_weights_that_cannot_fit_are_refused_before_they_are_read():
    llama_70b = ModelConfig(80, 8192, 28672, 64, 8, 128, 128256, 131072, 1e-5, RopeConfig(5e5))
    card = Metered(torch.device("cuda"), torch.bfloat16, "A10G", free=[22 * GIB])
    settings = EngineConfig(llama_70b, ["absent"], 1, 1, 0, 1, shards=4)
    wanted = r"need 33642 MiB on each GPU in bfloat16, but only 22528 MiB of the A10G's .* more GPUs \(--num-shard\)"
    with pytest.raises(StartError, match=wanted):
        loading.load(
            settings, None, TensorParallelRank(0, 4), card, TensorParallelGroup(), Heartbeat(Heartbeat.blank(1))
        )


class OnACpu(Metered):
    """A card as the start sees it."""

    is_gpu = True
    has_native = False

    def synchronize(self):
        pass


def test_a_start_on_a_gpu_measures_the_pool_and_every_engine_proves_it(tmp_path, monkeypatch):
    shape, card = load(save_tiny(tmp_path)).config, OnACpu(torch.device("cpu"), torch.float32, "A10G", free=[GIB])
    files = [str(tmp_path / "model.safetensors")]
    settings = EngineConfig(shape, files, 300, 8, 0, 2, gpus=1, step_tokens=64, pool_tokens=512, keep_memory=False)
    monkeypatch.setattr(hardware, "detect", lambda settings, rank: card)
    (journal := tmp_path / "journal").touch()
    seat, capacity = RankContext(0, [], tmp_path / "meeting", tmp_path, RankStores.create(), journal), None
    for engines in (1, 2):
        _, capacity = startup.start_engine(
            settings, None, seat, RestartState(capacity), Heartbeat(Heartbeat.blank(8)), None
        )
        assert (capacity.attention, card.spared) == ("gather", [memory_profile.DRIVER_BYTES] * engines)


@pytest.mark.slow
def test_a_gpu_s_room_for_adapters_comes_out_of_the_pool_and_bounds_those_of_the_start(tmp_path, monkeypatch):
    base = save_tiny(tmp_path / "base", max_position_embeddings=64)
    card = OnACpu(torch.device("cpu"), torch.float32, "A10G", free=[memory_profile.MARGIN_BYTES + (4 << 20)])
    monkeypatch.setattr(hardware, "detect", lambda settings, rank: card)
    offered, size = [], startup.sizing.size_kv_cache
    monkeypatch.setattr(
        startup.sizing,
        "size_kv_cache",
        lambda *given, **more: offered.append(more["free_bytes"]) or size(*given, **more),
    )
    (journal := tmp_path / "journal").touch()

    def start(**given):
        files = [str(base / "model.safetensors")]
        settings = EngineConfig(
            load(base).config, files, 300, 8, 0, 1, gpus=1, step_tokens=64, keep_memory=False, **given
        )
        seat = RankContext(0, [], tmp_path / "meeting", tmp_path, RankStores.create(), journal)
        return startup.start_engine(settings, None, seat, RestartState(), Heartbeat(Heartbeat.blank(8)), None)[1]

    listed = {"max_loras": 2, "start_adapters": {"legal": stored(write_adapter(base, tmp_path / "legal"))}}
    without, beside = start(), start(lora_bytes=1 << 20, **listed)
    assert (without.adapter_bytes, beside.adapter_bytes, offered) == (0, 1 << 20, [4 << 20, 3 << 20])
    with pytest.raises(StartError, match=r"'legal' in LORA_ADAPTERS cannot be served: .* raise --lora-memory-mib"):
        start(lora_bytes=1000, **listed)


@pytest.mark.parametrize(
    ("given", "has_cumem", "expandable"),
    [(None, True, True), (None, False, False), ("max_split_size_mb:64", True, False)],
)
def test_segments_are_expandable_where_the_card_can_and_the_user_is_silent(monkeypatch, given, has_cumem, expandable):
    asked, real = [], torch._C._accelerator_setAllocatorSettings
    card = SimpleNamespace(name="A10G", major=8, minor=6, multi_processor_count=80, total_memory=GIB, uuid="0" * 32)
    monkeypatch.setattr(os, "environ", {"PYTORCH_CUDA_ALLOC_CONF": given} if given else {})
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda text: asked.append(text) or real(text))
    monkeypatch.setattr(torch.cuda, "set_device", lambda rank: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda rank: card)
    monkeypatch.setattr(driver, "has_cumem", lambda rank: has_cumem)
    found = hardware.detect(EngineConfig(shape_of(1, 1, 64), [], 1, 1, 0, 1, gpus=2), rank=1)
    assert (found.device.index, found.capability, found.dtype) == (1, 86, torch.bfloat16)
    assert asked == (["expandable_segments:True"] if expandable else [])


def test_pinned_memory_is_freed_only_while_the_device_is_sound(monkeypatch):
    faults, tensor = [], torch.zeros(1)

    def query():
        if faults:
            raise torch.AcceleratorError(faults[0])

    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(query=query))
    monkeypatch.setattr(transfers, "_pinned", [])
    for _ in range(10 * transfers.MAX_PINNED):
        transfers._hold(tensor)
    assert len(transfers._pinned) == transfers.MAX_PINNED
    faults.append("device-side assert triggered")
    with pytest.raises(torch.AcceleratorError):
        transfers._hold(tensor)
    assert len(transfers._pinned) == transfers.MAX_PINNED
