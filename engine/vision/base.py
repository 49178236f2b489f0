"""The interface between a vision tower and the rest of the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from PIL.Image import Image
from torch import Tensor

from mainstay.engine.layers.base import Module


class VisionTower(Module, ABC):
    """An image processor, a tower and its projector. Only rank 0 has one, and it is never split or quantized."""

    @abstractmethod
    def process(self, image: Image, is_resized: bool) -> dict[str, Any]:
        """Return the tower's input, in host memory. It uses one thread, and no device."""

    @abstractmethod
    def encode(self, inputs: dict[str, Any]) -> Iterator[Tensor]:
        """Yield an image's features in parts, each [tokens, layers * hidden size]. Call it inside `InPieces`.

        A row begins with its token's embedding. Any more is added to the output of the first decoder layers.
        """
