"""Reads a safetensors checkpoint that was saved quantized."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mainstay.engine.checkpoint import saved_matrices
from mainstay.engine.checkpoint.saved_matrices import ACTIVATION_SCALE, Format
from mainstay.engine.checkpoint.saved_sizes import sizes_of
from mainstay.engine.loader.safetensors import FLOATS, WHOLE, Part, SafetensorsReader
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization import awq, bitsandbytes, compressed_tensors, fp4, gptq
from mainstay.engine.quantization.packing import InStack, MatrixPart
from mainstay.engine.quantization.weight import Codes

FormatReader = Callable[[MatrixPart, Quantization], Codes]

_READERS: dict[Format, FormatReader] = {
    Format.AWQ: awq.read,
    Format.GPTQ: gptq.read,
    Format.PACKED_INTEGERS: compressed_tensors.read_packed,
    Format.BYTES: compressed_tensors.read_bytes,
    Format.FP4: fp4.read,
    Format.FP4_BLOCKS: fp4.read_blocks,
    Format.BITSANDBYTES_4: bitsandbytes.read_4_bits,
    Format.BITSANDBYTES_8: bitsandbytes.read_8_bits,
}


class QuantizedReader(SafetensorsReader):
    """Reads each matrix in the format that its tensors show, under the name and the shape of a plain one."""

    def __init__(self, files: list[str], quantization: Quantization) -> None:
        super().__init__(files)
        self._quantization = quantization
        self._matrices = saved_matrices.find(self.headers, quantization)
        self._taken |= set(filter(ACTIVATION_SCALE.search, self.headers))

    def __contains__(self, name: str) -> bool:
        return name in self.headers or name in self._matrices

    def names(self) -> list[str]:
        return [*saved_matrices.plain_names(self.headers, self._matrices), *self._matrices]

    def ignore(self, name: str) -> None:
        self._taken.update(self._matrices[name].tensors.values() if name in self._matrices else [name])

    def shape(self, name: str) -> list[int]:
        if not (matrix := self._matrices.get(name)):
            return super().shape(name)
        if matrix.format is Format.BITSANDBYTES_4:
            return bitsandbytes.quant_state(self._part(name, 0, 0)).shape
        if "weight_shape" in matrix.tensors:
            return compressed_tensors.saved_shape(self._part(name, 0, 0))
        shape = sizes_of(name, matrix, self.headers, self._quantization).shape
        if matrix.format is Format.FP4_BLOCKS:  # a plain gpt-oss has the inputs first
            shape[-2:] = reversed(shape[-2:])
        return shape

    def take(self, name: str, *shape: int, part: Part = WHOLE, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
        """Return `part` of a tensor. A quantized one is dequantized to float32."""
        if name not in self._matrices:
            return super().take(name, *shape, part=part, dtypes=dtypes)
        if len(shape) == 2:
            return self._read(self._part(name, shape[0], shape[1])).dequantize()[part]
        if len(shape) != 3:
            raise StartError(f"{name} has shape {self.shape(name)}, but config.json calls for {list(shape)}")
        experts, outputs, inputs = shape
        inputs_first = self._matrices[name].format is Format.FP4_BLOCKS
        if inputs_first:
            outputs, inputs = inputs, outputs
        parts = (self._part(name, outputs, inputs)._replace(stack=InStack(index, experts)) for index in range(experts))
        stack = torch.stack([self._read(each).dequantize() for each in parts])
        return (stack.mT if inputs_first else stack)[part].contiguous()

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        name = f"{module}.weight"
        if name not in self._matrices:
            return super().matrix(module, outputs, inputs, rows, columns)
        return self._read(self._part(name, outputs, inputs, rows, columns))

    def expert(
        self, name: str, index: int, experts: int, outputs: int, inputs: int, transposed: bool
    ) -> Tensor | Codes:
        if not (matrix := self._matrices.get(name)):
            return super().expert(name, index, experts, outputs, inputs, transposed)
        transposed = transposed and matrix.format is not Format.FP4_BLOCKS  # which always has the outputs first
        if transposed and matrix.format is not Format.BYTES:
            raise StartError(f"{name} has its inputs first, which is supported for MXFP4, FP8 and int8 experts only")
        return self._read(self._part(name, outputs, inputs)._replace(stack=InStack(index, experts, transposed)))

    def check_all_taken(self) -> None:
        # AutoGPTQ saved a bias of zeros for every module that has none. Only such a bias stays marked as taken.
        for name in self.headers.keys() - self._taken:
            is_of_a_matrix = name.removesuffix("bias") + "weight" in self._matrices or name.endswith("_proj.bias")
            if is_of_a_matrix and self.take(name, *self.shape(name)).any():
                self._taken.remove(name)
        super().check_all_taken()

    def _part(self, name: str, outputs: int, inputs: int, rows: slice = WHOLE, columns: slice = WHOLE) -> MatrixPart:
        rows = slice(*rows.indices(outputs)[:2])
        columns = slice(*columns.indices(inputs)[:2])
        return MatrixPart(self, name, outputs, inputs, rows, columns)

    def _read(self, part: MatrixPart) -> Codes:
        return _READERS[self._matrices[part.name].format](part, self._quantization)
