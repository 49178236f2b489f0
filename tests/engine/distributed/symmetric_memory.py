"""Stands in for the CUDA code behind torch's symmetric memory, with the demands that it makes. The operators are real.

It touches the file `summed` in TMPDIR at each sum, and is wrong on rank N while there is a file `wrong-on-N`.
"""

import os
import socket
from pathlib import Path

import torch
from torch import distributed
from torch._C import _distributed_c10d as c10d

_libraries = []


class Memory:
    """torch's `_SymmetricMemory`."""

    def __init__(self):
        self.connected = set()

    def empty_strided_p2p(self, size, stride, dtype, device):
        return torch.full(size, torch.nan, dtype=dtype, device=device).as_strided(size, stride)

    def rendezvous(self, tensor, group_name):
        path = Path(os.environ["TMPDIR"], f"symm_mem-{os.getpid()}")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.bind(str(path))
        path.unlink()
        self.connected.add((tensor.data_ptr(), group_name))

    def two_shot(self, shared, operation, group_name, out):
        assert (shared.data_ptr(), group_name) in self.connected
        assert (operation, shared.shape, shared.nbytes % 4) == ("sum", out.shape, 0)
        assert shared.dtype in (torch.bfloat16, torch.float32)
        assert all(each.is_contiguous() for each in (shared, out))
        distributed.all_reduce(out.copy_(shared))
        folder = Path(os.environ["TMPDIR"])
        (folder / "summed").touch()
        if (folder / f"wrong-on-{distributed.get_rank()}").exists():
            out[-1] += 1
        return out

    def one_shot(self, shared, own, operation, group_name, out):
        assert own.is_contiguous()
        assert own.storage_offset() * own.itemsize % 16 == 0
        return self.two_shot(shared.copy_(own), operation, group_name, out)

    def implement(self, library):
        library.impl("one_shot_all_reduce_copy_out", self.one_shot, "CPU")
        library.impl("two_shot_all_reduce_out", self.two_shot, "CPU")


def install():
    """Stand in for the rest of this process's life."""
    c10d._SymmetricMemory = memory = Memory()
    _libraries.append(torch.library.Library("symm_mem", "IMPL"))
    memory.implement(_libraries[-1])
