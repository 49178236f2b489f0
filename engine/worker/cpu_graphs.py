"""A CPU's counterpart to a CUDA graph: the layers of a decode step are recorded once, then run without Python."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from mainstay.engine.attention.base import Attend
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.linear import NativeLinear
from mainstay.engine.layers.ops import Operators
from mainstay.engine.models.decoder import Decoder, Start

# Past this, Python's part of a step is too small to be worth the scratch memory.
MOST_ROWS = 32
# The watchdog is told of progress between the pieces of a recording.
_PIECE_WEIGHTS = 1 << 28


def can_replay(model: Decoder) -> bool:
    return model.share.ranks == 1 and all(isinstance(each, NativeLinear) for each in model.linears)


def replayed(
    model: Decoder, operators: Operators, begin: Callable[[], Start], attend: Attend, beat: Callable[[], None]
) -> Callable[[], Tensor]:
    """It is recorded when first run, which costs no more than a plain step, so a heal does not wait for it."""

    @cache
    def record() -> tuple[Start, library.Tape, Tensor]:
        start = begin()
        with library.recording(max(_PIECE_WEIGHTS // model.shape.layer_weights, 1)) as tape:
            return start, tape, model.finish(start, None, attend, operators, TensorParallelGroup(), tape.mark)

    def run() -> Tensor:
        fixed, tape, states = record()
        for place, tensor in zip(fixed.tensors, begin().tensors, strict=True):
            place.copy_(tensor)
        for piece in tape.pieces:
            library.build().run(piece)
            beat()
        return states

    return run
