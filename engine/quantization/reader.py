"""Reads a safetensors checkpoint that was saved quantized."""

import re
from collections.abc import Callable
from math import prod

from torch import Tensor

from mainstay.engine.loader.safetensors import WHOLE, SafetensorsReader
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization import awq, bitsandbytes, compressed_tensors, gptq
from mainstay.engine.quantization.packing import MatrixPart
from mainstay.engine.quantization.weight import Codes

FormatReader = Callable[[MatrixPart, Quantization], Codes]

# By the tensor that only a module in that format has.
_READERS: dict[str, FormatReader] = {
    "weight_packed": compressed_tensors.read_packed,
    "weight_scale": compressed_tensors.read_bytes,
    "weight_scale_inv": compressed_tensors.read_bytes,
    "weight.absmax": bitsandbytes.read_4_bits,
    "SCB": bitsandbytes.read_8_bits,
}
# Activations and the KV cache are never rounded here, so their scales have no use.
_ACTIVATION_SCALE = re.compile(r"\.((input|output|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub|activation_scale)$")
_LAYER_MATRIX = re.compile(r"((language_model\.)?model(\.language_model)?\.layers\.\d+\.\w+\.\w+_proj)\.weight")


class QuantizedReader(SafetensorsReader):
    """Reads each module in the format that its tensors show. A config's lists of quantized modules are unreliable."""

    def __init__(self, files: list[str], quantization: Quantization) -> None:
        super().__init__(files)
        self._quantization = quantization
        self._readers = {"qweight": awq.read if quantization.method == "awq" else gptq.read, **_READERS}
        self._taken |= set(filter(_ACTIVATION_SCALE.search, self._files))

    def _format_reader(self, module: str) -> FormatReader | None:
        """Return the reader of a module's format, or None if it is not quantized."""
        return next((read for name, read in self._readers.items() if f"{module}.{name}" in self._files), None)

    def __contains__(self, name: str) -> bool:
        if name in self._files:
            return True
        return name.endswith(".weight") and self._format_reader(name.removesuffix(".weight")) is not None

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        if not (read := self._format_reader(module)):
            return super().matrix(module, outputs, inputs, rows, columns)
        rows = slice(*rows.indices(outputs)[:2])
        columns = slice(*columns.indices(inputs)[:2])
        return read(MatrixPart(self, module, outputs, inputs, rows, columns), self._quantization)

    def plain_layer_weights(self) -> int:
        """Return how many weights of the layers' matrices were left unquantized."""
        modules = (match[1] for match in map(_LAYER_MATRIX.fullmatch, self._files) if match)
        return sum(prod(self.shape(f"{module}.weight")) for module in modules if not self._format_reader(module))

    def check_all_taken(self) -> None:
        # AutoGPTQ saved a bias of zeros for every module that has none. Only such a bias stays marked as taken.
        for name in self._files.keys() - self._taken:
            if name.endswith("_proj.bias") and self.take(name, *self.shape(name)).any():
                self._taken.remove(name)
        super().check_all_taken()
