"""Loads a rank's weights. The standby does beforehand as much of that as a fork can inherit."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import structlog
import torch

from mainstay.engine.checkpoint.identity import Originals
from mainstay.engine.device import hardware as devices
from mainstay.engine.device.hardware import Hardware, as_memory_error
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kept_memory.keeper import Keeper
from mainstay.engine.layers.base import Module
from mainstay.engine.loader import readers, weights
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase

log = structlog.get_logger(target="engine")


def host_bytes(config: EngineConfig, value_bytes: int) -> int:
    """Return what all ranks' weights take in host memory."""
    return tensor_parallel.host_bytes(config.model_config, config.shards, value_bytes, config.quantization)


def preload(
    config: EngineConfig, heartbeat: Heartbeat, memory_budget_bytes: int, is_first: bool, stores: list[RankStores]
) -> list[Model | None]:
    """In the standby, return each rank's model, or None for each if they do not fit the memory budget.

    For a CPU the model is ready to run, and is kept in `stores`, where a later standby finds it. For a GPU, which the
    standby must not touch, its weights are in host memory and only need copying. The first standby on a CPU always has
    room, since its engines share its copy and make none.
    """
    ranks = [TensorParallelRank(rank, config.shards) for rank in range(config.shards)]
    on_gpu = config.gpus > 0
    weights.import_code(config.model_config)  # or an engine that loads for itself would wait for transformers
    if on_gpu and config.custom_kernels:
        _import_triton()
    is_read_in_16_bits = config.saved_dtype in ("float16", "bfloat16") and not config.merged_adapter
    value_bytes = 2 if on_gpu and is_read_in_16_bits else 4
    has_room = host_bytes(config, value_bytes) <= memory_budget_bytes or (is_first and not on_gpu)

    def preload_rank(rank: TensorParallelRank) -> Model | None:
        if not on_gpu:
            torch.set_num_threads(config.threads)
            hardware = devices.detect(config)
            keeper = Keeper(hardware, stores[rank.rank]) if config.keep_memory else None
            if has_room:
                return load(config, None, rank, hardware, TensorParallelGroup(), heartbeat, keeper)
            return keeper.find_model() if keeper else None
        if not has_room:
            return None
        model = weights.build(config.model_config, rank)
        list(_read(model, config, heartbeat))
        return model

    # OpenMP's workers do not survive a fork. They belong to the thread that first needs them, and end with it.
    with ThreadPoolExecutor(1) as thread:
        return list(thread.map(preload_rank, ranks))


def load(
    config: EngineConfig,
    preloaded: Model | None,
    rank: TensorParallelRank,
    hardware: Hardware,
    group: TensorParallelGroup,
    heartbeat: Heartbeat,
    keeper: Keeper | None = None,
) -> Model:
    """Return this rank's model, on its device: the kept one, or else the standby's, or else that of the checkpoint."""
    if preloaded and not hardware.is_gpu:
        heartbeat.set(kept_weights=True)
        return preloaded
    if hardware.is_gpu:
        needed_bytes = _gpu_bytes(config, hardware)
        free_bytes = group.all_reduce_min(hardware.free_bytes(config.cuda_memory_fraction))
        where = " on each GPU"
    else:
        needed_bytes = host_bytes(config, hardware.dtype.itemsize)
        free_bytes = config.memory_bytes
        where = ""
    remedy = config.memory_remedy(hardware.is_gpu)
    if keeper and (kept := keeper.find_model()):  # only now, so that every rank has joined the collective above
        heartbeat.set(kept_weights=True)
        return kept
    weight_format = config.quantization.method if config.quantization else hardware.dtype_name
    need = f"the weights need {needed_bytes >> 20} MiB{where} in {weight_format}"
    if needed_bytes > free_bytes and rank.rank == 0:
        free_mib = max(free_bytes, 0) >> 20
        raise StartError(f"{need}, but only {free_mib} MiB of the {hardware.name}'s memory is free: {remedy}")

    heartbeat.set(phase=Phase.LOADING)
    try:
        with as_memory_error():
            model = preloaded or weights.build(config.model_config, rank)
            parts: Iterable[Module] = model.children().values() if preloaded else _read(model, config, heartbeat)
            if keeper is None:
                return weights.to_device(model, parts, hardware, on_part=heartbeat.beat)
            weight_keeper = keeper.weight_keeper(needed_bytes)
            weights.to_device(model, weight_keeper.moving(parts), hardware, on_part=heartbeat.beat)
            return weight_keeper.store(model)
    except MemoryError as error:
        raise StartError(f"{need}, and the {hardware.name} ran out of memory: {remedy}") from error


def _gpu_bytes(config: EngineConfig, hardware: Hardware) -> int:
    local_config = tensor_parallel.local(config.model_config, config.shards)
    vocabulary_tables = 1 if local_config.tied_embeddings else 2
    return tensor_parallel.weight_bytes(local_config, hardware.dtype.itemsize, vocabulary_tables, config.quantization)


def _read(model: Model, config: EngineConfig, heartbeat: Heartbeat) -> Iterator[Module]:
    """Yield the model's parts as they are read, from files that hold the same bytes as at the first start."""
    heartbeat.set(phase=Phase.LOADING)
    originals = Originals(config.identities, heartbeat.beat)
    layers_read = 0
    for part in weights.read(model, readers.open_reader(config, originals)):
        yield part
        heartbeat.beat()
        if part in model.layers:
            layers_read += 1
            log.info("Loading", done=layers_read, total=len(model.layers), unit="layers", rank=model.rank.rank)
    originals.check_undisturbed()


def _import_triton() -> None:
    with suppress(ImportError):  # the engine will say what is missing
        import_module("mainstay.engine.kernels.triton.attention")
        import_module("triton.runtime.cache").triton_key()  # hashes Triton's library, which takes a second
