"""The KV cache's memory. It is one buffer that is handed in, so neither the model nor an attention back end owns it."""

from itertools import groupby
from math import prod

import torch
from torch import Tensor

from mainstay.engine.device.transfers import upload
from mainstay.engine.kernels.cpu import memory as host_memory
from mainstay.engine.kv_cache.spec import KVCacheConfig

_ALIGNMENT_BYTES = 256


def states_offset(config: KVCacheConfig) -> int:
    """Return where the state slots begin in the buffer. The pool's pages and the padding pages come before them."""
    size = config.padding_pages.stop * config.page_bytes
    return size + -size % _ALIGNMENT_BYTES if config.state_bytes else size


def bytes_needed(config: KVCacheConfig) -> int:
    """Return the size of the buffer, which has a few pages and one state slot more than the manager hands out."""
    return states_offset(config) + (config.state_slots + 1) * config.state_bytes


def allocate(config: KVCacheConfig, device: torch.device) -> Tensor:
    """Return a buffer for the cache. It is not cleared, since no back end lets an unwritten slot reach its result."""
    if device.type == "cpu":
        return host_memory.region(bytes_needed(config))
    return torch.empty(bytes_needed(config), dtype=torch.uint8, device=device)


class KVCache:
    """The tensors of layers that share their pages, as views of one buffer. The first dimension of each is the page."""

    def __init__(self, config: KVCacheConfig, buffer: Tensor) -> None:
        assert not config.tables, "each group of layers has a cache of its own"
        self.config = config
        self.padding_page = config.pages  # no request holds it: warm-ups, and the rows that pad a graph, write here
        self._device = buffer.device
        page_shapes = [spec.page_shapes(config.page_tokens) for spec in config.specs]
        forms = [
            (spec.dtype, shape) for spec, shapes in zip(config.specs, page_shapes, strict=True) for shape in shapes
        ]
        # Neighbouring tensors of one form, as [tensor, page, ...], so that one operator can reach all of them.
        self.stacks: list[Tensor] = []
        for (dtype_name, page_shape), alike in groupby(forms):
            dtype = getattr(torch, dtype_name)
            shape = (len(list(alike)), config.pages + 1, *page_shape)
            size = prod(shape) * dtype.itemsize
            self.stacks.append(buffer[:size].view(dtype).view(shape))
            buffer = buffer[size:]
        tensors = (stack[index] for stack in self.stacks for index in range(len(stack)))
        self.layers = [[next(tensors) for _ in shapes] for shapes in page_shapes]

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer]

    def copy_page(self, source: int, target: int) -> None:
        """Copy a page in every layer, with one operator for each stack. It allocates nothing."""
        for stack in self.stacks:
            pages = stack.view(torch.uint8)
            pages[:, target] = pages[:, source]

    def clear(self, pages: list[int]) -> None:
        """Fill these pages with zeros, in every layer."""
        indices = upload(pages, self._device, torch.int64)
        for tensor in self.tensors():
            tensor.view(torch.uint8).index_fill_(0, indices, 0)  # torch cannot do this to FP8
