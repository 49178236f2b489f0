"""Cuts one rank's part out of an adapter, in host memory. It shows the adapter's size before the device is touched."""

from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.checkpoint import lora as peft
from mainstay.engine.checkpoint.lora import AdapterError, LoraConfig
from mainstay.engine.kernels.matmul import DenseMatmul
from mainstay.engine.layers.linear import SavedPart
from mainstay.engine.lora.targets import Targets
from mainstay.engine.lora.weights import ModuleWeights
from mainstay.engine.models.base import Model
from mainstay.engine.quantization.weight import Weight

_COMPARED_ROWS = 4096


class Cut(NamedTuple):
    """One rank's part of an adapter."""

    modules: dict[str, ModuleWeights]  # by the path of their target
    vocabulary: int  # of its embedding, if it has one
    changes_tower: bool

    def size(self, dtype: torch.dtype) -> int:
        """Return the bytes that it takes on the device, but for a little padding."""
        matrices = [each for module in self.modules.values() for each in (module.a, module.b, module.weight)]
        return sum(matrix.numel() for matrix in matrices if matrix is not None) * dtype.itemsize


def cut(config: LoraConfig, tensors: dict[str, Tensor], model: Model, targets: Targets, max_rank: int) -> Cut:
    """Return this rank's part, or refuse an adapter that does not fit the model."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    saved = peft.saved_modules(config, shapes, max_rank)
    in_tower = [saved.pop(path) for path in list(saved) if peft.is_in_tower(path)]
    # Training on text leaves a tower's `b` at zero, and `q_proj` names the tower's layers too.
    changes_tower = any(not module.b or tensors[module.b].any() for module in in_tower)

    modules = {}
    vocabulary = 0
    for path, module in targets.matched(saved, shapes).items():
        whole = ModuleWeights.of(module, tensors)
        if path == targets.embedding_path:
            vocabulary = peft.vocabulary_of(module, shapes)
            own = _without_copy_of(model.embedding.weight, _of_embedding(whole, targets.embedding, vocabulary))
        elif path == targets.head_path:
            part = targets.linears[path].part
            rows = part.rows.clamp(max=peft.vocabulary_of(module, shapes) - 1)
            own = _without_copy_of(_head_weight(model), _of_linear(whole, rows, part.columns))
        else:
            part = targets.linears[path].part
            own = _of_linear(whole, part.rows, part.columns)
        _check_finite(own, module.path, model.hardware.dtype)
        modules[path] = own
    return Cut(modules, vocabulary, changes_tower)


def _taken(tensor: Tensor | None, dimension: int, indices: Tensor) -> Tensor | None:
    return None if tensor is None else tensor.index_select(dimension, indices)


def _of_linear(whole: ModuleWeights, rows: Tensor, columns: Tensor) -> ModuleWeights:
    return whole._replace(
        a=_taken(whole.a, 1, columns),
        b=_taken(whole.b, 0, rows),
        magnitude=_taken(whole.magnitude, 0, rows),
        weight=_taken(whole.weight, 0, rows),
        bias=_taken(whole.bias, 0, rows),
    )


def _of_embedding(whole: ModuleWeights, part: SavedPart, vocabulary: int) -> ModuleWeights:
    ids = part.columns.clamp(max=vocabulary - 1)
    return whole._replace(a=_taken(whole.a, 1, ids), weight=_taken(whole.weight, 0, ids))


def _head_weight(model: Model) -> Weight | None:
    """Return the LM head's weight, unless it is only there in a packed form."""
    matmul = model.lm_head.matmul
    if isinstance(matmul, DenseMatmul):
        return matmul.weight
    return model.embedding.weight if model.config.tied_embeddings else None


def _without_copy_of(base: Weight | None, module: ModuleWeights) -> ModuleWeights:
    """Drop a table that is the base's own. peft saves one with each adapter that has LoRA on it."""
    if module.weight is None or module.bias is not None or not isinstance(base, Tensor):
        return module
    pieces = zip(module.weight.split(_COMPARED_ROWS), base.split(_COMPARED_ROWS), strict=True)
    is_copy = all(torch.equal(saved.to(own.dtype), own.cpu()) for saved, own in pieces)
    return module._replace(weight=None) if is_copy else module


def _check_finite(module: ModuleWeights, path: str, dtype: torch.dtype) -> None:
    for tensor in (module.a, module.b, module.magnitude, module.weight, module.bias):
        if tensor is not None and not tensor.to(dtype).isfinite().all():
            raise AdapterError(f"the adapter's weights for {path} are not all finite")
