"""Brings a rank's weights to its device, doing beforehand, in the standby, as much as can be shared by a fork."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import structlog
import torch

from mainstay.engine.checkpoint.identity import Originals
from mainstay.engine.device import hardware
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.loader import readers, slices
from mainstay.engine.loader.slices import LayerSlice, Slice
from mainstay.engine.models import decoder
from mainstay.engine.models.decoder import Decoder
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase
from mainstay.engine.worker.model_runner import as_memory_error

log = structlog.get_logger(target="engine")

Prepared = Decoder | Slice | None


def host_bytes(settings: EngineConfig, value_bytes: int) -> int:
    return tensor_parallel.host_bytes(settings.model_config, settings.shards, value_bytes, settings.quantization)


def prepare(settings: EngineConfig, heartbeat: Heartbeat, spare_bytes: int, first: bool) -> list[Prepared]:
    """For each rank: packed weights on a CPU, and for a GPU, which must stay untouched, slices that only need copying.

    Where `spare_bytes` is too little, each engine reads the files. The `first` standby on a CPU always has room,
    since its engines will share its copy and make none.
    """
    shares = [TensorParallelRank(rank, settings.shards) for rank in range(settings.shards)]
    gpu = settings.gpus > 0
    value_bytes = 2 if gpu and settings.saved_dtype in ("float16", "bfloat16") else 4
    if gpu and settings.custom_kernels:
        with suppress(ImportError):  # the engine will say what is missing
            import_module("mainstay.engine.kernels.triton.attention")
            import_module("triton.runtime.cache").triton_key()  # hashes Triton's library, which takes a second
    if host_bytes(settings, value_bytes) > spare_bytes and (gpu or not first):
        return [None] * len(shares)

    def for_rank(share: TensorParallelRank) -> Prepared:
        if gpu:
            saved = _read(settings, share, heartbeat)
            return saved._replace(layers=list(saved.layers))
        torch.set_num_threads(settings.threads)
        return load(settings, None, share, hardware.detect(settings), TensorParallelGroup(), heartbeat)

    # OpenMP's workers do not survive a fork. They belong to the thread that first needs them, and end with it.
    with ThreadPoolExecutor(1) as thread:
        return list(thread.map(for_rank, shares))


def load(
    settings: EngineConfig,
    prepared: Prepared,
    share: TensorParallelRank,
    found: Hardware,
    group: TensorParallelGroup,
    heartbeat: Heartbeat,
) -> Decoder:
    if isinstance(prepared, Decoder):
        return prepared
    shape = settings.model_config
    if found.is_gpu:
        own, tables = tensor_parallel.local(shape, share.ranks), 2 - shape.tied_embeddings
        needed = tensor_parallel.weight_bytes(own, found.dtype.itemsize, tables, settings.quantization)
        free = group.least(found.free_bytes(settings.cuda_memory_fraction))
        remedy = "use more GPUs (--num-shard) or larger ones"
    else:
        needed, free = host_bytes(settings, found.dtype.itemsize), settings.memory_bytes
        remedy = "use a machine with more memory"
    form = settings.quantization.method if settings.quantization else found.dtype_name
    need = f"the weights need {needed >> 20} MiB{' on each GPU' * found.is_gpu} in {form}"
    if needed > free and share.rank == 0:
        raise StartError(f"{need}, but only {max(free, 0) >> 20} MiB of the {found.name}'s memory is free: {remedy}")
    heartbeat.set(phase=Phase.LOADING)
    try:
        with as_memory_error():
            return decoder.to_device(prepared or _read(settings, share, heartbeat), found, heartbeat.beat)
    except MemoryError as error:
        raise StartError(f"{need}, and the {found.name} ran out of memory: {remedy}") from error


def _read(settings: EngineConfig, share: TensorParallelRank, heartbeat: Heartbeat) -> Slice:
    heartbeat.set(phase=Phase.LOADING)
    originals = Originals(settings.identities, heartbeat.beat)
    saved = slices.read(settings.model_config, readers.open_reader(settings, originals), share)

    def reported() -> Iterator[LayerSlice]:
        for done, layer in enumerate(saved.layers, 1):
            yield layer
            heartbeat.beat()
            log.info("Loading", done=done, total=saved.shape.layers, unit="layers", rank=share.rank)
        originals.check_undisturbed()

    return saved._replace(layers=reported())
