"""Sorts the matrices of a projection's experts into stacks of one form, each of which takes one call of a kernel.

There is nearly always one stack. There are more where experts differ in format, or where gate and up cannot be fused.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels.matmul import DenseMatmul, Matmul, QuantizedMatmul, tensors_of
from mainstay.engine.quantization.weight import Quantized, Weight, cat_outputs, have_same_format, only_tensors


@dataclass
class Members:
    """The matrices that will make one stack, in host memory."""

    outputs: range  # which of the projection's outputs they give
    experts: list[int] = field(default_factory=list)  # counted from this rank's first
    weights: list[Weight] = field(default_factory=list)
    biases: list[Tensor] = field(default_factory=list)  # or none


def sort_by_form(weights: list[list[Weight]], biases: Tensor | None) -> list[Members]:
    """Sort each expert's matrices, whose outputs lie side by side, by their outputs and their format."""
    found: list[Members] = []
    for expert, parts in enumerate(weights):
        outputs = range(0)
        for weight in parts:
            outputs = range(outputs.stop, outputs.stop + len(weight))
            alike = (each for each in found if each.outputs == outputs and have_same_format(each.weights[0], weight))
            if (members := next(alike, None)) is None:
                members = Members(outputs)
                found.append(members)
            members.experts.append(expert)
            members.weights.append(weight)
            if biases is not None:
                members.biases.append(biases[expert, outputs.start : outputs.stop])
    return found


class Stack:
    """Matrices that lie one under another, each in its usual layout. The Triton kernel and the reference read this."""

    weight: Weight  # [matrices * outputs, columns]

    def __init__(self, members: Members, hardware: Hardware) -> None:
        device = hardware.device
        self.hardware = hardware
        self.outputs = members.outputs
        self.experts = members.experts
        self.expert_ids = torch.tensor(members.experts, dtype=torch.int32, device=device)

        quantized = [weight for weight in members.weights if isinstance(weight, Quantized)]
        orders = [weight.order for weight in quantized if weight.order is not None]
        self.orders = torch.stack(orders).to(device) if orders else None  # each matrix has its own
        if quantized:
            self.weight = replace(cat_outputs(quantized), order=None).to(device)
        else:
            dense = [weight for weight in members.weights if isinstance(weight, Tensor)]
            self.weight = torch.cat(dense).to(device).to(hardware.dtype)
        bias_dtype = hardware.activations if quantized else hardware.dtype
        self.biases = torch.stack(members.biases).to(device, bias_dtype) if members.biases else None

    def matmul(self, index: int) -> Matmul:
        """Return the plain matmul of one matrix. It is made of views, so it must not be kept."""
        rows = slice(index * len(self.outputs), (index + 1) * len(self.outputs))
        bias = None if self.biases is None else self.biases[index]
        if isinstance(self.weight, Tensor):
            return DenseMatmul(self.weight[rows], bias)
        order = None if self.orders is None else self.orders[index]
        return QuantizedMatmul(replace(self.weight.rows(rows), order=order), bias, self.hardware)

    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.weight, self.biases) | only_tensors(orders=self.orders, experts=self.expert_ids)
