"""The compiled kernels for a mixture of experts, in `csrc/experts.h`. A token's result is the same in any batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.library import Code
from mainstay.engine.kernels.cpu.matmul import arena, pack
from mainstay.engine.kernels.stacks import Members

_PER_MATRIX = ("panels", "bias", "order", "super_scales")  # the other fields are the same throughout a stack


class PackedStack:
    """Matrices of one form, each laid out as for the compiled matmul."""

    def __init__(self, members: Members, dtype: torch.dtype, pairs: bool) -> None:
        self.outputs = members.outputs
        self.expert_ids = torch.tensor(members.experts, dtype=torch.int32)
        stacked: dict[str, Any] = {}
        for index, weight in enumerate(members.weights):
            packed = pack(weight, members.biases[index] if members.biases else None, dtype, pairs, _scratch)
            for name, tensor in packed.tensors().items():
                if name in _PER_MATRIX:
                    if index == 0:
                        stacked[name] = arena.empty([len(members.weights), tensor.numel()], tensor.dtype)
                    stacked[name][index] = tensor.flatten()
        self.packed = packed._replace(**stacked)
        self.weight_bytes = packed.panels.nbytes
        self.super_scale_bytes = 0 if packed.super_scales is None else packed.super_scales.nbytes

    def tensors(self) -> dict[str, Tensor]:
        return self.packed.tensors() | {"experts": self.expert_ids}


def _scratch(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


class Routing(NamedTuple):
    """The tokens' choices of experts, sorted by expert. Each choice has a row in the experts' products."""

    starts: Tensor  # each expert's first row
    sources: Tensor  # each row's token
    rows: Tensor  # each choice's row
    computed_rows: int  # those of this rank's experts, which come first


def route(expert_ids: Tensor, own: range) -> Routing:
    expert_ids = expert_ids.long().contiguous()
    starts = torch.empty(len(own) + 1, dtype=torch.int32)
    sources = torch.empty(expert_ids.numel(), dtype=torch.int32)
    rows = torch.empty_like(sources)
    library.call(Code.ROUTE, expert_ids, *expert_ids.shape, own.start, len(own), starts, sources, rows)
    return Routing(starts, sources, rows, int(starts[-1]))


def multiply(x: Tensor, stacks: list[PackedStack], outputs: int, routing: Routing, by_token: bool) -> Tensor:
    """Return each row's product with its expert's matrix. `x` has a row for each token, or else is sorted already."""
    x = x.float().contiguous()
    out = torch.empty(routing.computed_rows, outputs, dtype=torch.float32)
    sources = routing.sources if by_token else None
    for stack in stacks:
        own_out = out[:, stack.outputs.start :] if stack.outputs.start else out
        matrices = stack.expert_ids, stack.expert_ids.numel(), stack.weight_bytes, stack.super_scale_bytes
        linear = x, *x.shape, own_out, outputs, *stack.packed
        library.call(Code.GROUPED_LINEAR, routing.starts, sources, *matrices, *linear)
    return out


def combine(products: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Return each token's weighted sum of its rows."""
    weights = weights.float().contiguous()
    out = products.new_empty(weights.shape[0], products.shape[1])
    library.call(Code.COMBINE, products, routing.rows, weights, out, *weights.shape, *products.shape)
    return out
