"""Moves numbers between host and device without making the host wait.

An ordinary copy, in either direction, first waits for all that the GPU has been handed. One in the middle of a step
would keep the next step from being prepared while this one runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MOST_PINNED = 32
_pinned: list[Tensor] = []


def _hold(pinned: Tensor) -> Tensor:
    """Keep a pinned tensor, to free it with others just after the device has been seen to be sound.

    To free one calls CUDA from a destructor. After a fault that aborts the process, which would look like a crash.
    """
    if len(_pinned) >= MOST_PINNED:
        torch.cuda.current_stream().query()  # raises the fault, and does not wait
        _pinned.clear()
    _pinned.append(pinned)
    return pinned


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    host = torch.as_tensor(values, dtype=dtype)
    # torch does not reuse pinned memory before a copy from it has ended.
    return (_hold(host.pin_memory()) if device.type == "cuda" else host).to(device, non_blocking=True)


def download(tensors: list[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
    """Start one copy of them all, as float64. The result waits for it, and so for all the work before it."""
    host = torch.cat([each.flatten().double() for each in tensors]).to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event() if device.type == "cuda" else None
    shapes = [each.shape for each in tensors]

    def wait() -> list[Tensor]:
        if done is not None:
            done.synchronize()
            _hold(host)
        pieces = host.split([shape.numel() for shape in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    return wait
