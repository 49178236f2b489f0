"""Lists the tensors of a file that `torch.save` wrote, without torch and without running its pickle's code.

A pickle can call only what it names. Here each name that plain tensors need is given an inert stand-in, and any other
is refused. The loader then reads the values, with torch's `weights_only`.
"""

import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mainstay.engine.protocol.errors import StartError

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_ENTRY = struct.Struct("<8xH16xHH")  # its compression, and the lengths of its name and its extra field
_OLD_PREAMBLE_PICKLES = 3  # before torch 1.6: a magic number, a version and a description of the machine


class _Dtype(NamedTuple):
    name: str  # as safetensors has it
    value_bytes: int


# By the name in `torch` of a storage class, or of a dtype that has none.
_DTYPES = {
    "DoubleStorage": _Dtype("F64", 8),
    "FloatStorage": _Dtype("F32", 4),
    "HalfStorage": _Dtype("F16", 2),
    "BFloat16Storage": _Dtype("BF16", 2),
    "LongStorage": _Dtype("I64", 8),
    "IntStorage": _Dtype("I32", 4),
    "ShortStorage": _Dtype("I16", 2),
    "CharStorage": _Dtype("I8", 1),
    "ByteStorage": _Dtype("U8", 1),
    "BoolStorage": _Dtype("BOOL", 1),
    "storage.UntypedStorage": _Dtype("U8", 1),
    "float8_e4m3fn": _Dtype("F8_E4M3", 1),
    "float8_e5m2": _Dtype("F8_E5M2", 1),
    "float8_e8m0fnu": _Dtype("F8_E8M0", 1),
}


class PickledTensor(NamedTuple):
    """A tensor's dtype, as safetensors names it, and its shape."""

    dtype: str
    shape: list[int]


class _ForeignName(Exception):
    """The pickle names something that no tensor needs."""


class _ListingUnpickler(pickle.Unpickler):
    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream)
        self.storage_bytes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each function is made anew, since a pickle can set the attributes of what it is given.
        match qualified := f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda dtype, offset, shape, *_: PickledTensor(dtype.name, [*map(int, shape)])
            case "torch._utils._rebuild_tensor_v3":
                return lambda storage, offset, shape, *rest: PickledTensor(rest[3].name, [*map(int, shape)])
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
        if qualified.startswith("torch.") and (dtype := _DTYPES.get(qualified.removeprefix("torch."))):
            return dtype
        raise _ForeignName(qualified)

    def persistent_load(self, saved_id: Any) -> Any:
        _, dtype, key, _, values, *_ = saved_id
        self.storage_bytes[key] = int(values) * dtype.value_bytes
        return dtype


def is_pickle(file: str) -> bool:
    """Return whether `torch.save` may have written a file. One that is held open has no name to tell by."""
    with Path(file).open("rb") as stream:
        start = stream.read(9)
    return start.startswith((_ZIP_MAGIC, pickle.PROTO)) and not start.endswith(b"{")


def list_tensors(file: str) -> dict[str, PickledTensor]:
    """Return a file's tensors by name. Only its start is read, which is all that `deploy` downloads."""
    name = Path(file).name
    with Path(file).open("rb") as stream:
        try:
            _skip_preamble(stream)
            unpickler = _ListingUnpickler(stream)
            tensors = unpickler.load()
        except _ForeignName as error:
            raise StartError(
                f"{name} is a pickle that names {str(error)!r}. Only plain tensors are read from a pickle, and its code"
                " is never run: if you trust the file, save its weights as safetensors"
            ) from None
        except Exception as error:  # a damaged pickle can raise anything
            raise StartError(f"{name} is not a whole file of torch.save: {error!r}") from error
        remaining_bytes = os.fstat(stream.fileno()).st_size - stream.tell()
    if remaining_bytes < sum(unpickler.storage_bytes.values()):
        raise StartError(f"{name} is not a whole file of torch.save: it ends before its tensors do")
    if not isinstance(tensors, dict):
        raise StartError(f"{name} holds no tensors by name, as a state dict does")
    for key, value in tensors.items():
        if not (isinstance(key, str) and isinstance(value, PickledTensor)):
            raise StartError(f"{name} holds {key!r}, which is no tensor: save only the model's state dict")
    return tensors


def _skip_preamble(stream: BinaryIO) -> None:
    """Move to the pickle of the tensors. In a zip file it is the first entry, so `zipfile`'s index is not needed."""
    entry = stream.read(_ZIP_ENTRY.size)
    if not entry.startswith(_ZIP_MAGIC):
        stream.seek(0)
        for _ in range(_OLD_PREAMBLE_PICKLES):
            _ListingUnpickler(stream).load()
        return
    compression, name_bytes, extra_bytes = _ZIP_ENTRY.unpack(entry)
    if compression != zipfile.ZIP_STORED or not stream.read(name_bytes).endswith(b"/data.pkl"):
        raise ValueError("it has been zipped by another program")
    stream.seek(extra_bytes, os.SEEK_CUR)
