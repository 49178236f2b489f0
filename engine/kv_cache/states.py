"""The memory of the recurrent states: a tensor for each recurrent layer, whose first dimension is the state slot."""

from collections import defaultdict
from functools import cached_property, partial
from math import prod

import torch
from torch import Tensor

from mainstay.engine.device.transfers import upload
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.checksums import MODULUS, SlotChecksums
from mainstay.engine.kv_cache.spec import KVCacheConfig, RecurrentStateSpec
from mainstay.engine.layers.recurrent import NO_SLOT


def row_of(slot: int | None) -> int:
    """Return where one of the cache manager's slots lies in the tensors. Their first row stands for no slot."""
    return NO_SLOT if slot is None else slot + 1


class StateCache:
    """Views of the end of the KV cache's buffer. A slot is always written whole, so it never needs clearing."""

    def __init__(self, config: KVCacheConfig, buffer: Tensor) -> None:
        layers_of_shape: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, spec in enumerate(config.specs):
            if isinstance(spec, RecurrentStateSpec):
                layers_of_shape[spec.shape].append(index)
        self._rows = config.state_slots + 1
        self._device = buffer.device
        self._stacks: list[Tensor] = []  # [layer, row, ...], one for each shape
        self.layers: dict[int, Tensor] = {}  # by index in the cache
        buffer = buffer[storage.states_offset(config) :]
        # The largest first, since a small odd one would leave the others unaligned.
        for shape in sorted(layers_of_shape, key=prod, reverse=True):
            indices = layers_of_shape[shape]
            size = len(indices) * self._rows * prod(shape) * torch.float32.itemsize
            self._stacks.append(buffer[:size].view(torch.float32).view(len(indices), self._rows, *shape))
            self.layers.update(zip(indices, self._stacks[-1], strict=True))
            buffer = buffer[size:]

    def checksums(self, rows: list[int]) -> Tensor:
        """Return an int64 checksum of what each row holds in all layers."""
        sums = []
        for stack, checksums_of in zip(self._stacks, self._checksums_of_stacks, strict=True):
            words = stack.flatten(0, 1).flatten(1).view(torch.int32)
            places = upload([layer * self._rows + row for row in rows for layer in range(len(stack))], self._device)
            sums.append(checksums_of(partial(words.index_select, 0), places).view(len(rows), -1))
        by_layer = torch.cat(sums, 1)
        weights = torch.arange(1, by_layer.shape[1] + 1, device=self._device)  # so that swapped layers show
        return (by_layer * weights).sum(1) % MODULUS

    @cached_property
    def _checksums_of_stacks(self) -> list[SlotChecksums]:
        return [SlotChecksums(stack[0, 0].nbytes, self._device) for stack in self._stacks]
