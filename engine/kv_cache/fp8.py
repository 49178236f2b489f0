"""Writes and reads a tensor of the KV cache, which may hold FP8.

FP8 is stored with no scale, so a slot depends on its own token alone. Few of torch's operators take it, so it is
indexed as bytes.
"""

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.protocol.errors import CANNOT_READ_FP8


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1


def objection(hardware: Hardware) -> str | None:
    """Return the objection of a back end that cannot read FP8, or None if that was not asked for."""
    return CANNOT_READ_FP8 if hardware.kv_cache_dtype else None


def write(cached: Tensor, slots: Tensor, new: Tensor) -> None:
    """Set `cached[slots]`. A number beyond FP8's range becomes the largest that there is."""
    if not is_fp8(cached.dtype):
        cached[slots] = new
        return
    largest = torch.finfo(cached.dtype).max
    cached.view(torch.uint8)[slots] = new.clamp(-largest, largest).to(cached.dtype).view(torch.uint8)


def read(cached: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `cached[indices]`, with FP8 widened to `dtype`."""
    source = cached.view(torch.uint8) if is_fp8(cached.dtype) else cached
    rows: Tensor = source.index_select(0, indices.flatten()).unflatten(0, indices.shape)
    return rows.view(cached.dtype).to(dtype) if is_fp8(cached.dtype) else rows
