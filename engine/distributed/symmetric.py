"""The all-reduce for small messages over NVLink, on torch's symmetric memory.

Each rank has a buffer that all the others have mapped, so one kernel can read and sum them. NCCL would pass a message
from rank to rank, and pay the latency of each hop. Both kernels here sum in the order of the ranks, so every rank gets
the same bits. The buffers belong to one engine and end with it. They take nothing of /dev/shm.
"""

import os
import socket
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from mainstay.engine.device.hardware import Hardware

NAME = "symmetric-memory"
MAX_BYTES = 4 << 20
# Up to here each rank sums the whole message (one-shot). Above, it sums its share and reads the others' (two-shot).
ONE_SHOT_BYTES = 256 << 10
_VECTOR_BYTES = 16
# What torch's kernels are built for.
_WORLD_SIZES = (2, 4, 8)
_DTYPES = (torch.bfloat16, torch.float32)
_LEAST_CAPABILITY = 80
_TEMPORARY_FOLDER_VARIABLES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")  # in the order in which torch reads them


def suits(hardware: Hardware, world_size: int) -> bool:
    """Return whether torch has kernels for these ranks."""
    has_kernels = hardware.capability >= _LEAST_CAPABILITY and hardware.activations in _DTYPES
    return hardware.custom_kernels and has_kernels and world_size in _WORLD_SIZES


class SymmetricAllReduce:
    """One rank's buffer. It can be called after `allocate` and `connect`."""

    _buffer: Tensor

    def __init__(self, hardware: Hardware, group_name: str) -> None:
        self._hardware = hardware
        self._group_name = group_name

    def allocate(self) -> None:
        """Do all that involves no other rank."""
        _try_socket()
        # Neither kernel uses multicast, whose set-up would lengthen a heal.
        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
        dtype = self._hardware.activations
        # torch's Python wrapper would add a memory pool, which one buffer does not need.
        self._buffer = c10d._SymmetricMemory.empty_strided_p2p(
            (MAX_BYTES // dtype.itemsize,), (1,), dtype, self._hardware.device
        )

    def connect(self) -> None:
        """Map the other ranks' buffers."""
        c10d._SymmetricMemory.rendezvous(self._buffer, self._group_name)

    def takes(self, tensor: Tensor) -> bool:
        """Return whether it can sum this tensor. All ranks must agree, so only the dtype and the size count."""
        size = tensor.nbytes
        return tensor.dtype == self._buffer.dtype and 0 < size <= MAX_BYTES and size % _VECTOR_BYTES == 0

    def __call__(self, tensor: Tensor) -> Tensor:
        """Return the sum of all ranks' tensors. Each kernel ends with a barrier, so the buffer is then free again."""
        own = tensor.contiguous().view(-1)
        shared = self._buffer[: len(own)]
        total = torch.empty_like(own)
        if own.nbytes <= ONE_SHOT_BYTES:
            aligned = own.clone() if own.storage_offset() else own
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, aligned, "sum", self._group_name, total)
        else:
            shared.copy_(own)
            torch.ops.symm_mem.two_shot_all_reduce_out(shared, "sum", self._group_name, total)
        return total.view(tensor.shape)


def sums_rightly(all_reduce: Callable[[Tensor], Tensor], rank: int, world_size: int, hardware: Hardware) -> bool:
    """Check both kernels at the ends of their ranges, on integers whose sums are exact in 16 bits.

    The calls follow each other with no wait, as in a step, and each has other numbers. So a stale buffer shows.
    """
    dtype = hardware.activations
    sizes = (_VECTOR_BYTES, MAX_BYTES, ONE_SHOT_BYTES, ONE_SHOT_BYTES + _VECTOR_BYTES)

    def numbers(of_rank: int, size: int) -> Tensor:
        places = torch.arange(size // dtype.itemsize, dtype=torch.int32, device=hardware.device)
        return ((places + size + 3 * of_rank) % (29 - of_rank)).to(dtype)

    totals = [all_reduce(numbers(rank, size)) for size in sizes]
    wanted = (torch.stack([numbers(other, size) for other in range(world_size)]).sum(0) for size in sizes)
    return all(map(torch.equal, totals, wanted))


def _try_socket() -> None:
    """Bind the socket over which torch will pass the buffers' descriptors.

    If that failed in torch, on one rank, the others would wait for ever. A killed engine may have left its file.
    """
    folder = next(filter(None, map(os.environ.get, _TEMPORARY_FOLDER_VARIABLES)), "/tmp")
    path = Path(folder, f"symm_mem-{os.getpid()}")
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        probe.bind(str(path))
    path.unlink()
