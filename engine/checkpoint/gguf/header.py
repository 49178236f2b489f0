"""Reads a GGUF model's metadata, and where in its files each tensor lies."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import GgufTensor

# They describe the rotary embedding, and are no weights.
_ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class Header(NamedTuple):
    """The headers of all of a model's files, merged."""

    metadata: dict[str, Any]  # with the rotary factors, under their tensors' names
    tensors: dict[str, GgufTensor]


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """Read values in place. The library's two slices of a memmap for each token take several times as long."""
        return np.frombuffer(self.data, dtype, int(count), int(offset))


def read(files: list[str]) -> Header:
    """Read the header of a model's files. Of the parts of a split model, the first has the metadata."""
    metadata: dict[str, Any] = {}
    tensors = {}
    for file in reversed(files):
        try:
            reader = _Reader(file)
            metadata |= {name: field.contents() for name, field in reader.fields.items()}
            for tensor in reader.tensors:
                if tensor.name in _ROPE_FACTORS:
                    metadata[tensor.name] = gguf.dequantize(tensor.data, tensor.tensor_type).tolist()
                    continue
                shape = tuple(reversed(tensor.shape.tolist()))
                row_bytes = gguf.quant_shape_to_byte_shape(shape, tensor.tensor_type)[-1]
                tensors[tensor.name] = GgufTensor(file, tensor.data_offset, tensor.tensor_type.name, shape, row_bytes)
        except (ValueError, LookupError, ArithmeticError, OSError, RecursionError) as error:
            raise StartError(f"{Path(file).name} is not a whole GGUF file that can be read here: {error}") from error
    if (parts := metadata.get("split.count") or 1) != len(files):
        names = f"whose names must end in -00001-of-{parts:05}.gguf and so on"
        raise StartError(f"{Path(files[0]).name} is one of {parts} parts, {names}")
    return Header(metadata, tensors)
