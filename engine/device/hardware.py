"""The device that a worker runs on, its best dtype, and what its errors mean."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from uuid import UUID

import torch

from mainstay.engine.device import driver
from mainstay.engine.kernels.cpu import library
from mainstay.engine.protocol.config import EngineConfig

_ALLOCATOR_VARIABLES = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}


@dataclass(frozen=True)
class Hardware:
    """One CPU or GPU."""

    device: torch.device
    dtype: torch.dtype  # of the weights
    name: str = "cpu"
    capability: int = 0  # 86 for compute capability 8.6
    processors: int = 1  # a GPU's streaming multiprocessors
    uuid: UUID | None = None
    custom_kernels: bool = True
    memory_bytes: int = 0  # of a GPU
    kv_cache_dtype: torch.dtype | None = None  # the FP8 that was asked for, if any

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_native(self) -> bool:
        """Return whether our compiled CPU kernels can be used."""
        return self.custom_kernels and self.device.type == "cpu" and library.best() is not None

    @property
    def activations(self) -> torch.dtype:
        """Return the activations' dtype. A CPU keeps float32: 16 bits speed up only what is read from memory."""
        return torch.float32 if self.device.type == "cpu" else self.dtype

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)

    @property
    def triton_objection(self) -> str | None:
        """Return why Triton's kernels cannot run here, or None if they can."""
        if not find_spec("triton"):
            return "the triton package is not installed"
        if not self.is_gpu:
            return None if os.environ.get("TRITON_INTERPRET") == "1" else "it needs a GPU, or TRITON_INTERPRET=1"
        needed = 80 if self.dtype == torch.bfloat16 else 75
        return f"in {self.dtype_name} it needs compute capability {needed / 10}" if self.capability < needed else None

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def raise_faults(self) -> None:
        """Raise any pending CUDA error, without synchronizing."""
        if self.is_gpu:
            torch.cuda.current_stream().query()

    def free_bytes(self, fraction: float) -> int:
        """Return what is free of our `fraction` of the GPU. What torch has cached counts as taken, as at the peak."""
        free, total = torch.cuda.mem_get_info()
        return int(free - total * (1 - fraction))

    def cap_allocator(self, fraction: float, spared_bytes: int, least_bytes: int = 0) -> int:
        """Keep torch from the last `spared_bytes` of our share, and return the cap, which is at least `least_bytes`.

        torch would hold those bytes for reuse, and starve the driver.
        """
        growth = max(self.free_bytes(fraction) - spared_bytes, 0)
        _, total = torch.cuda.mem_get_info()
        cap_bytes = max(torch.cuda.memory_reserved() + growth, least_bytes)
        torch.cuda.set_per_process_memory_fraction(cap_bytes / total)
        return cap_bytes


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_fbgemm() -> bool:
    """Return whether torch can multiply by float16 weights at full speed on this CPU."""
    return "fbgemm" in torch.backends.quantized.supported_engines and "AVX" in torch.backends.cpu.get_cpu_capability()


def gpu_dtype(config: EngineConfig, capability: int) -> torch.dtype:
    """Return bfloat16 if the card has it, unless the checkpoint is in float16 and its model does not overflow that."""
    keeps_float16 = config.saved_dtype == "float16" and not config.model_config.float32_residual
    return torch.float16 if capability < 80 or keeps_float16 else torch.bfloat16


def cpu_dtype() -> torch.dtype:
    if library.has_pairs():
        return torch.bfloat16
    return torch.float16 if has_fbgemm() else torch.float32


def detect(config: EngineConfig, rank: int = 0) -> Hardware:
    """Return this rank's device. A GPU is also made the process's current one."""
    asked_dtype = getattr(torch, config.dtype) if config.dtype else None
    kv_cache_dtype = getattr(torch, config.kv_cache_dtype) if config.kv_cache_dtype else None
    if not config.gpus:
        dtype = asked_dtype or cpu_dtype()
        return Hardware(torch.device("cpu"), dtype, custom_kernels=config.custom_kernels, kv_cache_dtype=kv_cache_dtype)
    torch.cuda.set_device(rank)
    if not os.environ.keys() & _ALLOCATOR_VARIABLES and driver.has_cumem(rank):
        # Fixed segments keep what steps of other sizes left over, which no later step may be able to use.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a plan in the middle of each step of a new shape
    card = torch.cuda.get_device_properties(rank)
    capability = 10 * card.major + card.minor
    return Hardware(
        device=torch.device("cuda", rank),
        dtype=asked_dtype or gpu_dtype(config, capability),
        name=card.name,
        capability=capability,
        processors=card.multi_processor_count,
        uuid=UUID(str(card.uuid)),
        memory_bytes=card.total_memory,
        kv_cache_dtype=kv_cache_dtype,
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error is for lack of memory. Only that of torch's CUDA allocator has a class of its own."""
    phrases = ("DefaultCPUAllocator", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(phrase in str(error) for phrase in phrases)


def is_device_fault(error: BaseException) -> bool:
    """Return whether an error is a CUDA fault. Those of cuBLAS, NCCL and Triton have no class of their own."""
    phrases = ("CUDA error", "[CUDA]", "cuda error")
    is_from_cuda = isinstance(error, torch.AcceleratorError) or any(phrase in str(error) for phrase in phrases)
    return is_from_cuda and not is_out_of_memory(error)


@contextmanager
def as_memory_error() -> Iterator[None]:
    """Raise `MemoryError` in the place of each of torch's ways to say that it has run out."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            torch.cuda.empty_cache()  # if it was the driver that found none, what torch has cached is the cure
            raise MemoryError(str(error)) from error
        raise
