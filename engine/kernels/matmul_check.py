"""The self-check of the Triton kernels for quantized matrices, on the model's own weights.

That also compiles them in each variant that the model calls for, so no step waits for a compiler.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from mainstay.engine.kernels import tiles
from mainstay.engine.kernels.fp8_scaling import FP8_MAX
from mainstay.engine.kernels.matmul import FP8_MATMUL, QUANTIZED_MATMUL, WIDENED_MATMUL, QuantizedMatmul
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.weight import count_inputs

_FEW_ROWS = 3


def candidates(matmuls: list[QuantizedMatmul], quantization: Quantization | None) -> list[str]:
    """Return the kernels to try. Inputs are rounded to FP8 only if the checkpoint was made for that."""
    names = [QUANTIZED_MATMUL, WIDENED_MATMUL] if matmuls else []
    if quantization and quantization.fp8_activations and any(matmul.fp8_scaling for matmul in matmuls):
        names.append(FP8_MATMUL)
    return names


def results(kernel: str, matmuls: list[QuantizedMatmul]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a kernel's results beside the reference's, on the first matrix of each form that it can run."""
    if kernel == FP8_MATMUL:
        matmuls = [matmul for matmul in matmuls if matmul.fp8_scaling]
    first_of_each_form = {_form(kernel, matmul): matmul for matmul in reversed(matmuls)}
    generator = torch.Generator().manual_seed(0)
    for matmul in first_of_each_form.values():
        hardware = matmul.hardware
        row_tiles = () if kernel == WIDENED_MATMUL else tiles.row_tiles(hardware.activations, hardware.capability)
        most_rows = 2 * row_tiles[-1] - 1 if row_tiles else _FEW_ROWS
        x = torch.randn(most_rows, count_inputs(matmul.weight), generator=generator).to(hardware.device)
        x = (_exact_in_fp8(x) if kernel == FP8_MATMUL else x).to(hardware.activations)
        expected = replace(matmul, kernels=())(x)
        tested = replace(matmul, kernels=(kernel,))
        for size in row_tiles:
            yield tested(x[: size - 1]), expected[: size - 1]
        # As in a large batch: several tiles of rows, and no idle SM to split the inputs for.
        yield replace(tested, hardware=replace(hardware, processors=0))(x), expected


def _form(kernel: str, matmul: QuantizedMatmul) -> tuple[object, ...]:
    """Return all for which a kernel is compiled."""
    scaling = matmul.fp8_scaling if kernel == FP8_MATMUL else None
    return matmul.weight.form, matmul.bias is None, scaling and scaling.input_group


def _exact_in_fp8(normal: Tensor) -> Tensor:
    """Return inputs that lose nothing when rounded to FP8, though their scales differ by row and by block."""
    levels = (normal * 128).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()
    levels[:, :: tiles.FP8_BLOCK] = FP8_MAX
    rows, columns = (torch.arange(size, device=normal.device) for size in normal.shape)
    return levels / 2 ** (7 + (rows[:, None] + columns // tiles.FP8_BLOCK) % 3)
