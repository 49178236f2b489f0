"""The device, and the number format that it is fastest in."""

import os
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
    device: torch.device
    dtype: torch.dtype  # of the weights
    name: str = "cpu"
    capability: int = 0  # 86 for compute capability 8.6
    processors: int = 1
    uuid: UUID | None = None
    custom_kernels: bool = True

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_native(self) -> bool:
        return self.custom_kernels and self.device.type == "cpu" and library.best() is not None

    @property
    def activations(self) -> torch.dtype:
        """On a CPU only what is read from memory gains from 16 bits, so all else keeps 32."""
        return torch.float32 if self.device.type == "cpu" else self.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def triton_objection(self) -> str | None:
        if not find_spec("triton"):
            return "the triton package is not installed"
        if not self.is_gpu:
            return None if os.environ.get("TRITON_INTERPRET") == "1" else "it needs a GPU, or TRITON_INTERPRET=1"
        least = 80 if self.dtype == torch.bfloat16 else 75
        return f"in {self.dtype_name} it needs compute capability {least / 10}" if self.capability < least else None

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def raise_faults(self) -> None:
        """Without waiting."""
        if self.is_gpu:
            torch.cuda.current_stream().query()

    def free_bytes(self, fraction: float) -> int:
        """Of our share of the GPU. What torch keeps for reuse counts as taken, so this tells of the peak."""
        free, total = torch.cuda.mem_get_info()
        return int(free - total * (1 - fraction))

    def cap_allocator(self, fraction: float, spared_bytes: int) -> None:
        """Keep torch from the last `spared_bytes` of our share. It would hold them for reuse, and starve the driver."""
        growth = max(self.free_bytes(fraction) - spared_bytes, 0)
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + growth) / total)


def has_fbgemm() -> bool:
    """Whether the CPU can multiply by float16 weights at full speed, widening them as it reads."""
    return "fbgemm" in torch.backends.quantized.supported_engines and "AVX" in torch.backends.cpu.get_cpu_capability()


def gpu_dtype(settings: EngineConfig, capability: int) -> torch.dtype:
    """Return the checkpoint's 16-bit type if the card has it. Gemma's activations outgrow float16, whatever it says."""
    keeps_float16 = settings.saved_dtype == "float16" and not settings.model_config.post_norms
    return torch.float16 if capability < 80 or keeps_float16 else torch.bfloat16


def detect(settings: EngineConfig, rank: int = 0) -> Hardware:
    """On a GPU this also makes it the process's own."""
    asked = getattr(torch, settings.dtype) if settings.dtype else None
    if not settings.gpus:
        widened = torch.float16 if has_fbgemm() else torch.float32
        dtype = asked or (torch.bfloat16 if library.has_pairs() else widened)
        return Hardware(torch.device("cpu"), dtype, custom_kernels=settings.custom_kernels)
    torch.cuda.set_device(rank)
    if not os.environ.keys() & _ALLOCATOR_VARIABLES and driver.has_cumem(rank):
        # Fixed segments keep what steps of other sizes left over, which no later step may be able to use.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a plan in the middle of each step of a new shape
    card = torch.cuda.get_device_properties(rank)
    capability = 10 * card.major + card.minor
    dtype = asked or gpu_dtype(settings, capability)
    return Hardware(
        torch.device("cuda", rank), dtype, card.name, capability, card.multi_processor_count, UUID(str(card.uuid))
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's CUDA allocator has a class for it. A kernel that cannot be loaded says so in words."""
    words = ("DefaultCPUAllocator", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(each in str(error) for each in words)


def is_device_fault(error: BaseException) -> bool:
    """torch has a class for its own CUDA errors only. Those of cuBLAS, NCCL and Triton are told by their words."""
    words = ("CUDA error", "[CUDA]", "cuda error")
    from_cuda = isinstance(error, torch.AcceleratorError) or any(each in str(error) for each in words)
    return from_cuda and not is_out_of_memory(error)
