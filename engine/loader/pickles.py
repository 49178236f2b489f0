"""Reads the tensors of files that `torch.save` wrote. torch's `weights_only` runs none of a pickle's code."""

import zipfile
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from mainstay.engine.checkpoint.tensor_headers import SavedTensor
from mainstay.engine.protocol.errors import StartError

_OPEN_FILES = 2  # a layer may lie across two shards


class PickleFiles:
    """Keeps the last files open, mapped where their format allows it. They are closed with this object."""

    def __init__(self) -> None:
        self._load = lru_cache(_OPEN_FILES)(_load)

    def view(self, tensor: SavedTensor) -> Tensor:
        """Return a tensor that may be a mapping of its file, and so must be copied."""
        return self._load(tensor.file)[tensor.key].detach()


def _load(file: str) -> dict[str, Tensor]:
    try:
        tensors: dict[str, Tensor] = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise StartError(f"{Path(file).name} cannot be read as plain tensors: {cause}") from error
    return tensors
