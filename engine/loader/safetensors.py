"""Reads a checkpoint's tensors one at a time, and refuses any that is missing, unexpected or of the wrong shape."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mainstay.engine.device.hardware import dtype_name
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.weight import Codes

WHOLE = slice(None)
# Old checkpoints saved the rotary frequencies, which follow from the config. Gemma 3 is served without its vision.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.")
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class CheckpointReader(Protocol):
    """A checkpoint in any format, under transformers' names."""

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor:
        """Return a whole tensor that is never quantized: a norm's weight or a bias."""

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        """Return part of a module's weight. Other parts of it may be asked for later.

        Without `quantize_at_load`, --quantize leaves it alone. A matrix that was saved quantized is still `Codes`.
        """

    def check_all_taken(self) -> None:
        """Raise if the checkpoint has a tensor that the model never asked for."""


class SafetensorsReader:
    """The `CheckpointReader` of unquantized safetensors files."""

    def __init__(self, files: list[str]) -> None:
        self._files: dict[str, str] = {}  # by the tensor's name
        self._taken: set[str] = set()
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (SafetensorError, OSError) as error:
                raise StartError(f"{Path(file).name} is not a whole safetensors file: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        return self.take(f"{module}.weight", outputs, inputs, part=(rows, columns))

    def names(self) -> list[str]:
        """Return every tensor's name. A quantized matrix is listed once, as it would be named if it were plain."""
        return list(self._files)

    def expert(
        self, name: str, index: int, experts: int, outputs: int, inputs: int, transposed: bool
    ) -> Tensor | Codes:
        """Return [outputs, inputs] of one expert in a stack. If `transposed`, a plain stack has the inputs first."""
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        [matrix] = self.take(name, experts, *shape, part=slice(index, index + 1))
        return matrix.T.contiguous() if transposed else matrix

    def ignore(self, name: str) -> None:
        """Let one of `names` go unread, with all the tensors that stand for it."""
        self._taken.add(name)

    def shape(self, name: str) -> list[int]:
        with safe_open(self._file(name), "pt") as tensors:
            return list(tensors.get_slice(name).get_shape())

    def _file(self, name: str) -> str:
        if name not in self._files:
            raise StartError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        return self._files[name]

    def take(
        self, name: str, *shape: int, part: slice | tuple[slice, slice] = WHOLE, dtypes: Sequence[torch.dtype] = FLOATS
    ) -> Tensor:
        """Return `part` of a tensor, whose whole must have this shape and one of these dtypes."""
        self._taken.add(name)
        # Opened each time and copied, so that no mapping outlives its use: it would count as our memory, and
        # would crash the engine if the file were replaced.
        with safe_open(self._file(name), "pt") as tensors:
            saved = tensors.get_slice(name)
            if saved.get_shape() != list(shape):
                raise StartError(f"{name} has shape {saved.get_shape()}, but config.json calls for {list(shape)}")
            tensor: Tensor = saved[part if shape else ...].clone(memory_format=torch.contiguous_format)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(dtype_name, dtypes))
            raise StartError(f"{name} holds {dtype_name(tensor.dtype)}, but config.json calls for {expected}")
        return tensor

    def check_all_taken(self) -> None:
        if unexpected := sorted(name for name in self._files.keys() - self._taken if not _UNUSED.search(name)):
            raise StartError(
                f"the checkpoint has {len(unexpected)} tensors that config.json leaves no place for: {unexpected[0]}"
            )
