"""One rank's kept memory: proves that it works, finds what earlier engines left, and lets go of it for a cold start."""

import os
from importlib import import_module

import structlog
import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware, is_device_fault
from mainstay.engine.kept_memory import weights
from mainstay.engine.kept_memory.base import Memory, Segment
from mainstay.engine.kept_memory.host import HostMemory
from mainstay.engine.kept_memory.weights import WeightKeeper
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.spec import KVCacheConfig
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.crash_notes import Note
from mainstay.engine.protocol.fd_store import FdStore, RankStores

log = structlog.get_logger(target="engine")

CANNOT_KEEP = "Memory cannot be kept through a heal, so each heal will recompute its requests"
_PROOF_BYTES = 251  # each has a value of its own


def memory_of(hardware: Hardware) -> Memory:
    if not hardware.is_gpu:
        return HostMemory()
    memory: Memory = import_module("mainstay.engine.kept_memory.cuda").CudaMemory(hardware.device.index or 0)
    return memory


def let_go(stores: RankStores, on_gpu: bool) -> None:
    """Drop what an earlier engine may have damaged. It could not write to a CPU's weights, but a GPU can lose bits."""
    stores.kv_cache.clear()
    if on_gpu:
        stores.weights.clear()


def passes_proof(hardware: Hardware, note: Note) -> bool:
    """Return whether memory can be kept on this device. If not, log why. `note` stays if the trial ends the process."""
    if note.exists():
        log.warning(CANNOT_KEEP, reason="the engine that tried it crashed or hung")
        return False
    note.touch()
    try:
        _prove(memory_of(hardware), hardware)
        passed = True
    except (ImportError, MemoryError, OSError, RuntimeError) as error:
        if is_device_fault(error):
            raise
        log.warning(CANNOT_KEEP, reason=str(error))
        passed = False
    note.unlink()
    return passed


def _prove(memory: Memory, hardware: Hardware) -> None:
    """Write to a segment, leave nothing but a store holding it, and read it back."""
    pattern = torch.arange(_PROOF_BYTES, dtype=torch.uint8, device=hardware.device)
    store = FdStore.create()
    try:
        written = _create(memory, store, _PROOF_BYTES)
        written[:_PROOF_BYTES] = pattern
        hardware.synchronize()
        del written
        found = _find(memory, store, writable=False)
        if found is None or not found[:_PROOF_BYTES].equal(pattern):
            raise OSError("what was written to it was not there when it was mapped again")
    finally:
        os.close(store.reader)
        os.close(store.writer)


def _create(memory: Memory, store: FdStore, size: int) -> Tensor:
    segment = memory.create(size)
    try:
        mapped = memory.map(segment, writable=True)
        store.put(b"%d" % segment.size, [segment.descriptor])
    finally:
        os.close(segment.descriptor)
    return mapped


def _find(memory: Memory, store: FdStore, writable: bool) -> Tensor | None:
    with store.peek() as stored:
        return memory.map(Segment(stored.descriptors[0], int(stored.data)), writable) if stored else None


class Keeper:
    """Gives a rank its weights and its KV cache from its stores, or puts them there."""

    def __init__(self, hardware: Hardware, stores: RankStores) -> None:
        self.found_cache = False
        self._hardware = hardware
        self._memory = memory_of(hardware)
        self._stores = stores

    def find_model(self) -> Model | None:
        return weights.find(self._memory, self._stores.weights)

    def weight_keeper(self, weight_bytes: int) -> WeightKeeper:
        return WeightKeeper(self._memory, self._stores.weights, self._hardware, weight_bytes)

    def has_cache(self) -> bool:
        with self._stores.kv_cache.peek() as stored:
            return stored is not None

    def cache_buffer(self, config: KVCacheConfig, device: torch.device) -> Tensor:
        """Return the KV cache's memory, as the last engine left it. Only the journal says what that is worth."""
        size = storage.bytes_needed(config)
        if (found := _find(self._memory, self._stores.kv_cache, writable=True)) is not None:
            self.found_cache = True
            return found[:size]
        try:
            return _create(self._memory, self._stores.kv_cache, size)[:size]
        except OSError as error:
            log.warning(CANNOT_KEEP, reason=str(error))
            return storage.allocate(config, device)
