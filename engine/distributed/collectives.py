"""The collectives of tensor parallelism: NCCL between GPUs, or gloo through the host. No traffic leaves the machine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.symmetric import SymmetricAllReduce
from mainstay.engine.distributed.transport import NCCL


class PeerLost(Exception):
    """This rank cannot go on, most likely because another has ended."""


@contextmanager
def as_peer_lost() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, EOFError, ConnectionError) as error:
        raise PeerLost(str(error) or "another rank has closed its connection") from error


class TensorParallelGroup:
    """The ranks that hold one model. This base class is a single rank, whose collectives do nothing."""

    transport: str | None = None
    fell_back = False  # to a slower transport than the best for its device
    stays_on_device = True  # so that a CUDA graph can hold its collectives
    symmetric: SymmetricAllReduce | None = None  # sums the small messages
    symmetric_failed = False  # it suits these ranks, but NCCL has had to take its place

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of all ranks' tensors. `tensor` may be changed."""
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return all ranks' tensors, concatenated along the last dimension."""
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite the tensor with rank 0's."""

    def all_reduce_min(self, number: int) -> int:
        return number


class DistributedGroup(TensorParallelGroup):
    """The ranks of torch's default process group. Tensors are copied to the `carrier` device for each collective."""

    def __init__(
        self,
        world_size: int,
        transport: str,
        hardware: Hardware,
        carrier: torch.device,
        on_collective: Callable[[], None],
    ) -> None:
        self.transport = transport
        self.fell_back = hardware.is_gpu and transport != NCCL
        self.stays_on_device = carrier == hardware.device
        self._world_size = world_size
        self._carrier = carrier
        self._on_collective = on_collective

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.symmetric and self.symmetric.takes(tensor):
            self._on_collective()
            return self.symmetric(tensor)
        carried = tensor.to(self._carrier)
        self._run(distributed.all_reduce, carried)
        return carried.to(tensor.device)

    def all_gather(self, tensor: Tensor) -> Tensor:
        carried = tensor.to(self._carrier)
        parts = [torch.empty_like(carried) for _ in range(self._world_size)]
        self._run(distributed.all_gather, parts, carried)
        return torch.cat(parts, -1).to(tensor.device)

    def broadcast(self, tensor: Tensor) -> None:
        carried = tensor.to(self._carrier)
        self._run(distributed.broadcast, carried, 0)
        if carried is not tensor:
            tensor.copy_(carried)

    def all_reduce_min(self, number: int) -> int:
        tensor = torch.tensor([number], device=self._carrier)
        self._run(distributed.all_reduce, tensor, distributed.ReduceOp.MIN)
        return int(tensor)

    def _run(self, collective: Callable[..., object], *arguments: object) -> None:
        self._on_collective()
        with as_peer_lost():
            collective(*arguments)
