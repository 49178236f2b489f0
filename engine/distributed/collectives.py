"""The collectives that join the ranks: NCCL between GPUs, or gloo through the host. No traffic leaves this machine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from mainstay.engine.device.hardware import Hardware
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
    """A rank that is alone."""

    transport: str | None = None
    fell_back = False  # to a slower transport than the best for its device
    stays_on_device = True  # so that a CUDA graph can hold its collectives

    def sum(self, part: Tensor) -> Tensor:
        """May change `part`."""
        return part

    def concatenate(self, part: Tensor) -> Tensor:
        return part

    def take_from_first(self, tensor: Tensor) -> None:
        pass

    def least(self, number: int) -> int:
        return number


class DistributedGroup(TensorParallelGroup):
    """The ranks of torch's default process group. Tensors that are not on the `carrier` device are copied there."""

    def __init__(
        self, ranks: int, transport: str, hardware: Hardware, carrier: torch.device, on_collective: Callable[[], None]
    ) -> None:
        self.transport = transport
        self.fell_back = hardware.is_gpu and transport != NCCL
        self.stays_on_device = carrier == hardware.device
        self._ranks = ranks
        self._carrier = carrier
        self._on_collective = on_collective

    def sum(self, part: Tensor) -> Tensor:
        carried = part.to(self._carrier)
        self._meet(distributed.all_reduce, carried)
        return carried.to(part.device)

    def concatenate(self, part: Tensor) -> Tensor:
        carried = part.to(self._carrier)
        parts = [torch.empty_like(carried) for _ in range(self._ranks)]
        self._meet(distributed.all_gather, parts, carried)
        return torch.cat(parts, -1).to(part.device)

    def take_from_first(self, tensor: Tensor) -> None:
        carried = tensor.to(self._carrier)
        self._meet(distributed.broadcast, carried, 0)
        if carried is not tensor:
            tensor.copy_(carried)

    def least(self, number: int) -> int:
        tensor = torch.tensor([number], device=self._carrier)
        self._meet(distributed.all_reduce, tensor, distributed.ReduceOp.MIN)
        return int(tensor)

    def _meet(self, collective: Callable[..., object], *arguments: object) -> None:
        self._on_collective()
        with as_peer_lost():
            collective(*arguments)
