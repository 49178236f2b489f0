"""Tells from their values whether weights have an adapter merged in. No file says so.

Merging adds the adapter's change D to each matrix W. A comparison with the original base settles it. Without that base
there is only a projection: the multiple of D that the weights hold, <W, D> / <D, D>, is near 0 in a base and near 1
after a merge, unless D is very small beside W.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mainstay.engine.checkpoint import merge_plan, quantization_config, tensor_headers, weight_files
from mainstay.engine.checkpoint.lora import SavedModule
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.protocol.adapter import CONFIG_FILE

Matrix = NDArray[np.float32]

_SAMPLED_MATRICES = 32
_SAMPLED_VALUES = 1 << 20  # of each
# Training correlates D with its base, by up to 4 of the standard errors that chance would give in SmolLM2.
_ERRORS_IN_A_BASE = 6
_ERRORS_FROM_A_MERGE = 25  # so this margin is wide
_NEAR = 0.1
# Training that goes on from a merged model may well move the same way again, and so give a multiple of about 1. Only a
# merge gives almost exactly 1, and in every matrix.
_MERGED_WITHIN = 0.05
_MERGED_ERROR = 0.01
_LEAST_SHARE = 0.1  # of what chance would give a base in the directions of D
_INEXACT_SHARE = 0.02  # of D, which a trainer may have computed in 16 bits
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _Projection(NamedTuple):
    """The multiple of the adapter's change that the weights hold, and two estimates of its standard error."""

    multiple: float
    by_chance: float  # if W and D are independent
    between_matrices: float


class _Tensors:
    """The tensors of some weight files, as far as they are plain floats in safetensors."""

    def __init__(self, location: ModelLocation, files: list[str]) -> None:
        self._read_range = location.read_range
        self.saved = tensor_headers.read(files)

    def first_rows(self, name: str | None, rows: int | None = None) -> Matrix | None:
        tensor = self.saved.get(name or "")
        if tensor is None or tensor.offset is None or tensor.dtype not in _STORED_AS or not tensor.shape:
            return None
        shape = (min(rows or tensor.shape[0], tensor.shape[0]), *tensor.shape[1:])
        dtype = np.dtype(_STORED_AS[tensor.dtype])
        values = np.frombuffer(self._read_range(tensor.file, tensor.offset, math.prod(shape) * dtype.itemsize), dtype)
        if tensor.dtype == "BF16":  # the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32).reshape(shape)


class _Sample(NamedTuple):
    """The first rows of one matrix that the adapter changes."""

    name: str
    module: SavedModule
    weight: Matrix
    change: Matrix | None  # None if the adapter is a pickle


