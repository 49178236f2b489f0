"""An adapter's tensors in host memory, and what they make of a base's weights."""

from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from mainstay.engine.checkpoint.lora import AdapterError, SavedModule


def read_tensors(path: str, file_name: str) -> dict[str, Tensor]:
    """Return the tensors of the file at `path`, which peft called `file_name`. No pickle's code is run."""
    try:
        is_pickle = file_name.endswith(".bin")
        tensors = torch.load(path, map_location="cpu", weights_only=True) if is_pickle else load_file(path)
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise AdapterError(f"{file_name} cannot be read: {cause or type(error).__name__}") from error
    if not isinstance(tensors, dict):
        raise AdapterError(f"{file_name} holds a {type(tensors).__name__}, and not tensors by name")
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor) and tensor.is_floating_point()):
            raise AdapterError(f"{name!r} in {file_name} is no tensor of floats")
    return {name: tensor.detach() for name, tensor in tensors.items()}


class ModuleWeights(NamedTuple):
    """The tensors of a `SavedModule`. Those of LoRA are in float32, and `b` has been multiplied by the scaling."""

    a: Tensor | None
    b: Tensor | None
    magnitude: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    is_embedding: bool

    @classmethod
    def of(cls, module: SavedModule, tensors: dict[str, Tensor]) -> Self:
        return cls(
            a=tensors[module.a].float() if module.a else None,
            b=tensors[module.b].float() * module.scaling if module.b else None,
            magnitude=tensors[module.magnitude].float() if module.magnitude else None,
            weight=tensors[module.weight] if module.weight else None,
            bias=tensors[module.bias] if module.bias else None,
            is_embedding=module.is_embedding,
        )

    def merged(self, base: Tensor) -> Tensor:
        """Return the module's weight under the adapter, in float32. `base` is the whole of its weight without."""
        weight = (base if self.weight is None else self.weight).float()
        if self.a is None or self.b is None:
            return weight
        by_outputs = torch.addmm(weight.T if self.is_embedding else weight, self.b, self.a)
        if self.magnitude is not None:
            by_outputs *= (self.magnitude / by_outputs.norm(dim=1))[:, None]
        return by_outputs.T.contiguous() if self.is_embedding else by_outputs
