"""Copies each context out of its pages for torch's fused attention. It runs on any device, and is the last resort."""

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttendPart
from mainstay.engine.attention.dense import dense
from mainstay.engine.attention.grouped import GroupedAttention


class GatherAttention(GroupedAttention):
    name = "gather"

    def decoder(self, slots: Tensor, padding: Tensor, hidden: dict[int, Tensor]) -> AttendPart:
        masks = {
            window: self.memory.new_zeros(each.shape).masked_fill_(each, -torch.inf)[:, None, None]
            for window, each in hidden.items()
        }

        def decode(layer: int, q: Tensor) -> Tensor:
            keys, values = (each[slots].transpose(1, 2) for each in self.by_slot[layer])
            # The query heads that share a KV head stand as that head's queries.
            queries = q.unflatten(1, (self.shape.kv_heads, -1))
            return dense(queries, keys, values, masks[self.shape.window(layer)], self.shape).flatten(1)

        return decode
