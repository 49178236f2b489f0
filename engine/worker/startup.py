"""Starts an engine in a process that the standby has forked: `start_engine` on rank 0, `run_follower` on the others."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import structlog
import torch
from msgspec import structs

from mainstay.engine.core.adapter_slots import AdapterSlots
from mainstay.engine.core.engine import Engine
from mainstay.engine.core.image_queue import ImageQueue
from mainstay.engine.core.resumption import ARRIVAL_SECONDS
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.speculation import FREE_STEP_TOKENS, Speculator
from mainstay.engine.device import hardware as devices
from mainstay.engine.distributed import rendezvous, rpc, symmetric, transport
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kept_memory import keeper as keeping
from mainstay.engine.kept_memory.keeper import Keeper
from mainstay.engine.kernels import selection
from mainstay.engine.kv_cache import capacity as sizing
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.kv_cache.kept_pages import KeptCache
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.loader import load
from mainstay.engine.lora import memory as adapter_memory
from mainstay.engine.lora.slots import AdapterLimits
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase
from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.sampling import token_counts
from mainstay.engine.sampling.grammar import GrammarCompiler
from mainstay.engine.vision.encoding import TowerEncoding
from mainstay.engine.worker import image_memory, memory_profile, spare, warm_up
from mainstay.engine.worker.model_runner import ModelRunner
from mainstay.engine.worker.worker import Worker, WorkerConfig, kv_cache_config

log = structlog.get_logger(target="engine")

_STAGES_NOT_IN_A_HEAL = ("checks", "mixed_graphs", "adapters")


class _Stopwatch:
    """Times the stages of a start, for its log line."""

    def __init__(self) -> None:
        self.milliseconds: dict[str, int] = {}
        self._stage_began_at = time.monotonic()

    def end(self, stage: str) -> None:
        now = time.monotonic()
        self.milliseconds[f"{stage}_ms"] = round((now - self._stage_began_at) * 1000)
        self._stage_began_at = now


def start_engine(
    config: EngineConfig,
    preloaded: Model | None,
    context: RankContext,
    restart_state: RestartState,
    heartbeat: Heartbeat,
    grammar_compiler: GrammarCompiler | None,
    wait_for_promotion: Callable[[], RestartState] | None = None,
) -> tuple[Engine, Capacity]:
    """Build an engine, and prove it on a request.

    The first engine chooses the kernels and sizes the KV cache. A replacement inherits both from `restart_state`, and
    until its last stage touches no page that a request may hold. So a spare engine can get that far beside the serving
    one, and `wait_for_promotion` there.
    """
    stopwatch = _Stopwatch()
    inherited = restart_state.capacity
    is_first = inherited is None
    worker, keeper = _build_worker(config, preloaded, context, restart_state, heartbeat, stopwatch)
    worker = rpc.on_all_ranks(worker, context)
    is_gpu = worker.model.hardware.is_gpu

    if inherited:
        selection.confirm(worker, _worker_config(inherited))
    capacity = inherited or _choose_capacity(worker, config, context, keeps_memory=keeper is not None)
    if wait_for_promotion:
        _check_spare(worker, keeper, capacity)
    capacity = _with_transport(capacity, worker.group)
    stopwatch.end("checks")

    worker.open(_worker_config(capacity))
    heartbeat.set(kept_cache=keeper is not None and keeper.found_cache)
    stopwatch.end("pool_and_graphs")

    if capacity.graph_tokens:
        # Callers are waiting for a replacement, or for a spare once it is promoted. Those capture as they serve.
        while (is_first or heartbeat.read().is_spare) and worker.capture_mixed_graph():
            pass
        stopwatch.end("mixed_graphs")

    if is_gpu and not wait_for_promotion:  # a spare has no room for a large step until the serving engine is gone
        capacity = structs.replace(
            capacity, allocator_bytes=memory_profile.prove_cache(worker, config, capacity, is_first)
        )
    runner = ModelRunner(worker, config.vocab_size)
    warm_up.on_padding_page(runner, heartbeat, _overlaps(config, worker))
    if is_first:  # this gives the watchdog its first measure of a large step
        prompt_tokens = min(capacity.max_input_tokens, capacity.step_tokens // 2 + 1)
        warm_up.on_empty_cache(runner, heartbeat, _overlaps(config, worker), prompt_tokens)
    stopwatch.end("warm_up")

    adapter_slots = _adapter_slots(worker, config, capacity)
    if is_first and adapter_slots and config.start_adapters:
        warm_up.under_adapters(runner, heartbeat, adapter_slots, config.start_adapters)
        stopwatch.end("adapters")

    if is_first:
        heartbeat.set(once_ms=sum(stopwatch.milliseconds.get(f"{stage}_ms", 0) for stage in _STAGES_NOT_IN_A_HEAL))
    log.info(
        "Spare engine started" if wait_for_promotion else "Engine started",
        weights_were_prepared=preloaded is not None,
        weights_were_kept=bool(heartbeat.read().kept_weights),
        quantization=config.quantization.method if config.quantization else None,
        **stopwatch.milliseconds,
    )
    if wait_for_promotion:
        worker.release_cached_memory()
        restart_state = wait_for_promotion()
        if is_gpu:
            memory_profile.cap_promoted(worker, config, capacity)
    if adapter_slots and not is_first:
        resumed_by = time.monotonic() + ARRIVAL_SECONDS
        adapter_slots.expects_resumes = lambda: time.monotonic() < resumed_by
    engine = _build_engine(runner, config, context, restart_state, heartbeat, capacity, grammar_compiler, adapter_slots)
    return engine, capacity


def run_follower(
    config: EngineConfig,
    preloaded: Model | None,
    context: RankContext,
    restart_state: RestartState,
    heartbeat: Heartbeat,
) -> NoReturn:
    """Build a worker, and then make the calls that rank 0 sends."""
    worker, _ = _build_worker(config, preloaded, context, restart_state, heartbeat, _Stopwatch())
    heartbeat.set(phase=Phase.IDLE)
    rpc.serve_calls(worker, context, heartbeat.beat)


def _build_worker(
    config: EngineConfig,
    preloaded: Model | None,
    context: RankContext,
    restart_state: RestartState,
    heartbeat: Heartbeat,
    stopwatch: _Stopwatch,
) -> tuple[Worker, Keeper | None]:
    """Take this rank's device, join the other ranks, and load the weights. There is a keeper if memory is kept."""
    inherited = restart_state.capacity
    if not restart_state.trusts_memory:
        keeping.let_go(context.stores, on_gpu=config.gpus > 0)
        os.truncate(context.journal_file, 0)
    torch.set_num_threads(max(config.threads // config.shards, 1))
    rank = TensorParallelRank(context.rank, config.shards)
    hardware = devices.detect(config, context.rank)
    if hardware.uuid:
        heartbeat.set_gpu(hardware.uuid)
    hardware.synchronize()  # makes the CUDA context
    transport_name = inherited.transport if inherited else None
    group = rendezvous.join(rank, hardware, context, transport_name, lambda: heartbeat.add("collectives_entered"))
    if inherited:
        keeps_memory = inherited.keeps_memory
    else:
        passes_here = config.keep_memory and keeping.passes_proof(
            hardware, context.crash_notes / f"keeping-{rank.rank}"
        )
        keeps_memory = bool(group.all_reduce_min(passes_here))
    keeper = Keeper(hardware, context.stores) if keeps_memory else None
    stopwatch.end("device")
    model = load.load(config, preloaded, rank, hardware, group, heartbeat, keeper)
    stopwatch.end("weights")
    heartbeat.set(phase=Phase.WARMING)
    allocate_kept = keeper.cache_buffer if keeper else storage.allocate
    limits = AdapterLimits(config.max_loras, config.max_lora_rank, config.vocab_size) if config.max_loras else None
    return Worker(model, group, config.max_batch_size, heartbeat.beat, allocate_kept, limits), keeper


def _choose_capacity(worker: Worker, config: EngineConfig, context: RankContext, keeps_memory: bool) -> Capacity:
    """Choose the kernels, and then size the KV cache by the memory that they and a spare engine leave."""
    hardware = worker.model.hardware
    worker_config, failed_kernels = selection.select(worker, config, context.crash_notes)
    cache = kv_cache_config(worker.model, worker_config)
    token_bytes = cache.token_bytes
    unpadded_token_bytes = cache.unpadded_token_bytes
    state_bytes = cache.state_bytes
    if hardware.is_gpu:
        step_tokens = sizing.largest_step(config, "cuda")
        free_bytes, spare_bytes = memory_profile.measure(worker, config, worker_config, step_tokens)
    else:  # all ranks share the host's memory
        token_bytes *= config.shards
        unpadded_token_bytes *= config.shards
        state_bytes *= config.shards
        free_bytes = config.memory_bytes - load.host_bytes(config, hardware.dtype.itemsize)
        free_bytes -= token_counts.table_bytes(config.max_batch_size, config.vocab_size, hardware)
        spare_bytes = 0
    adapter_bytes = 0
    if worker.adapters and hardware.is_gpu:
        cache_bytes = free_bytes - sizing.LEAST_STATE_SLOTS * state_bytes
        adapter_bytes = adapter_memory.reserved_bytes(config, worker.adapters.unit_bytes, cache_bytes, token_bytes)
        free_bytes -= adapter_bytes
    room_tokens = (free_bytes - sizing.LEAST_STATE_SLOTS * state_bytes) // max(token_bytes, 1)
    cost_tokens = spare_bytes // max(token_bytes, 1) + cache.page_tokens  # the cache is rounded down to whole pages
    has_spare = spare.is_wanted(config, hardware, keeps_memory, cost_tokens, room_tokens)
    if not has_spare:
        spare_bytes = 0
    capacity = sizing.size_kv_cache(
        config,
        free_bytes=free_bytes - spare_bytes,
        token_bytes=token_bytes,
        unpadded_token_bytes=unpadded_token_bytes,
        state_bytes=state_bytes,
        windows=cache.windows,
        page_tokens=worker_config.page_tokens,
        device=hardware.device.type,
        device_name=hardware.name,
        dtype=hardware.dtype_name,
        attention=worker_config.attention,
        fused_kernels=worker_config.fused_kernels,
        graph_rows=worker_config.graph_rows,
    )
    return structs.replace(
        capacity,
        graph_tokens=worker_config.graph_tokens,
        degraded=failed_kernels,
        keeps_memory=keeps_memory,
        has_spare=has_spare,
        spare_bytes=spare_bytes,
        adapter_bytes=adapter_bytes,
        kv_cache_dtype=config.kv_cache_dtype,
    )


def _check_spare(worker: Worker, keeper: Keeper | None, capacity: Capacity) -> None:
    """Refuse to be a spare that would serve worse than a fresh engine."""
    if worker.group.transport != capacity.transport:
        raise StartError("a spare engine's ranks could only be joined by a slower way than the serving engine's")
    if not (keeper and keeper.has_cache()):
        raise StartError("a spare engine needs the serving engine's KV cache, which could not be kept")


def _with_transport(capacity: Capacity, group: TensorParallelGroup) -> Capacity:
    """Record the ranks' transport. A replacement may have had to take a slower one than the first engine."""
    capacity = structs.replace(capacity, transport=group.transport)
    if not (group.fell_back or group.symmetric_failed):
        return capacity
    lost = transport.NCCL if group.fell_back else symmetric.NAME
    degraded = tuple(dict.fromkeys((*capacity.degraded, lost)))
    if not group.stays_on_device:
        capacity = structs.replace(capacity, graph_rows=(), graph_tokens=())
    return structs.replace(capacity, degraded=degraded)


def _worker_config(capacity: Capacity) -> WorkerConfig:
    return WorkerConfig(
        attention=capacity.attention,
        page_tokens=capacity.page_tokens,
        pages=capacity.pages,
        longest_context=capacity.max_total_tokens,
        fused_kernels=capacity.fused_kernels,
        graph_rows=capacity.graph_rows,
        graph_tokens=capacity.graph_tokens,
        is_kept=capacity.keeps_memory,
        state_slots=capacity.state_slots,
    )


def _overlaps(config: EngineConfig, worker: Worker) -> bool:
    return worker.model.hardware.is_gpu if config.overlap is None else config.overlap


def _adapter_slots(worker: Worker, config: EngineConfig, capacity: Capacity) -> AdapterSlots | None:
    if not worker.adapters:
        return None
    memory_bytes = capacity.adapter_bytes if worker.model.hardware.is_gpu else config.lora_bytes or sys.maxsize
    return AdapterSlots(worker, config.max_loras, memory_bytes)


def _build_engine(
    runner: ModelRunner,
    config: EngineConfig,
    context: RankContext,
    restart_state: RestartState,
    heartbeat: Heartbeat,
    capacity: Capacity,
    grammar_compiler: GrammarCompiler | None,
    adapter_slots: AdapterSlots | None,
) -> Engine:
    """Take over the KV cache. The engine before this one must have been reaped."""
    cache_config = runner.worker.cache_config
    kept = None
    if capacity.keeps_memory:
        journal = Journal.open(
            context.journal_file, cache_config.pool_pages, capacity.page_tokens, capacity.state_slots
        )
        kept = KeptCache(journal, runner.read_checksums, runner.read_state_checksums)
    kv_cache = KVCacheManager(cache_config, config.prefix_caching, config.model_config.long_rope_after, kept)
    scheduler = Scheduler(
        kv_cache,
        capacity.step_tokens,
        config.max_batch_size,
        config.model_config.two_way_tokens,
        sizing.grown_step_tokens(config, capacity.device),
    )
    model = runner.worker.model
    images = None
    if model.tower:
        most_tokens = image_memory.most_tokens(runner.worker, config, capacity)
        encoder = partial(TowerEncoding, model.tower, model.hardware, heartbeat.beat, most_tokens=most_tokens)
        images = ImageQueue(encoder)
    speculator = (
        Speculator(scheduler, config.speculate, FREE_STEP_TOKENS[capacity.device]) if config.speculate else None
    )
    return Engine(
        scheduler,
        runner,
        heartbeat,
        restart_state,
        clock=time.monotonic,
        overlap=_overlaps(config, runner.worker),
        speculator=speculator,
        compile_grammar=grammar_compiler,
        adapter_slots=adapter_slots,
        images=images,
    )
