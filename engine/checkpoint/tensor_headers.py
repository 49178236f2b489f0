"""Lists the tensors in a checkpoint's weight files, under the names that they have without a trainer's wrappers."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from mainstay.engine.checkpoint import pickles
from mainstay.engine.checkpoint.saved_matrices import Headers
from mainstay.engine.protocol.errors import StartError

# The modules that trl's model with a value head, and torch.compile, put around a model.
_WRAPPERS = re.compile(r"^((pretrained_model|_orig_mod)\.)+")
_VALUE_HEAD = re.compile(r"(base_model\.model\.)?v_head\.")


class SavedTensor(NamedTuple):
    """Where a tensor is, with its dtype, as safetensors names it, and its shape."""

    file: str
    key: str  # its name in the file
    dtype: str
    shape: list[int]
    offset: int | None  # of its bytes in the file; None in a pickle


def read(files: Iterable[str]) -> dict[str, SavedTensor]:
    """Return the files' tensors by name, or refuse a file that is cut or unsafe. A value head is left out."""
    tensors = {_WRAPPERS.sub("", tensor.key): tensor for file in files for tensor in _read_file(file)}
    return {name: tensor for name, tensor in tensors.items() if not _VALUE_HEAD.match(name)}


def headers_of(tensors: Mapping[str, SavedTensor]) -> Headers:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def _read_file(file: str) -> list[SavedTensor]:
    try:
        if pickles.is_pickle(file):
            return [SavedTensor(file, key, *each, offset=None) for key, each in pickles.list_tensors(file).items()]
        return _read_safetensors(file)
    except (SafetensorError, OSError, ValueError) as error:
        kind = "file of torch.save" if file.endswith(".bin") else "safetensors file"
        raise StartError(f"{Path(file).name} is not a whole {kind}: {error}") from error


def _read_safetensors(file: str) -> list[SavedTensor]:
    safe_open(file, "numpy")  # which checks the header against the file, but gives no offsets
    with Path(file).open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(header_bytes))
    header.pop("__metadata__", None)
    return [
        SavedTensor(file, key, entry["dtype"], entry["shape"], offset=8 + header_bytes + entry["data_offsets"][0])
        for key, entry in sorted(header.items())
    ]