class Evidence:
    """What a model's values show of one adapter. A verdict is whether it is merged, or None if that is not clear."""

    def __init__(self, model: ModelLocation, adapter: ModelLocation) -> None:
        adapter_file = weight_files.fetch_adapter(adapter)
        saved = merge_plan.SavedAdapter.read((adapter.folder / CONFIG_FILE).read_bytes(), adapter_file)
        self._modules = [module for module in saved.modules.values() if module.a]
        self._adapter = _Tensors(adapter, [adapter_file])
        self._weights = _Tensors(model, weight_files.fetch(model))
        self._is_quantized = bool(quantization_config.saved_config(model.folder))
        model_type = quantization_config.read_json(model.folder / "config.json").get("model_type")
        self._has_inputs_first = model_type in merge_plan.TYPES_WITH_INPUTS_FIRST

    def adds_nothing(self) -> bool:
        """Return whether the adapter is untrained, or only replaces modules. It does no harm twice then."""
        return all(self._is_zero(module.b) or self._is_zero(module.a) for module in self._modules)

    def by_projection(self) -> bool | None:
        """Judge from the weights alone, by how much of the adapter's change they hold."""
        if not (projection := self._projection()):
            return None
        multiple, by_chance, between_matrices = projection
        if abs(multiple - 1) <= _MERGED_WITHIN and max(by_chance, between_matrices) <= _MERGED_ERROR:
            return True
        is_near_none = abs(multiple) <= max(_NEAR, _ERRORS_IN_A_BASE * by_chance)
        is_far_from_all = 1 - multiple >= max(_ERRORS_FROM_A_MERGE * by_chance, _ERRORS_IN_A_BASE * between_matrices)
        return False if is_near_none and is_far_from_all and not self._lacks_its_directions() else None

    def can_compare(self) -> bool:
        """Return whether an original could settle it, and so is worth its download."""
        return next(self._samples(), None) is not None

    def by_original(self, location: ModelLocation) -> bool | None:
        """Compare the weights with the base that the adapter was trained on. They must be that, or that plus D."""
        original = _Tensors(location, weight_files.fetch(location))
        is_base = is_merge = True
        product = square = 0.0
        for sample in self._samples():
            before = original.first_rows(sample.name, len(sample.weight))
            if before is None or before.shape != sample.weight.shape:
                return None
            dtype = self._weights.saved[sample.name].dtype
            is_base &= np.array_equal(sample.weight, _rounded(before, dtype))
            merged = self._merged(before, sample)
            if merged is None:
                is_merge = False
                continue
            change = merged - before
            allowed = 2 * np.linalg.norm(_rounded(merged, dtype) - merged) + _INEXACT_SHARE * np.linalg.norm(change)
            is_merge &= bool(np.linalg.norm(sample.weight - merged) <= allowed)
            product += _dot(sample.weight - before, change)
            square += _dot(change, change)
        if is_merge and not square:  # the trained layers are not among the samples
            return None
        if is_base:
            return False
        # A merge in 16 bits may have rounded most of a small D away.
        return True if is_merge and abs(product / square - 1) <= _NEAR else None

    def _projection(self) -> _Projection | None:
        sums = [
            (_dot(weight, change), _dot(change, change), _dot(weight, weight) / weight.size)
            for _, _, weight, change in self._samples()
            if change is not None
        ]
        products, squares, variances = np.array(sums).reshape(-1, 3).T
        if not (square := float(squares.sum())):
            return None
        multiple = float(products.sum()) / square
        by_chance = math.sqrt(squares @ variances) / square
        return _Projection(multiple, by_chance, math.hypot(*(products - multiple * squares)) / square)

    def _lacks_its_directions(self) -> bool:
        """Return whether the most changed matrix has next to nothing in the directions that the adapter changes.

        An adapter that cuts those out of its base, as abliteration does, leaves a merge that holds none of its change.
        """
        name, module, *_ = max(self._samples(), key=_size_of_change)
        weight, factors = self._weights.first_rows(name), self._factors(module)
        assert weight is not None
        assert factors
        left, right = factors
        return min(_share_along(weight, left, right), _share_along(weight.T, right.T, left.T)) < _LEAST_SHARE

    def _samples(self) -> Iterator[_Sample]:
        if self._is_quantized:
            return
        layers = [module for module in self._modules if not merge_plan.is_table(f"{module.path}.weight")]
        matched = list(merge_plan.match(layers, self._weights.saved).items())
        for name, module in matched[:: math.ceil(len(matched) / _SAMPLED_MATRICES) or 1]:
            rows = math.ceil(_SAMPLED_VALUES / self._weights.saved[name].shape[-1])
            weight = self._weights.first_rows(name, rows)
            factors = self._factors(module)
            change = factors[0][:rows] @ factors[1] if factors else None
            if weight is not None and (change is None or change.shape == weight.shape):
                yield _Sample(name, module, weight, change)

    def _factors(self, module: SavedModule) -> tuple[Matrix, Matrix] | None:
        """Return the two matrices whose product is the change, as the checkpoint lays that out."""
        a, b = self._adapter.first_rows(module.a), self._adapter.first_rows(module.b)
        if a is None or b is None or not a.ndim == b.ndim == 2:
            return None
        return (module.scaling * a.T, b.T) if self._has_inputs_first else (module.scaling * b, a)

    def _merged(self, before: Matrix, sample: _Sample) -> Matrix | None:
        """Return what merging makes of these rows, if they are enough to tell."""
        if sample.change is None:
            return None
        merged = before + sample.change
        if not sample.module.magnitude:
            return merged
        magnitudes = self._adapter.first_rows(sample.module.magnitude, len(merged))
        if magnitudes is None or self._has_inputs_first:
            return None
        merged *= (magnitudes / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    def _is_zero(self, name: str | None) -> bool:
        values = self._adapter.first_rows(name)
        return values is not None and not values.any()


def _dot(first: Matrix, second: Matrix) -> float:
    return float((first * second).sum())


def _size_of_change(sample: _Sample) -> float:
    return 0.0 if sample.change is None else _dot(sample.change, sample.change)


def _share_along(weight: Matrix, left: Matrix, right: Matrix) -> float:
    """Return |D'W|^2 for D = left @ right, over what it would be if the two were independent."""
    gram = right @ right.T
    along = left.T @ weight
    by_chance = _dot(left.T @ left, gram) * float(np.linalg.norm(weight)) ** 2 / len(weight)
    return _dot(gram @ along, along) / by_chance if by_chance else 0.0


def _rounded(values: Matrix, dtype: str) -> Matrix:
    """Return the values as a file of this dtype would give them back."""
    if dtype != "BF16":
        return values.astype(_STORED_AS[dtype]).astype(np.float32)
    bits = values.view(np.uint32)
    to_nearest_even = bits + 0x7FFF + (bits >> 16 & 1)
    return (to_nearest_even >> 16 << 16).view(np.float32)
