"""Puts one rank's part of an adapter on the device, in the form that the kernels read."""

import torch
from torch import Tensor

from mainstay.engine.kernels import lora, matmul
from mainstay.engine.kernels.cpu import memory
from mainstay.engine.kernels.lora import Delta
from mainstay.engine.layers.linear import Linear
from mainstay.engine.lora.cutting import Cut
from mainstay.engine.lora.dora import ProbedMatrix, Scaling
from mainstay.engine.lora.resident import EmbeddingChange, Resident
from mainstay.engine.lora.targets import Target, Targets
from mainstay.engine.lora.weights import ModuleWeights
from mainstay.engine.models.base import Model

_ROWS_AT_ONCE = 4096


class Placer:
    """Places adapters on one model. It remembers what it has found out about the base's weights."""

    def __init__(self, model: Model, targets: Targets) -> None:
        self._model = model
        self._hardware = model.hardware
        self._targets = targets
        self._probed: dict[Linear, ProbedMatrix] = {}

    def place(self, cut: Cut) -> Resident:
        """Return the adapter on the device. Its DoRA scales are yet to be settled."""
        targets = self._targets
        resident = Resident(torch.zeros(len(targets.linears), lora.ENTRY_FIELDS, dtype=torch.int64))
        if embedding := cut.modules.get(targets.embedding_path):
            self._place_embedding(embedding, cut.vocabulary, resident)
        if head := cut.modules.get(targets.head_path):
            self._replace_head(head, resident)

        changed = [
            (target, module.a, module.b, module.magnitude)
            for path, target in targets.linears.items()
            if (module := cut.modules.get(path)) and module.a is not None and module.b is not None
        ]
        matrices = iter(self._end_to_end([lora.padded(each) for _, a, b, _ in changed for each in (a, b.T)]))
        for target, a, b, magnitudes in changed:
            delta = Delta(next(matrices), next(matrices), None, None, target.first, len(b))
            if magnitudes is not None:
                scaling = self._scaling(target, a, b, magnitudes, resident)
                resident.scalings.append(scaling)
                delta = delta._replace(scales=scaling.scales, offsets=scaling.offsets)
            resident.deltas.setdefault(target.linear, []).append(delta)
            resident.entries[target.number] = torch.tensor(delta.entry())
        resident.entries = resident.entries.to(self._hardware.device)
        return resident

    def _end_to_end(self, matrices: list[Tensor]) -> list[Tensor]:
        """Return copies in one stretch of the device's memory, so that a step reads an adapter in sequence."""
        dtype = self._hardware.dtype
        sizes = [matrix.numel() for matrix in matrices]
        whole = memory.region(sum(sizes) * dtype.itemsize).view(dtype)
        for matrix, place in zip(matrices, whole.split(sizes), strict=True):
            place.view_as(matrix).copy_(matrix)
        places = whole.to(self._hardware.device).split(sizes)
        return [place.view_as(matrix) for matrix, place in zip(matrices, places, strict=True)]

    def _scaling(self, target: Target, a: Tensor, b: Tensor, magnitudes: Tensor, resident: Resident) -> Scaling:
        linear, part, first, _ = target
        inputs = len(part.columns)
        if replacement := resident.replacements.get(linear):
            probed = ProbedMatrix(replacement, inputs, self._hardware)
        elif linear in self._probed:
            probed = self._probed[linear]
        else:
            probed = self._probed[linear] = ProbedMatrix(linear.matmul, inputs, self._hardware)
        outputs = slice(first, first + len(b))
        squares = probed.adapted_squares(a, b, outputs)
        return Scaling.unsettled(magnitudes, squares, probed.bias[outputs], inputs < part.inputs, self._hardware.device)

    def _replace_head(self, head: ModuleWeights, resident: Resident) -> None:
        if head.weight is None:
            return
        hardware = self._hardware
        linear = self._model.lm_head
        bias = head.bias
        if bias is None:  # the table may be that of a tied embedding, and then the base's bias stays
            zeros = torch.zeros(1, head.weight.shape[1], dtype=hardware.activations, device=hardware.device)
            bias = linear.matmul(zeros)[0]
        resident.replacements[linear] = matmul.packed([head.weight.to(hardware.dtype)], bias, hardware)

    def _place_embedding(self, module: ModuleWeights, vocabulary: int, resident: Resident) -> None:
        hardware = self._hardware
        ids = self._targets.embedding.columns
        first_id = int(ids[0])
        scales = None
        if module.magnitude is not None:
            own_rows = max(min(vocabulary - first_id, len(ids)), 0)  # without those that pad
            squares = self._embedding_squares(module, own_rows)
            scaling = Scaling.unsettled(module.magnitude, squares, torch.zeros_like(squares), True, hardware.device)
            resident.scalings.append(scaling)
            scales = scaling.scales

        def on_device(matrix: Tensor) -> Tensor:
            return matrix.to(hardware.dtype).contiguous().to(hardware.device)

        resident.embedding = EmbeddingChange(
            first_id=first_id,
            last_row=len(ids) - 1,
            scale=self._model.embedding.scale,
            table=None if module.weight is None else on_device(module.weight),
            a=None if module.a is None else on_device(module.a.T),
            b=None if module.b is None else matmul.packed([module.b], None, hardware),
            scales=scales,
        )

    def _embedding_squares(self, module: ModuleWeights, own_rows: int) -> Tensor:
        """Return the squared norm of each column of this rank's rows, under the adapter."""
        assert module.a is not None
        assert module.b is not None
        squares = torch.zeros(len(module.b))
        for rows in torch.arange(own_rows).split(_ROWS_AT_ONCE):
            if module.weight is None:
                table = self._model.embedding.unscaled(rows.to(self._hardware.device)).cpu()
            else:
                table = module.weight[rows]
            squares += torch.addmm(table.float(), module.a.T[rows], module.b.T).square_().sum(0)
        return squares
