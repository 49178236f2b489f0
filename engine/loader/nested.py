"""Finds a native model's tensors in a checkpoint that also has a vision tower."""

from torch import Tensor

from mainstay.engine.loader.safetensors import WHOLE, CheckpointReader
from mainstay.engine.quantization.weight import Codes

# Beside a vision tower, the text model and its LM head have been saved under two pairs of names.
_NESTED_NAMES = [
    {"model": "language_model.model", "lm_head": "language_model.lm_head"},
    {"model": "model.language_model", "lm_head": "lm_head"},
]


def text_model(checkpoint: CheckpointReader) -> CheckpointReader:
    """Return the checkpoint, with its text model under the usual names even if that was saved beside a vision tower."""
    for names in _NESTED_NAMES:
        if f"{names['model']}.norm.weight" in checkpoint:
            # transformers 5 saves a head that a trainer has untied under its plain name, in either layout.
            return Renamed(checkpoint, names | {"lm_head": "lm_head"} if "lm_head.weight" in checkpoint else names)
    return checkpoint


class Renamed:
    """A checkpoint, with the beginning of each name replaced."""

    def __init__(self, checkpoint: CheckpointReader, names: dict[str, str]) -> None:
        self._checkpoint = checkpoint
        self._names = names

    def __contains__(self, name: str) -> bool:
        return self._saved_name(name) in self._checkpoint

    def take(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.take(self._saved_name(name), *shape)

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        return self._checkpoint.matrix(self._saved_name(module), outputs, inputs, rows, columns, quantize_at_load)

    def check_all_taken(self) -> None:
        self._checkpoint.check_all_taken()

    def _saved_name(self, name: str) -> str:
        for prefix, saved_prefix in self._names.items():
            if name.startswith(prefix):
                return saved_prefix + name.removeprefix(prefix)
        return name
