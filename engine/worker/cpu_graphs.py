"""A CPU's counterpart to a CUDA graph: a decode step's kernel calls are recorded once, then replayed without Python."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from mainstay.engine.kernels.cpu import library
from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.models.base import Model
from mainstay.engine.models.decoder import Decoder, LayerInputs
from mainstay.engine.worker.decode_graphs import Capture

# In a larger batch, Python's part of a step is too small to be worth the scratch memory.
BATCH_SIZES = range(1, 33)
# A recording is cut into pieces that read about this many weights, with a heartbeat after each.
_PIECE_WEIGHTS = 1 << 28


def capturer(model: Model, beat: Callable[[], None]) -> Capture | None:
    """Return what captures the model's forward pass, or None if it cannot be replayed."""
    if isinstance(model, Decoder) and model.can_replay():
        return lambda batch: _CpuGraph(model, batch, beat)
    return None


class _Recording(NamedTuple):
    inputs: LayerInputs
    tape: library.Tape
    output: Tensor


class _CpuGraph:
    """The embedding and RoPE's angles are torch's operators, so they run each time and are copied into place."""

    def __init__(self, model: Decoder, batch: ForwardBatch, beat: Callable[[], None]) -> None:
        self._model = model
        self._batch = batch
        self._beat = beat

    def __call__(self) -> Tensor:
        recording = self._recording
        inputs = self._model.embed(self._batch)
        for recorded, fresh in zip(recording.inputs.tensors(), inputs.tensors(), strict=True):
            recorded.copy_(fresh)
        for piece in recording.tape.pieces:
            library.build().run(piece)
            self._beat()
        return recording.output

    @cached_property
    def _recording(self) -> _Recording:
        """Record at the first run. That costs no more than a plain step, and so a heal does not wait for it."""
        inputs = self._model.embed(self._batch)
        layers_in_a_piece = max(_PIECE_WEIGHTS // self._model.config.layer_weights, 1)
        with library.recording(layers_in_a_piece) as tape:
            output = self._model.run_layers(inputs, replace(self._batch, on_layer=tape.end_layer))
        return _Recording(inputs, tape, output)
