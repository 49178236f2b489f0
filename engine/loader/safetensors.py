"""Reads a checkpoint's tensors one at a time, and refuses any that is missing, unexpected or of the wrong shape."""

import re
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mainstay.engine.checkpoint import tensor_headers
from mainstay.engine.device.hardware import dtype_name
from mainstay.engine.loader.pickles import PickleFiles
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.weight import Codes

WHOLE = slice(None)
Part = slice | tuple[slice, slice]
# Old checkpoints saved the rotary frequencies, which follow from the config. Gemma 3 is served without its vision.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.")
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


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
    """The `CheckpointReader` of unquantized safetensors files, or of pickles."""

    def __init__(self, files: list[str]) -> None:
        # Headers are parsed once, since a model with experts has tens of thousands of tensors.
        self._saved = tensor_headers.read(files)
        self.headers = tensor_headers.headers_of(self._saved)  # each tensor's dtype and shape, as saved
        self._files = {name: tensor.file for name, tensor in self._saved.items()}
        self._pickles = PickleFiles()
        self._taken: set[str] = set()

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
        matrix = self.take(name, experts, *shape, part=slice(index, index + 1))[0]
        return matrix.T.contiguous() if transposed else matrix

    def ignore(self, name: str) -> None:
        """Let one of `names` go unread, with all the tensors that stand for it."""
        self._taken.add(name)

    def shape(self, name: str) -> list[int]:
        """Return the shape of one of `names`. That of a quantized matrix is what it would be if it were plain."""
        return self.saved_shape(name)

    def take(self, name: str, *shape: int, part: Part = WHOLE, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
        """Return `part` of one of `names`, whose whole must have this shape and one of these dtypes."""
        return self.take_saved(name, *shape, part=part, dtypes=dtypes)

    def saved_shape(self, name: str) -> list[int]:
        """Return a tensor's shape in its file."""
        if name not in self.headers:
            raise StartError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        return list(self.headers[name][1])

    def take_saved(self, name: str, *shape: int, part: Part, dtypes: Sequence[torch.dtype]) -> Tensor:
        """Return `part` of a tensor as it is in its file."""
        if (saved_shape := self.saved_shape(name)) != list(shape):
            raise StartError(f"{name} has shape {saved_shape}, but config.json calls for {list(shape)}")
        saved_dtype, _ = self.headers[name]
        dtype = _DTYPES.get(saved_dtype)
        if dtype is None or dtype not in dtypes:
            held = saved_dtype if dtype is None else dtype_name(dtype)
            raise StartError(f"{name} holds {held}, but config.json calls for {' or '.join(map(dtype_name, dtypes))}")
        self._taken.add(name)
        tensor = self._saved[name]
        if tensor.offset is None:
            return self._pickles.view(tensor)[part if shape else ...].clone(memory_format=torch.contiguous_format)
        # Mapped each time and copied, so that no mapping outlives its use: it would count as our memory, and
        # would crash the engine if the file were replaced.
        saved = self._map(tensor.file, tensor.offset, prod(shape) * dtype.itemsize).view(*shape, dtype.itemsize)
        copied = saved[part if shape else ...].clone(memory_format=torch.contiguous_format)
        return copied.view(dtype).squeeze(-1)

    @staticmethod
    def _map(file: str, offset: int, size: int) -> Tensor:
        if not size:
            return torch.empty(0, dtype=torch.uint8)
        try:
            return torch.from_numpy(np.memmap(file, np.uint8, "c", offset, size))
        except OSError as error:
            raise StartError(f"{Path(file).name} cannot be read: {error}") from error
        except ValueError as error:  # it has become shorter
            raise StartError(f"the model's files changed while they were being loaded: {file}") from error

    def check_all_taken(self) -> None:
        if unexpected := sorted(name for name in self._files.keys() - self._taken if not _UNUSED.search(name)):
            raise StartError(
                f"the checkpoint has {len(unexpected)} tensors that config.json leaves no place for: {unexpected[0]}"
            )
