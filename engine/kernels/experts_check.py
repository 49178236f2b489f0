"""The self-check of the Triton kernels for experts, on the model's own weights.

That also compiles them in each variant that the model calls for, so no step waits for a compiler.
"""

from importlib import import_module

import torch
from torch import Tensor

from mainstay.engine.kernels.stacks import Stack
from mainstay.engine.layers.base import Module
from mainstay.engine.layers.experts import Experts

_TOP_K = 4
_FEW_TOKENS = 3
_OWN_TOKENS = 70  # more than a tile of rows


def is_candidate(model: Module) -> bool:
    """Return whether the model has experts that the Triton kernels could run."""
    return bool(_one_of_each_form(model))


@torch.inference_mode()
def error(model: Module) -> float:
    """Return the largest relative error of any token, beside the reference. NaN counts as infinite."""
    return max(map(_error_of, _one_of_each_form(model)))


def _one_of_each_form(model: Module) -> list[Experts]:
    found = [module for module in model.modules() if isinstance(module, Experts) and module.up.stacks]
    by_form = {(_forms(each.up.stacks), _forms(each.down.stacks), each.own): each for each in reversed(found)}
    return list(by_form.values())


def _forms(stacks: list[Stack]) -> tuple[object, ...]:
    """Return all for which the kernel is compiled."""
    return tuple(
        (
            stack.weight.shape if isinstance(stack.weight, Tensor) else stack.weight.form,
            stack.outputs,
            stack.orders is None,
            stack.biases is None,
        )
        for stack in stacks
    )


def _error_of(experts: Experts) -> float:
    hardware = experts.up.stacks[0].hardware
    own = experts.own
    width = experts.down.inputs
    generator = torch.Generator().manual_seed(0)

    def activate(widened: Tensor) -> Tensor:
        """Use both halves, and stay far from the largest float16."""
        return (widened[:, :width] + widened[:, -width:]).clamp(-1, 1)

    # Enough choices for the larger tile. Most fall on another rank's expert, so that the reference has little to do.
    few_rows = import_module("mainstay.engine.kernels.triton.experts").FEW_ROWS
    tokens = max(few_rows * len(own) // _TOP_K + 1, _OWN_TOKENS)
    stacks = experts.up.stacks + experts.down.stacks
    tested = torch.tensor([own[stack.experts[end]] for stack in stacks for end in (0, -1)])
    expert_ids = torch.full((tokens, _TOP_K), own.stop)
    expert_ids[:_OWN_TOKENS, 0] = own[-1]
    expert_ids[:_OWN_TOKENS, 2] = tested[torch.arange(_OWN_TOKENS) % len(tested)]
    expert_ids = expert_ids.to(hardware.device)
    weights = torch.rand(tokens, _TOP_K, generator=generator).to(hardware.device)
    hidden = torch.randn(tokens, experts.up.inputs, generator=generator).to(hardware.device, hardware.activations)

    checked = slice(_OWN_TOKENS)
    expected = experts.reference(hidden[checked], expert_ids[checked], weights[checked], activate).float()
    errors = []
    for count in (_FEW_TOKENS, tokens):
        actual = experts.fused(hidden[:count], expert_ids[:count], weights[:count], activate)[checked].float()
        errors.append((actual - expected[:count]).norm(dim=1) / expected[:count].norm(dim=1).clamp(min=1e-6))
    return float(torch.cat(errors).nan_to_num(nan=torch.inf, posinf=torch.inf).max())
