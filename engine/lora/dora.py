"""DoRA's scales: each output's magnitude, over the norm of its row of W + b @ a.

The base's weights are packed, and perhaps quantized. So the norms are found by multiplying by them, as they are served.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels.cpu.matmul import CpuMatmul
from mainstay.engine.kernels.matmul import Matmul

# The length of each vector that a matmul is probed with. In 16 bits, a bias would swamp the product of a unit vector.
_PROBE_LENGTH = 256.0
_PROBED_AT_ONCE = 1 << 22  # inputs or outputs, of all rows


class Scaling(NamedTuple):
    """One module's `scales` and `offsets`, which `settle` fills in. All are float32 [outputs], on the device."""

    scales: Tensor
    offsets: Tensor
    magnitudes: Tensor
    squares: Tensor  # of each row's norm, over this rank's inputs
    bias: Tensor  # which is not scaled
    is_summed: bool  # the other ranks have the other inputs

    @classmethod
    def unsettled(
        cls, magnitudes: Tensor, squares: Tensor, bias: Tensor, is_summed: bool, device: torch.device
    ) -> "Scaling":
        scales, offsets, *known = torch.stack([bias, bias, magnitudes, squares, bias]).to(device)
        return cls(scales, offsets, known[0], known[1], known[2], is_summed)


def settle(scalings: list[Scaling], group: TensorParallelGroup) -> None:
    """Work out the scales. Every rank must call this together."""
    if summed := [scaling.squares for scaling in scalings if scaling.is_summed]:
        sums = group.all_reduce(torch.cat(summed)).split([len(squares) for squares in summed])
        for squares, total in zip(summed, sums, strict=True):
            squares.copy_(total)
    for scales, offsets, magnitudes, squares, bias, _ in scalings:
        scales.copy_(torch.where(squares > 0, magnitudes * squares.rsqrt(), 0))
        offsets.copy_(bias - scales * bias)


class ProbedMatrix:
    """What DoRA needs to know of a matmul's weight, W. All tensors are float32, in host memory."""

    def __init__(self, matmul: Matmul, inputs: int, hardware: Hardware) -> None:
        self._matmul = matmul.without_int8_inputs() if isinstance(matmul, CpuMatmul) else matmul
        self._hardware = hardware
        self.bias = self._multiply(torch.zeros(1, inputs))[0].cpu()
        self._squares = matmul.row_squares(inputs) if isinstance(matmul, CpuMatmul) else self._probed_squares(inputs)

    def adapted_squares(self, a: Tensor, b: Tensor, outputs: slice) -> Tensor:
        """Return the squared norms of these rows of W + b @ a, without forming that sum."""
        lengths = a.norm(dim=1, keepdim=True).clamp(min=1e-20)
        a_by_weight = self._product(a / lengths)[:, outputs].cpu() * lengths
        added: Tensor = ((2 * a_by_weight.T + b @ (a @ a.T)) * b).sum(1)
        return self._squares[outputs] + added

    def _probed_squares(self, inputs: int) -> Tensor:
        at_once = max(_PROBED_AT_ONCE // max(inputs, len(self.bias)), 1)
        squares = torch.zeros_like(self.bias, device=self._hardware.device)
        for columns in torch.arange(inputs, device=self._hardware.device).split(at_once):
            units = squares.new_zeros(len(columns), inputs).scatter_(1, columns[:, None], 1.0)
            squares += self._product(units).square_().sum(0)
        return squares.cpu()

    def _product(self, units: Tensor) -> Tensor:
        """Return units @ W.T, on the device."""
        return (self._multiply(units * _PROBE_LENGTH) - self.bias.to(self._hardware.device)) / _PROBE_LENGTH

    def _multiply(self, x: Tensor) -> Tensor:
        return self._matmul(x.to(self._hardware.device, self._hardware.activations)).float()
