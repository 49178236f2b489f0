"""Reads a base's checkpoint as if an adapter had been merged into it, so that the adapter costs a step nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mainstay.engine.checkpoint import merge_plan
from mainstay.engine.checkpoint.merge_plan import Change
from mainstay.engine.loader.safetensors import FLOATS, WHOLE, Part, SafetensorsReader
from mainstay.engine.lora.weights import ModuleWeights
from mainstay.engine.protocol.adapter import MergedAdapter
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.online import QuantizingReader
from mainstay.engine.quantization.weight import Codes


class MergingReader(SafetensorsReader):
    """Merges each changed tensor in float32, and leaves the others to the base's reader.

    --quantize rounds a matrix after its merge. One that was saved quantized stays plain once it is merged: its values
    lie on the format's levels, so a second rounding would take most of the adapter's small changes away again.
    """

    def __init__(self, base: SafetensorsReader, adapter: MergedAdapter, quantization: Quantization | None) -> None:
        super().__init__([])
        self.headers = merge_plan.merged_headers(adapter, base.headers, quantization)
        self._base = base
        self._adapter = SafetensorsReader([adapter.file])
        self._changes = merge_plan.plan(adapter, base.headers, quantization)
        self._untied = [name for name in self._changes if name not in base]
        for change in self._changes.values():
            base.ignore(change.source)

    def __contains__(self, name: str) -> bool:
        return name in self._changes or name in self._base

    def names(self) -> list[str]:
        return [*self._base.names(), *self._untied]

    def ignore(self, name: str) -> None:
        self._taken.add(name)
        self._base.ignore(name)

    def shape(self, name: str) -> list[int]:
        return list(self._changes[name].shape) if name in self._changes else self._base.shape(name)

    def take(self, name: str, *shape: int, part: Part = WHOLE, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
        if not (change := self._changes.get(name)):
            return self._base.take(name, *shape, part=part, dtypes=dtypes)
        if change.shape != list(shape):
            raise StartError(f"the adapter is for a {name} of {change.shape}, but config.json calls for {list(shape)}")
        self._taken.add(name)
        module = change.module
        if module.weight and not module.a:
            return self._adapter.take(module.weight, *shape, part=part)
        rows, columns = part if isinstance(part, tuple) else (part, WHOLE)
        rows = slice(*rows.indices(shape[0]))  # the base's table may have more
        merged = self._merged(change, rows, columns) if module.a else self._unmerged(change, rows, columns)
        if not merged.isfinite().all():
            raise StartError(f"{name} holds values that are not finite once the adapter is merged into it")
        return merged

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        name = f"{module}.weight"
        if name not in self._changes:
            return self._base.matrix(module, outputs, inputs, rows, columns, quantize_at_load)
        if quantize_at_load and isinstance(self._base, QuantizingReader):
            return self._base.quantize(self, name, outputs, inputs, rows, columns)
        return self.take(name, outputs, inputs, part=(rows, columns))

    def expert(
        self, name: str, index: int, experts: int, outputs: int, inputs: int, transposed: bool
    ) -> Tensor | Codes:
        return self._base.expert(name, index, experts, outputs, inputs, transposed)

    def check_all_taken(self) -> None:
        if unplaced := [name for name in self._untied if name not in self._taken]:
            raise StartError(f"the adapter unties the embedding and the LM head, but the model has no {unplaced[0]}")
        self._base.check_all_taken()

    def _merged(self, change: Change, rows: slice, columns: slice) -> Tensor:
        """Return part of a matrix with LoRA. Only that part is computed, but DoRA needs all the inputs of an output."""
        module = change.module
        names = filter(None, (module.a, module.b, module.magnitude))
        tensors = {name: self._adapter.take(name, *self._adapter.shape(name)) for name in names}
        a, b, magnitude, *_ = ModuleWeights.of(module._replace(weight=None, bias=None), tensors)
        assert a is not None
        assert b is not None
        is_transposed = module.is_embedding or change.inputs_first
        outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
        computed, kept = (inputs, WHOLE) if magnitude is None else (slice(0, a.shape[1]), inputs)
        magnitude = None if magnitude is None else magnitude[outputs]
        lora = ModuleWeights(a[:, computed], b[outputs], magnitude, weight=None, bias=None, is_embedding=is_transposed)
        if is_transposed:
            return lora.merged(self._unmerged(change, computed, outputs))[kept].contiguous()
        return lora.merged(self._unmerged(change, outputs, computed))[:, kept].contiguous()

    def _unmerged(self, change: Change, rows: slice, columns: slice) -> Tensor:
        """Return part of the matrix that LoRA is added to: the adapter's own, or else the base's."""
        if change.module.weight:
            return self._adapter.take(change.module.weight, *change.shape, part=(rows, columns))
        outputs, inputs = self._base.shape(change.source) if merge_plan.is_table(change.source) else change.shape
        module = change.source.removesuffix(".weight")
        matrix = self._base.matrix(module, outputs, inputs, rows, columns, quantize_at_load=False)
        return matrix if isinstance(matrix, Tensor) else matrix.dequantize()
