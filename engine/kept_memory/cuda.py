"""Kept memory on a GPU: CUDA's virtual memory API, whose allocations can be exported as file descriptors.

Whoever holds a descriptor needs no CUDA context. CUDA IPC would not do, since its memory ends with its exporter.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from cuda.bindings import driver as cuda  # it comes with torch's CUDA build
from torch import Tensor

from mainstay.engine.kept_memory.base import Segment

_AS_DESCRIPTOR = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_A_DEVICE = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_READ = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
_READ_AND_WRITE = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_NEEDED_ATTRIBUTES = {
    "has no virtual memory API": cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    "cannot export memory as a file descriptor": (
        cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    ),
}


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call the driver, and return its one result, if it has any."""
    status, *results = function(*arguments)
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{function.__name__} found the GPU out of memory")
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise OSError(f"{function.__name__} gave {status.name}")
    return results[0] if results else None


class DeviceBytes:
    """A mapped range of a GPU's addresses, described as torch can take it. torch holds on to this object."""

    def __init__(self, address: int, size: int) -> None:
        # torch refuses memory that is described as read-only. The GPU's own page tables see to that.
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}

    def as_tensor(self, index: int) -> Tensor:
        return torch.as_tensor(self, device=torch.device("cuda", index))


class CudaMemory:
    """The memory of the GPU with this index. Its context must be current.

    A mapping must not be let go while the GPU still has work queued on it.
    """

    def __init__(self, index: int) -> None:
        for lack, attribute in _NEEDED_ATTRIBUTES.items():
            if not _call(cuda.cuDeviceGetAttribute, attribute, index):
                raise OSError(f"the GPU {lack}")
        self._index = index
        self._properties = cuda.CUmemAllocationProp()
        self._properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = _AS_DESCRIPTOR
        self._properties.location.type = _ON_A_DEVICE
        self._properties.location.id = index
        recommended = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        # Both the size and the address of a mapping must be multiples of this.
        self._granularity: int = _call(cuda.cuMemGetAllocationGranularity, self._properties, recommended)

    def create(self, size: int) -> Segment:
        size += -size % self._granularity
        torch.cuda.empty_cache()  # the driver cannot hand out what torch's allocator holds
        handle = _call(cuda.cuMemCreate, size, self._properties, 0)
        try:
            return Segment(int(_call(cuda.cuMemExportToShareableHandle, handle, _AS_DESCRIPTOR, 0)), size)
        finally:
            cuda.cuMemRelease(handle)

    def map(self, segment: Segment, writable: bool) -> Tensor:
        access = cuda.CUmemAccessDesc()
        access.location.type = _ON_A_DEVICE
        access.location.id = self._index
        access.flags = _READ_AND_WRITE if writable else _READ
        with ExitStack() as undo:
            address = _call(cuda.cuMemAddressReserve, segment.size, self._granularity, 0, 0)
            undo.callback(cuda.cuMemAddressFree, address, segment.size)
            handle = _call(cuda.cuMemImportFromShareableHandle, segment.descriptor, _AS_DESCRIPTOR)
            try:
                _call(cuda.cuMemMap, address, segment.size, 0, handle, 0)
            finally:
                cuda.cuMemRelease(handle)  # the mapping holds the allocation
            undo.callback(cuda.cuMemUnmap, address, segment.size)
            _call(cuda.cuMemSetAccess, address, segment.size, [access], 1)
            mapped = DeviceBytes(int(address), segment.size)
            weakref.finalize(mapped, undo.pop_all().close).atexit = False
        return mapped.as_tensor(self._index)


def allows_second_context(index: int) -> bool:
    """Return whether another process may use this GPU at the same time. Exclusive-process mode forbids it."""
    mode = _call(cuda.cuDeviceGetAttribute, cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, index)
    return bool(mode == cuda.CUcomputemode.CU_COMPUTEMODE_DEFAULT)
