"""The entry points of an engine's processes: `start` for the first rank, and `follow` for the others."""

import time
from typing import NoReturn

import structlog
import torch
from msgspec import structs

from mainstay.engine.attention import BACK_ENDS
from mainstay.engine.core.engine import Engine
from mainstay.engine.core.scheduler import Scheduler, SpeculativeConfig
from mainstay.engine.device import hardware
from mainstay.engine.distributed import rendezvous, rpc, tensor_parallel, transport
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.kernels import selection
from mainstay.engine.kv_cache import capacity as limits
from mainstay.engine.kv_cache.page_pool import PagePool
from mainstay.engine.loader import load
from mainstay.engine.loader.load import Prepared
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase
from mainstay.engine.protocol.messages import Capacity, Failure, Sampling, Submit
from mainstay.engine.sampling.grammar import GrammarCompiler
from mainstay.engine.worker import memory_profile
from mainstay.engine.worker.model_runner import ModelRunner
from mainstay.engine.worker.worker import Worker, WorkerConfig

log = structlog.get_logger(target="engine")


class _Laps(dict[str, int]):
    def __init__(self) -> None:
        self._last = time.monotonic()

    def end(self, name: str) -> None:
        began, self._last = self._last, time.monotonic()
        self[f"{name}_ms"] = round((self._last - began) * 1000)


def start(
    settings: EngineConfig,
    prepared: Prepared,
    seat: RankContext,
    orders: RestartState,
    heartbeat: Heartbeat,
    compiler: GrammarCompiler | None,
) -> tuple[Engine, Capacity]:
    """Build an engine and prove it on a request."""
    laps = _Laps()
    inherited = orders.capacity.transport if orders.capacity else None
    shard = rpc.lead(_shard(settings, prepared, seat, heartbeat, laps, inherited), seat)
    if capacity := orders.capacity:
        selection.confirm(shard, _layout(capacity))
    else:
        selected = selection.select(shard, settings, seat.lasting)
        capacity = structs.replace(_settle(shard, settings, selected.layout), degraded=selected.failed)
    capacity = _with_transport(capacity, shard)
    laps.end("checks")
    shard.open(_layout(capacity))
    laps.end("pool_and_graphs")
    if shard.model.hardware.is_gpu:
        memory_profile.prove_pool(shard, settings, capacity, first=orders.capacity is None)
    pool = PagePool(capacity.pages, capacity.page_tokens)
    speculation = SpeculativeConfig(settings.speculate, limits.GUESSING_STEP_TOKENS[capacity.device])
    scheduler = Scheduler(
        pool,
        capacity.step_tokens,
        settings.max_rows,
        settings.prefix_caching,
        settings.model_config.short_tokens,
        speculation,
    )
    overlap = shard.model.hardware.is_gpu if settings.overlap is None else settings.overlap
    runner = ModelRunner(shard, settings.token_ids)
    engine = Engine(scheduler, runner, heartbeat, orders, time.monotonic, overlap=overlap, compile_grammar=compiler)
    _warm_up(engine, prompt_tokens=1)
    if orders.capacity is None:  # gives the watchdog its first measure of a large step
        _warm_up(engine, prompt_tokens=min(capacity.max_input_tokens, capacity.step_tokens // 2 + 1))
    laps.end("warm_up")
    if orders.capacity is None:
        heartbeat.set(once_ms=laps["checks_ms"])
    method = settings.quantization.method if settings.quantization else None
    log.info("Engine started", weights_were_prepared=prepared is not None, quantization=method, **laps)
    return engine, capacity


def follow(settings: EngineConfig, prepared: Prepared, seat: RankContext, heartbeat: Heartbeat) -> NoReturn:
    shard = _shard(settings, prepared, seat, heartbeat, _Laps())
    heartbeat.set(phase=Phase.IDLE)
    rpc.follow(shard, seat, heartbeat.beat)


def _shard(
    settings: EngineConfig,
    prepared: Prepared,
    seat: RankContext,
    heartbeat: Heartbeat,
    laps: _Laps,
    inherited: str | None = None,
) -> Worker:
    torch.set_num_threads(max(settings.threads // settings.shards, 1))
    share, found = tensor_parallel.TensorParallelRank(seat.rank, settings.shards), hardware.detect(settings, seat.rank)
    if found.uuid:
        heartbeat.set_gpu(found.uuid)
    found.synchronize()  # makes the CUDA context
    joined = rendezvous.join(share, found, seat, inherited, lambda: heartbeat.add("collectives_entered"))
    laps.end("device")
    decoder = load.load(settings, prepared, share, found, joined, heartbeat)
    laps.end("weights")
    heartbeat.set(phase=Phase.WARMING)
    return Worker(decoder, joined, settings.max_rows, heartbeat.beat)


def _settle(shard: Worker, settings: EngineConfig, layout: WorkerConfig) -> Capacity:
    found = shard.model.hardware
    token_bytes = BACK_ENDS[layout.attention].token_bytes(shard.model.shape, found)
    if found.is_gpu:
        free_bytes = memory_profile.room_for_pool(
            shard, settings, layout, limits.step_tokens(settings, "cuda"), token_bytes
        )
    else:  # all ranks share the host's memory
        token_bytes *= settings.shards
        free_bytes = settings.memory_bytes - load.host_bytes(settings, found.dtype.itemsize)
    return limits.settle(
        settings,
        free_bytes=free_bytes,
        token_bytes=token_bytes,
        page_tokens=layout.page_tokens,
        device=found.device.type,
        device_name=found.name,
        dtype=found.dtype_name,
        attention=layout.attention,
        fused_kernels=layout.fused_kernels,
        graph_rows=layout.graph_rows,
    )


def _with_transport(capacity: Capacity, shard: Worker) -> Capacity:
    """A replacement may have had to take a slower transport than the first engine."""
    capacity = structs.replace(capacity, transport=shard.transport)
    if not shard.transport_fell_back:
        return capacity
    degraded = tuple(dict.fromkeys((*capacity.degraded, transport.NCCL)))
    return structs.replace(capacity, degraded=degraded, graph_rows=capacity.graph_rows if shard.can_capture else ())


def _layout(capacity: Capacity) -> WorkerConfig:
    return WorkerConfig(
        capacity.attention,
        capacity.page_tokens,
        capacity.pages,
        capacity.max_total_tokens,
        capacity.fused_kernels,
        capacity.graph_rows,
    )


def _warm_up(engine: Engine, prompt_tokens: int) -> None:
    client, sampling = -1, Sampling(temperature=1.0, top_p=0.9, logprobs=True)
    engine.connect(client)
    tokens = [index % engine.runner.token_ids for index in range(prompt_tokens)]
    engine.submit(client, Submit(1, 0, 0, tokens, prompt_tokens, prompt_tokens + 1, sampling=sampling))
    while engine.scheduler.waiting or engine.scheduler.running:
        for event in engine.step().get(client, []):
            if isinstance(event, Failure):
                raise StartError(f"the model failed its first request: {event.message}")
    engine.disconnect(client)
