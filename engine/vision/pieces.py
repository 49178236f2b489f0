"""Cuts a vision tower's large operations into pieces of bounded work, so that it can be paused between any two.

The pieces follow from the shapes alone. So the features do not depend on where the pauses fall.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mainstay.engine.device.hardware import Hardware

# The multiplications in a piece, which take from 1 to 20 ms.
_PRODUCTS_PER_THREAD = 1 << 29
_PRODUCTS_ON_A_GPU = 1 << 37
_LEAST_ROWS = 32


class InPieces(TorchFunctionMode):
    """Calls `between` after each of this thread's torch operations, and after each piece of a large one."""

    def __init__(self, hardware: Hardware, between: Callable[[], None]) -> None:
        super().__init__()
        self._hardware = hardware
        self._between = between
        self._piece_products = _PRODUCTS_ON_A_GPU if hardware.is_gpu else _PRODUCTS_PER_THREAD * torch.get_num_threads()
        self._queued_products = 0
        self._replacements: dict[Callable[..., Any], Callable[..., Any]] = {
            functional.linear: self._linear,
            functional.scaled_dot_product_attention: self._attention,
            functional.conv2d: self._patch_convolution,
            functional.conv3d: self._patch_convolution,
        }

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._replacements.get(func, func)(*args, **(kwargs or {}))
        self._between()
        return result

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply in the activations' dtype. A CPU holds the weights in fewer bits."""
        dtype = self._hardware.activations
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        weight = weight.to(dtype)
        out = rows.new_empty(len(rows), len(weight))
        self._fill(out, lambda part: functional.linear(rows[part], weight, bias), row_products=weight.numel())
        return out.view(*x.shape[:-1], len(weight))

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Attend with a few queries at a time. Each tensor is [images, heads, patches, size]."""
        assert not options.get("is_causal")

        def attend(part: slice) -> Tensor:
            has_rows = attn_mask is not None and attn_mask.shape[2] > 1
            mask = attn_mask[:, :, part] if attn_mask is not None and has_rows else attn_mask
            return functional.scaled_dot_product_attention(q[:, :, part], k, v, mask, **options).movedim(2, 0)

        out = q.new_empty(*q.shape[:-1], v.shape[-1])
        self._fill(out.movedim(2, 0), attend, row_products=k.numel() + v.numel())
        return out

    def _patch_convolution(self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, *_: Any) -> Tensor:
        """Embed patches that do not overlap, as a product. cuDNN would stall a GPU while it loads and plans."""
        kernel = weight.shape[2:]
        assert tuple(stride) == kernel
        for dimension, size in enumerate(kernel, 2):
            x = x.unfold(dimension, size, size)
        patches = x.movedim(1, 1 + len(kernel)).flatten(1 + len(kernel))  # [image, *grid, channel and pixel]
        return self._linear(patches, weight.view(len(weight), prod(weight.shape[1:])), bias).movedim(-1, 1)

    def _fill(self, out: Tensor, compute: Callable[[slice], Tensor], row_products: int) -> None:
        rows = max(self._piece_products // row_products, _LEAST_ROWS)
        for first in range(0, len(out), rows):
            part = slice(first, min(first + rows, len(out)))
            out[part] = compute(part)
            self._queued_products += (part.stop - first) * row_products
            if 2 * self._queued_products >= self._piece_products:  # or the next step would wait for all that is queued
                self._hardware.synchronize()
                self._queued_products = 0
            self._between()
