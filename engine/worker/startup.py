"""Starts an engine in a process that the standby has forked: `start_engine` on rank 0, `run_follower` on the others."""

import time
from typing import NoReturn

import structlog
import torch
from msgspec import structs

from mainstay.engine.core.engine import Engine
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.speculation import FREE_STEP_TOKENS, Speculator
from mainstay.engine.device import hardware as devices
from mainstay.engine.distributed import rendezvous, rpc, transport
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels import selection
from mainstay.engine.kv_cache import capacity as sizing
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.loader import load
from mainstay.engine.models.decoder import Decoder
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase
from mainstay.engine.protocol.messages import Capacity, Failure, Sampling, Submit
from mainstay.engine.sampling.grammar import GrammarCompiler
from mainstay.engine.worker import memory_profile
from mainstay.engine.worker.model_runner import ModelRunner
from mainstay.engine.worker.worker import Worker, WorkerConfig, kv_cache_config

log = structlog.get_logger(target="engine")

_WARM_UP_CLIENT = -1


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
    preloaded: Decoder | None,
    context: RankContext,
    restart_state: RestartState,
    heartbeat: Heartbeat,
    grammar_compiler: GrammarCompiler | None,
) -> tuple[Engine, Capacity]:
    """Build an engine, and prove it on a request.

    The first engine chooses the kernels and sizes the KV cache. A replacement inherits both from `restart_state`.
    """
    stopwatch = _Stopwatch()
    inherited = restart_state.capacity
    is_first = inherited is None
    worker = _build_worker(config, preloaded, context, heartbeat, stopwatch, inherited.transport if inherited else None)
    worker = rpc.on_all_ranks(worker, context)

    if inherited:
        selection.confirm(worker, _worker_config(inherited))
    capacity = _with_transport(inherited or _choose_capacity(worker, config, context), worker.group)
    stopwatch.end("checks")

    worker.open(_worker_config(capacity))
    stopwatch.end("pool_and_graphs")

    if worker.model.hardware.is_gpu:
        memory_profile.prove_cache(worker, config, capacity, is_first)
    engine = _build_engine(worker, config, restart_state, heartbeat, capacity, grammar_compiler)
    _warm_up(engine, prompt_tokens=1)
    if is_first:  # this gives the watchdog its first measure of a large step
        _warm_up(engine, prompt_tokens=min(capacity.max_input_tokens, capacity.step_tokens // 2 + 1))
    stopwatch.end("warm_up")

    if is_first:
        heartbeat.set(once_ms=stopwatch.milliseconds["checks_ms"])
    log.info(
        "Engine started",
        weights_were_prepared=preloaded is not None,
        quantization=config.quantization.method if config.quantization else None,
        **stopwatch.milliseconds,
    )
    return engine, capacity


def run_follower(
    config: EngineConfig, preloaded: Decoder | None, context: RankContext, heartbeat: Heartbeat
) -> NoReturn:
    """Build a worker, and then make the calls that rank 0 sends."""
    worker = _build_worker(config, preloaded, context, heartbeat, _Stopwatch())
    heartbeat.set(phase=Phase.IDLE)
    rpc.serve_calls(worker, context, heartbeat.beat)


def _build_worker(
    config: EngineConfig,
    preloaded: Decoder | None,
    context: RankContext,
    heartbeat: Heartbeat,
    stopwatch: _Stopwatch,
    inherited_transport: str | None = None,
) -> Worker:
    """Take this rank's device, join the other ranks, and load the weights."""
    torch.set_num_threads(max(config.threads // config.shards, 1))
    rank = TensorParallelRank(context.rank, config.shards)
    hardware = devices.detect(config, context.rank)
    if hardware.uuid:
        heartbeat.set_gpu(hardware.uuid)
    hardware.synchronize()  # makes the CUDA context
    group = rendezvous.join(rank, hardware, context, inherited_transport, lambda: heartbeat.add("collectives_entered"))
    stopwatch.end("device")
    model = load.load(config, preloaded, rank, hardware, group, heartbeat)
    stopwatch.end("weights")
    heartbeat.set(phase=Phase.WARMING)
    return Worker(model, group, config.max_batch_size, heartbeat.beat)


def _choose_capacity(worker: Worker, config: EngineConfig, context: RankContext) -> Capacity:
    """Choose the kernels, and then size the KV cache by the memory that they leave."""
    hardware = worker.model.hardware
    worker_config, failed_kernels = selection.select(worker, config, context.crash_notes)
    token_bytes = kv_cache_config(worker.model, worker_config).token_bytes
    if hardware.is_gpu:
        step_tokens = sizing.step_tokens(config, "cuda")
        free_bytes = memory_profile.bytes_for_cache(worker, config, worker_config, step_tokens, token_bytes)
    else:  # all ranks share the host's memory
        token_bytes *= config.shards
        free_bytes = config.memory_bytes - load.host_bytes(config, hardware.dtype.itemsize)
    capacity = sizing.size_kv_cache(
        config,
        free_bytes=free_bytes,
        token_bytes=token_bytes,
        page_tokens=worker_config.page_tokens,
        device=hardware.device.type,
        device_name=hardware.name,
        dtype=hardware.dtype_name,
        attention=worker_config.attention,
        fused_kernels=worker_config.fused_kernels,
        graph_rows=worker_config.graph_rows,
    )
    return structs.replace(capacity, degraded=failed_kernels)


def _with_transport(capacity: Capacity, group: TensorParallelGroup) -> Capacity:
    """Record the ranks' transport. A replacement may have had to take a slower one than the first engine."""
    capacity = structs.replace(capacity, transport=group.transport)
    if not group.fell_back:
        return capacity
    degraded = tuple(dict.fromkeys((*capacity.degraded, transport.NCCL)))
    graph_rows = capacity.graph_rows if group.stays_on_device else ()
    return structs.replace(capacity, degraded=degraded, graph_rows=graph_rows)


def _worker_config(capacity: Capacity) -> WorkerConfig:
    return WorkerConfig(
        attention=capacity.attention,
        page_tokens=capacity.page_tokens,
        pages=capacity.pages,
        longest_context=capacity.max_total_tokens,
        fused_kernels=capacity.fused_kernels,
        graph_rows=capacity.graph_rows,
    )


def _build_engine(
    worker: Worker,
    config: EngineConfig,
    restart_state: RestartState,
    heartbeat: Heartbeat,
    capacity: Capacity,
    grammar_compiler: GrammarCompiler | None,
) -> Engine:
    kv_cache = KVCacheManager(worker.attention.cache.config, config.prefix_caching, config.model_config.long_rope_after)
    scheduler = Scheduler(kv_cache, capacity.step_tokens, config.max_batch_size)
    speculator = (
        Speculator(scheduler, config.speculate, FREE_STEP_TOKENS[capacity.device]) if config.speculate else None
    )
    return Engine(
        scheduler,
        ModelRunner(worker, config.vocab_size),
        heartbeat,
        restart_state,
        clock=time.monotonic,
        overlap=worker.model.hardware.is_gpu if config.overlap is None else config.overlap,
        speculator=speculator,
        compile_grammar=grammar_compiler,
    )


def _warm_up(engine: Engine, prompt_tokens: int) -> None:
    """Run one request through the whole engine loop."""
    request = Submit(
        ticket=1,
        key=0,
        fingerprint=0,
        tokens=[index % engine.runner.vocab_size for index in range(prompt_tokens)],
        prompt_length=prompt_tokens,
        max_length=prompt_tokens + 1,
        sampling=Sampling(temperature=1.0, top_p=0.9, logprobs=True),
    )
    engine.connect(_WARM_UP_CLIENT)
    engine.submit(_WARM_UP_CLIENT, request)
    while engine.scheduler.waiting or engine.scheduler.running:
        for event in engine.step().get(_WARM_UP_CLIENT, []):
            if isinstance(event, Failure):
                raise StartError(f"the model failed its first request: {event.message}")
    engine.disconnect(_WARM_UP_CLIENT)
