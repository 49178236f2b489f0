"""Brings a rank's weights to its device, doing beforehand, in the standby, as much as can be shared by a fork."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import structlog
import torch

from engine import formats, hardware, model, slices, split
from engine.group import Group
from engine.hardware import Hardware
from engine.identity import Originals
from engine.model import Decoder
from engine.progress import Board, Phase
from engine.runner import as_memory_error
from engine.settings import EngineSettings, StartError
from engine.slices import LayerSlice, Slice
from engine.split import Share

log = structlog.get_logger(target="engine")

Prepared = Decoder | Slice | None


def host_bytes(settings: EngineSettings, value_bytes: int) -> int:
    return split.host_bytes(settings.architecture, settings.shards, value_bytes, settings.quantization)


def prepare(settings: EngineSettings, board: Board, spare_bytes: int, first: bool) -> list[Prepared]:
    """For each rank: packed weights on a CPU, and for a GPU, which must stay untouched, slices that only need copying.

    Where `spare_bytes` is too little, each engine reads the files. The `first` standby on a CPU always has room,
    since its engines will share its copy and make none.
    """
    shares = [Share(rank, settings.shards) for rank in range(settings.shards)]
    gpu = settings.gpus > 0
    value_bytes = 2 if gpu and settings.saved_dtype in ("float16", "bfloat16") else 4
    if gpu and settings.custom_kernels:
        with suppress(ImportError):  # the engine will say what is missing
            import_module("engine.kernels.attention")
            import_module("triton.runtime.cache").triton_key()  # hashes Triton's library, which takes a second
    if host_bytes(settings, value_bytes) > spare_bytes and (gpu or not first):
        return [None] * len(shares)

    def for_rank(share: Share) -> Prepared:
        if gpu:
            saved = _read(settings, share, board)
            return saved._replace(layers=list(saved.layers))
        torch.set_num_threads(settings.threads)
        return load(settings, None, share, hardware.detect(settings), Group(), board)

    # OpenMP's workers do not survive a fork. They belong to the thread that first needs them, and end with it.
    with ThreadPoolExecutor(1) as thread:
        return list(thread.map(for_rank, shares))


def load(
    settings: EngineSettings, prepared: Prepared, share: Share, found: Hardware, group: Group, board: Board
) -> Decoder:
    if isinstance(prepared, Decoder):
        return prepared
    shape = settings.architecture
    if found.is_gpu:
        own, tables = split.local(shape, share.ranks), 2 - shape.tied_embeddings
        needed = split.weight_bytes(own, found.dtype.itemsize, tables, settings.quantization)
        free = group.least(found.free_bytes(settings.cuda_memory_fraction))
        remedy = "use more GPUs (--num-shard) or larger ones"
    else:
        needed, free = host_bytes(settings, found.dtype.itemsize), settings.memory_bytes
        remedy = "use a machine with more memory"
    form = settings.quantization.method if settings.quantization else found.dtype_name
    need = f"the weights need {needed >> 20} MiB{' on each GPU' * found.is_gpu} in {form}"
    if needed > free and share.rank == 0:
        raise StartError(f"{need}, but only {max(free, 0) >> 20} MiB of the {found.name}'s memory is free: {remedy}")
    board.show(phase=Phase.LOADING)
    try:
        with as_memory_error():
            return model.place(prepared or _read(settings, share, board), found, board.beat)
    except MemoryError as error:
        raise StartError(f"{need}, and the {found.name} ran out of memory: {remedy}") from error


def _read(settings: EngineSettings, share: Share, board: Board) -> Slice:
    board.show(phase=Phase.LOADING)
    originals = Originals(settings.identities, board.beat)
    saved = slices.read(settings.architecture, formats.open_source(settings, originals), share)

    def reported() -> Iterator[LayerSlice]:
        for done, layer in enumerate(saved.layers, 1):
            yield layer
            board.beat()
            log.info("Loading", done=done, total=saved.shape.layers, unit="layers", rank=share.rank)
        originals.check_undisturbed()

    return saved._replace(layers=reported())
