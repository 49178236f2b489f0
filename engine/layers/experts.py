"""A mixture of experts, after its router: each token goes through the MLPs that were chosen for it."""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.cpu import experts as cpu_kernels
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.experts import PackedStack
from mainstay.engine.kernels.matmul import Packer, packed
from mainstay.engine.kernels.stacks import Stack, sort_by_form
from mainstay.engine.layers.base import ForwardBatch, Module
from mainstay.engine.quantization.weight import Weight, count_inputs

GROUPED_MATMUL = "grouped_product"  # the name of the Triton kernel for experts, among the fused kernels

Activation = Callable[[Tensor], Tensor]


class GroupedLinear(Module):
    """One projection of all of this rank's experts."""

    def __init__(self) -> None:
        # These two are in host memory between `read` and `to_device`.
        self.weights: list[list[Weight]] = []  # for each expert, as `fuse` gives them
        self.biases: Tensor | None = None  # [experts, outputs]
        # `to_device` fills one of these two.
        self.stacks: list[Stack] = []
        self.packed_stacks: list[PackedStack] = []  # for the compiled CPU kernel
        self.inputs = 0
        self.outputs = 0

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        """Stack the experts' matrices. As in a `Linear`, only the usual `pack` lays them out for the CPU kernel."""
        if self.weights:
            self.inputs = count_inputs(self.weights[0][0])
            self.outputs = sum(map(len, self.weights[0]))
        for members in sort_by_form(self.weights, self.biases):
            if hardware.has_native and pack is packed:
                self.packed_stacks.append(PackedStack(members, hardware.dtype, pairs=library.has_pairs()))
            else:
                self.stacks.append(Stack(members, hardware))
        self.weights = []
        self.biases = None

    def own_tensors(self) -> dict[str, Tensor]:
        stacks: list[Stack | PackedStack] = [*self.stacks, *self.packed_stacks]
        return {
            f"{index}.{name}": tensor for index, stack in enumerate(stacks) for name, tensor in stack.tensors().items()
        }

    def multiply_one(self, x: Tensor, expert: int) -> Tensor:
        """Multiply by one expert's matrix with torch. Experts are counted from this rank's first."""
        out = x.new_empty(len(x), self.outputs)
        for stack in self.stacks:
            if expert in stack.experts:
                out[:, stack.outputs.start : stack.outputs.stop] = stack.matmul(stack.experts.index(expert))(x)
        return out


class Experts(Module):
    """The experts that this rank holds (expert parallelism). Whoever builds it fills `up` and `down`."""

    def __init__(self, own: range) -> None:
        self.own = own
        self.up = GroupedLinear()  # with the gate, if there is one
        self.down = GroupedLinear()

    def __call__(
        self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, activate: Activation, batch: ForwardBatch
    ) -> Tensor:
        """Return each token's weighted sum of down(activate(up(x))) over its experts, which are [tokens, top k].

        An expert of another rank adds nothing, so the caller sums the ranks' results. `activate` works row by row, and
        on a GPU is also handed rows of no meaning.
        """
        if not self.own or not len(hidden):
            return torch.zeros_like(hidden)
        if hidden.shape[1] != self.up.inputs or not expert_ids.shape == weights.shape == (len(hidden), weights.size(1)):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (hidden, expert_ids, weights))
            raise ValueError(f"experts of {self.up.inputs} inputs cannot take states, ids and weights of {shapes}")
        if self.up.packed_stacks:
            return self._compiled(hidden, expert_ids, weights, activate)
        if GROUPED_MATMUL in batch.fused_kernels:
            return self.fused(hidden, expert_ids, weights, activate)
        return self.reference(hidden, expert_ids, weights, activate)

    def can_capture(self, fused_kernels: tuple[str, ...]) -> bool:
        """Return whether, with these Triton kernels, a call never waits for the device, as a CUDA graph requires."""
        return GROUPED_MATMUL in fused_kernels or not self.own

    def reference(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, activate: Activation) -> Tensor:
        """Loop over the chosen experts with torch."""
        products = hidden.new_zeros(*expert_ids.shape, self.down.outputs)
        for expert in expert_ids.unique().tolist():
            if expert in self.own:
                index = expert - self.own.start
                tokens, places = torch.where(expert_ids == expert)
                activated = activate(self.up.multiply_one(hidden[tokens], index))
                products[tokens, places] = self.down.multiply_one(activated.to(hidden.dtype), index)
        return (products * weights.float()[..., None]).sum(1).to(hidden.dtype)

    def fused(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, activate: Activation) -> Tensor:
        """Run the Triton kernels."""
        kernels = import_module("mainstay.engine.kernels.triton.experts")
        routing = kernels.route(expert_ids, self.own)
        widened = kernels.multiply(hidden, self.up.stacks, self.up.outputs, routing, by_token=True)
        activated = self._activated(widened, activate)
        products = kernels.multiply(activated, self.down.stacks, self.down.outputs, routing, by_token=False)
        out: Tensor = kernels.combine(products, weights, routing)
        return out

    def _compiled(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, activate: Activation) -> Tensor:
        routing = cpu_kernels.route(expert_ids, self.own)
        if not routing.computed_rows:
            return hidden.new_zeros(len(hidden), self.down.outputs)
        widened = cpu_kernels.multiply(hidden, self.up.packed_stacks, self.up.outputs, routing, by_token=True)
        activated = self._activated(widened, activate)
        products = cpu_kernels.multiply(activated, self.down.packed_stacks, self.down.outputs, routing, by_token=False)
        return cpu_kernels.combine(products, weights, routing).to(hidden.dtype)

    def _activated(self, widened: Tensor, activate: Activation) -> Tensor:
        """Apply the activation, and check its shape, since the kernels would read past a wrong one."""
        activated = activate(widened)
        if activated.shape != (len(widened), self.down.inputs):
            raise ValueError(f"the activation gave {list(activated.shape)}, for experts {self.down.inputs} wide")
        return activated.to(widened.dtype)
