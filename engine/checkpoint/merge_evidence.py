"""Tells from their values whether weights have an adapter merged in. No file says so.

Merging adds the adapter's change D to each matrix W. So the multiple of D that the weights hold, <W, D> / <D, D>, is
greater by 1 in merged weights than in their base. In a base it is near 0, unless D is very small beside W. Then only a
comparison with the original base can tell.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mainstay.engine.checkpoint import merge_plan, quantization_config, tensor_headers, weight_files
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.checkpoint.tensor_headers import SavedTensor
from mainstay.engine.protocol.adapter import CONFIG_FILE

Matrix = NDArray[np.float32]

_SAMPLED_MATRICES = 32
_SAMPLED_VALUES = 1 << 20  # of each
# A verdict needs a multiple that is near its own value, and this many standard errors from the other. Training does
# correlate D with its base, by up to 4 of the errors that chance would give in SmolLM2, so that margin is wide.
_NEAR = 0.3
_NEAR_THE_ORIGINAL = 0.05  # a merge in 16 bits may have rounded most of a small D away
_ERRORS_BY_CHANCE = 25
_ERRORS_BETWEEN_MATRICES = 6
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _Sample(NamedTuple):
    """The sums over one matrix's first rows."""

    product: float  # <W, D>
    square: float  # <D, D>
    variance: float  # that of <W, D>, if the two are independent


class _Tensors:
    """The tensors of some weight files, as far as they are plain floats in safetensors."""

    def __init__(self, location: ModelLocation, files: list[str]) -> None:
        self._read_range = location.read_range
        self.saved: dict[str, SavedTensor] = tensor_headers.read(files)

    def first_rows(self, name: str | None, rows: int | None = None) -> Matrix | None:
        tensor = self.saved.get(name or "")
        if tensor is None or tensor.offset is None or tensor.dtype not in _STORED_AS or len(tensor.shape) != 2:
            return None
        shape = (min(rows or tensor.shape[0], tensor.shape[0]), tensor.shape[1])
        dtype = np.dtype(_STORED_AS[tensor.dtype])
        values = np.frombuffer(self._read_range(tensor.file, tensor.offset, math.prod(shape) * dtype.itemsize), dtype)
        if tensor.dtype == "BF16":  # the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32).reshape(shape)


def is_merged(model: ModelLocation, adapter: ModelLocation, original: ModelLocation | None = None) -> bool | None:
    """Return whether the model has the adapter in it, or None if that is not clear.

    With the `original` that the adapter was trained on, the model's difference from that is measured.
    """
    adapter_file = weight_files.fetch_adapter(adapter)
    saved = merge_plan.SavedAdapter.read((adapter.folder / CONFIG_FILE).read_bytes(), adapter_file)
    if not any(module.a for module in saved.modules.values()):
        return False  # it only replaces modules, which does no harm twice
    if not can_measure(model):
        return None
    samples = list(_samples(saved, _Tensors(adapter, [adapter_file]), model, original))
    if not samples:
        return None
    square = sum(sample.square for sample in samples)
    if square == 0:
        return False  # it has not been trained, so it changes nothing
    multiple = sum(sample.product for sample in samples) / square
    by_chance = math.sqrt(sum(sample.variance for sample in samples))
    between_matrices = math.hypot(*(sample.product - multiple * sample.square for sample in samples))
    margin = max(_ERRORS_BY_CHANCE * by_chance, _ERRORS_BETWEEN_MATRICES * between_matrices) / square
    if abs(multiple) <= (_NEAR_THE_ORIGINAL if original else _NEAR) and 1 - multiple >= margin:
        return False
    return True if abs(multiple - 1) <= _NEAR and multiple >= margin else None


def can_measure(model: ModelLocation) -> bool:
    """Return whether a model's weights are plain safetensors, the only kind that is read without torch."""
    is_pickled = any(file.endswith(".bin") for file in weight_files.fetch(model))
    return not (is_pickled or quantization_config.saved_config(model.folder))


def _samples(
    saved: merge_plan.SavedAdapter, adapter: _Tensors, model: ModelLocation, original: ModelLocation | None
) -> Iterator[_Sample]:
    weights = _Tensors(model, weight_files.fetch(model))
    original_weights = original and _Tensors(original, weight_files.fetch(original))
    model_type = quantization_config.read_json(model.folder / "config.json").get("model_type")
    layers = [
        module for path, module in saved.modules.items() if module.a and not merge_plan.is_table(f"{path}.weight")
    ]
    matched = list(merge_plan.match(layers, weights.saved).items())
    for name, module in matched[:: math.ceil(len(matched) / _SAMPLED_MATRICES) or 1]:
        a, b = adapter.first_rows(module.a), adapter.first_rows(module.b)
        if a is None or b is None:
            continue
        left, right = (a.T, b.T) if model_type in merge_plan.TYPES_WITH_INPUTS_FIRST else (b, a)
        rows = math.ceil(_SAMPLED_VALUES / right.shape[1])
        change = module.scaling * left[:rows] @ right
        weight = weights.first_rows(name, rows)
        before = original_weights.first_rows(name, rows) if original_weights else np.zeros_like(change)
        if weight is not None and before is not None and weight.shape == before.shape == change.shape:
            weight -= before
            square = float(np.square(change).sum())
            yield _Sample(float((weight * change).sum()), square, square * float(np.square(weight).mean()))
