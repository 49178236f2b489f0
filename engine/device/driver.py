"""Asks NVIDIA's driver what torch does not tell: its version, and how its GPUs can share memory."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path
from uuid import UUID

import pynvml

from mainstay.engine.distributed.transport import Links

KERNEL_MODULE = Path("/proc/driver/nvidia/version")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
# NCCL leaves shared host memory alone on drivers before CUDA 12.6.
_CUMEM_HOST_FROM = 12060


@contextmanager
def nvml() -> Iterator[None]:
    """Keep NVIDIA's management library open. It makes no CUDA context."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def version() -> str | None:
    """Return the host's driver version. A container that was given no GPU has no NVML, but sees the kernel's module."""
    with suppress(pynvml.NVMLError), nvml():
        return str(pynvml.nvmlSystemGetDriverVersion())
    with suppress(OSError):
        if match := re.search(r"\b\d{3,}\.\d+(\.\d+)?", KERNEL_MODULE.read_text()):
            return match[0]
    return None


def has_pci_gpu() -> bool:
    """Return whether an NVIDIA GPU is on the PCI bus, with a driver or without."""
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor = (device / "vendor").read_text()
            device_class = (device / "class").read_text()
            if vendor.startswith(_NVIDIA_VENDOR) and device_class.startswith(_DISPLAY_CLASS):
                return True
    return False


def has_cumem(index: int) -> bool:
    """Return whether this GPU has the virtual memory API. A virtual GPU may lack it. CUDA must have been started."""
    from cuda.bindings import driver as cuda  # it comes with torch's CUDA build

    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    _, supported = cuda.cuDeviceGetAttribute(attribute, index)
    return bool(supported)


def links(gpus: list[UUID]) -> Links:
    """Return what these GPUs offer NCCL. They are the first of those that CUDA lists, in its order."""
    indices = range(len(gpus))
    return Links(
        shm_free_bytes=shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0,
        nvlink=_all_have_nvlink(gpus),
        cumem=all(map(has_cumem, indices)),
        cumem_host=all(map(_shares_host_memory, indices)),
    )


def _all_have_nvlink(gpus: list[UUID]) -> bool:
    with suppress(pynvml.NVMLError), nvml():
        handles = [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in gpus]
        return all(
            pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK
            for pair in combinations(handles, 2)
        )
    return False


def _shares_host_memory(index: int) -> bool:
    """Return whether cuMem can allocate host memory that processes share.

    It is tried, as NCCL will try it: Docker forbids a system call that it needs, unless SYS_NICE is granted.
    """
    from cuda.bindings import driver as cuda

    _, cuda_version = cuda.cuDriverGetVersion()
    if cuda_version < _CUMEM_HOST_FROM:
        return False
    _, numa_node = cuda.cuDeviceGetAttribute(cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, index)
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA
    properties.location.id = max(numa_node or 0, 0)
    minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    status, size = cuda.cuMemGetAllocationGranularity(properties, minimum)
    if status == cuda.CUresult.CUDA_SUCCESS:
        status, handle = cuda.cuMemCreate(size, properties, 0)
    if status != cuda.CUresult.CUDA_SUCCESS:
        return False
    cuda.cuMemRelease(handle)
    return True
