"""One rank's slots for adapters, and the thread that fills them."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from importlib import import_module
from typing import NamedTuple

import structlog
import torch

from mainstay.engine.checkpoint.lora import AdapterError
from mainstay.engine.core.adapter_slots import LoadResult
from mainstay.engine.device.hardware import is_device_fault
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import lora
from mainstay.engine.kernels.cpu import lora as cpu_lora
from mainstay.engine.kernels.lora import Kernel, Table
from mainstay.engine.layers.base import Module
from mainstay.engine.lora import cutting, dora, stored
from mainstay.engine.lora.placing import Placer
from mainstay.engine.lora.resident import Resident
from mainstay.engine.lora.targets import Targets
from mainstay.engine.lora.weights import ModuleWeights
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.adapter import Adapter

log = structlog.get_logger(target="engine")

_RANDOM_SCALE = 0.5  # of what a random adapter adds to a layer's outputs, beside that layer's inputs


class AdapterLimits(NamedTuple):
    """What an engine's adapters may be."""

    slots: int
    max_rank: int
    vocab_size: int  # how many ids the tokenizer knows


class _Load(NamedTuple):
    slot: int
    room_bytes: int
    job: Future[tuple[LoadResult, Resident | None]]


class DeviceSlots:
    """Holds the adapters, and the tables in which the kernels find them. The tables never move, as a graph requires."""

    def __init__(self, model: Model, group: TensorParallelGroup, limits: AdapterLimits) -> None:
        hardware = model.hardware
        self.model = model
        self.limits = limits
        self.targets = Targets(model, limits.vocab_size)
        self.residents: dict[int, Resident] = {}
        self.kernel: Kernel | None = None  # None is the plain reference, which no graph can hold
        shape = (len(self.targets.linears), limits.slots, lora.ENTRY_FIELDS)
        self._entries = torch.zeros(shape, dtype=torch.int64, device=hardware.device)
        self.tables: dict[Module, Table] = {}
        for linear, targets in self.targets.of_linear.items():
            entries = self._entries[targets[0].number : targets[-1].number + 1]
            max_outputs = max(len(target.part.rows) for target in targets)
            self.tables[linear] = Table(entries, hardware.dtype, limits.max_rank, max_outputs)
        self._group = group
        self._placer = Placer(model, self.targets)
        self._load: _Load | None = None

    def choose_kernel(self, fused_kernels: tuple[str, ...]) -> None:
        if lora.LORA in fused_kernels:
            self.kernel = triton_kernel()
        else:
            self.kernel = cpu_lora.KERNEL if self.model.hardware.has_native else None

    def layer_sizes(self) -> set[tuple[int, tuple[int, ...]]]:
        """Return each different size of linear layer: its inputs, and the outputs of each of its parts."""
        return {
            (len(targets[0].part.columns), tuple(len(target.part.rows) for target in targets))
            for targets in self.targets.of_linear.values()
        }

    @property
    def unit_bytes(self) -> int:
        """Return the size of an adapter of rank 1 on every linear layer but the LM head."""
        parts = [target.part for path, target in self.targets.linears.items() if path != self.targets.head_path]
        return sum(len(part.rows) + len(part.columns) for part in parts) * self.model.hardware.dtype.itemsize

    def load(self, adapter: Adapter, slot: int, room_bytes: int) -> None:
        self._load = _Load(slot, room_bytes, self._thread.submit(self._read, adapter, room_bytes))

    def finish(self) -> LoadResult | None:
        """Fill the slot, once every rank has read its part. All ranks call this together, and come to the same end."""
        assert self._load
        slot, room_bytes, job = self._load
        if not self._group.all_reduce_min(int(job.done())):
            return None
        self._load = None
        result, resident = job.result()
        if not self._group.all_reduce_min(int(not result.error)):
            return LoadResult(error=result.error or "another rank's part of the adapter cannot be loaded")
        size = -self._group.all_reduce_min(-result.size)
        if resident and size <= room_bytes:
            self._fill(slot, resident)
        return result._replace(size=size)

    def load_random(self, slot: int) -> None:
        """Fill a slot at once, for a self-check, with an adapter of rank 1 that plainly changes every linear layer."""
        generator = torch.Generator().manual_seed(0)
        modules = {}
        for path, target in self.targets.linears.items():
            inputs, outputs = len(target.part.columns), len(target.part.rows)
            a = torch.randn(1, inputs, generator=generator) / inputs**0.5
            b = torch.randn(outputs, 1, generator=generator) * _RANDOM_SCALE
            modules[path] = ModuleWeights(a, b, magnitude=None, weight=None, bias=None, is_embedding=False)
        self._fill(slot, self._placer.place(cutting.Cut(modules, vocabulary=0, changes_tower=False)))

    def unload(self, slot: int) -> None:
        """Free a slot. A device runs its work in order, so a step in flight ends before the memory is used again."""
        self._entries[:, slot] = 0
        del self.residents[slot]

    def _fill(self, slot: int, resident: Resident) -> None:
        dora.settle(resident.scalings, self._group)
        self._entries[:, slot] = resident.entries
        self.residents[slot] = resident

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        """Start the thread. It works alone, since a second team of OpenMP's would stop the first from spinning."""
        threads = torch.get_num_threads()
        thread = ThreadPoolExecutor(1, "adapters")
        thread.submit(self._set_up_thread).result()
        torch.set_num_threads(threads)  # each new thread takes the number that was set last
        return thread

    def _set_up_thread(self) -> None:
        torch.get_num_threads()  # or this one would take that number later, at its first operation
        torch.set_num_threads(1)
        device = self.model.hardware.device
        if device.type == "cuda":
            torch.cuda.set_device(device)

    @torch.inference_mode()
    def _read(self, adapter: Adapter, room_bytes: int) -> tuple[LoadResult, Resident | None]:
        try:
            config, tensors = stored.read(adapter)
            cut = cutting.cut(config, tensors, self.model, self.targets, self.limits.max_rank)
            result = LoadResult(cut.size(self.model.hardware.dtype), changes_tower=cut.changes_tower)
            return result, self._placer.place(cut) if result.size <= room_bytes else None
        except AdapterError as error:
            return LoadResult(error=str(error)), None
        except Exception as error:  # such as a lack of memory; whatever it is, the other requests go on
            if is_device_fault(error):
                raise
            log.exception("An adapter could not be loaded")
            cause = str(error).partition("\n")[0]
            return LoadResult(error=f"the adapter could not be loaded: {type(error).__name__}: {cause}"), None


def triton_kernel() -> Kernel:
    kernel: Kernel = import_module("mainstay.engine.kernels.triton.lora").KERNEL
    return kernel
