"""Asynchronous copies between host and device.

An ordinary copy, in either direction, first waits for all the work queued on the GPU. One in the middle of a step
would keep the next step from being prepared while this one runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MAX_PINNED = 32
_pinned: list[Tensor] = []


def _hold(pinned: Tensor) -> Tensor:
    """Keep a pinned tensor alive, to be freed with others just after a check that no CUDA error is pending.

    Freeing one calls CUDA from a destructor. After a device fault that would abort the process, and look like a crash.
    """
    if len(_pinned) >= MAX_PINNED:
        torch.cuda.current_stream().query()  # raises the fault, and does not wait
        _pinned.clear()
    _pinned.append(pinned)
    return pinned


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Start copying values to the device, and return their tensor there."""
    host = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":  # torch does not reuse pinned memory before a copy from it has ended
        host = _hold(host.pin_memory())
    return host.to(device, non_blocking=True)


def download(tensors: list[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
    """Start one copy of all the tensors to the host, as float64.

    Returns a function that waits for the copy, and so for all the work before it, and gives the tensors.
    """
    host = torch.cat([tensor.flatten().double() for tensor in tensors]).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event() if device.type == "cuda" else None
    shapes = [tensor.shape for tensor in tensors]

    def wait() -> list[Tensor]:
        if copied is not None:
            copied.synchronize()
            _hold(host)
        parts = host.split([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    return wait
