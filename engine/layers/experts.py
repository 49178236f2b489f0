"""A mixture of experts, after its router: each token goes through the MLPs that were chosen for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.matmul import Packer
from mainstay.engine.layers.base import ForwardBatch, Module
from mainstay.engine.quantization.weight import Weight

GROUPED_MATMUL = "grouped_product"  # the name of the Triton kernel for experts, among the fused kernels


class GroupedLinear(Module):
    """One projection of all of this rank's experts."""

    def __init__(self) -> None:
        # These two are in host memory between `read` and `to_device`.
        self.weights: list[list[Weight]] = []  # for each expert, as `fuse` gives them
        self.biases: Tensor | None = None  # [experts, outputs]

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        biases = [None] * len(self.weights) if self.biases is None else list(self.biases)
        self.matmuls = [pack(weights, bias, hardware) for weights, bias in zip(self.weights, biases, strict=True)]
        self.weights = []
        self.biases = None

    def own_tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": tensor
            for index, matmul in enumerate(self.matmuls)
            for name, tensor in matmul.tensors().items()
        }


class Experts(Module):
    """The experts that this rank holds (expert parallelism). Whoever builds it fills `up` and `down`."""

    def __init__(self, own: range) -> None:
        self.own = own
        self.up = GroupedLinear()  # with the gate, if there is one
        self.down = GroupedLinear()

    def __call__(
        self,
        hidden: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        activate: Callable[[Tensor], Tensor],
        batch: ForwardBatch,
    ) -> Tensor:
        """Return each token's weighted sum of down(activate(up(x))) over its experts, which are [tokens, top k].

        An expert of another rank adds nothing, so the caller sums the ranks' results. `activate` works row by row.
        """
        outputs = hidden.new_zeros(*expert_ids.shape, hidden.shape[1])
        for expert, up, down in zip(self.own, self.up.matmuls, self.down.matmuls, strict=True):
            tokens, places = torch.where(expert_ids == expert)
            if len(tokens):
                outputs[tokens, places] = down(activate(up(hidden[tokens])))
        return (outputs * weights[..., None]).sum(1).to(hidden.dtype)
