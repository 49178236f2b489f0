"""Gemma 4: an image keeps its shape and fills a budget of tokens. The larger models attend both ways in windows."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from mainstay.engine.protocol.vision.base import BICUBIC, Family, ImageLayout, NotServed, Saved

_BUDGETS = (70, 140, 280, 560, 1120)


class Gemma4(Family, frozen=True):
    """A token is the mean of a square of `pool_size` patches a side."""

    PROCESSORS: ClassVar = {"gemma4": "Gemma4ImageProcessorPil"}
    TOWER = ("vision_tower", "embed_vision")
    ADJUSTABLE = ("max_soft_tokens",)
    HAS_DENSE_MASK = True

    opening: str
    closing: str
    patch_size: int
    pool_size: int
    max_tokens: int
    two_way: bool

    @classmethod
    def read(cls, saved: Saved) -> Self:
        config = saved.config
        max_tokens = saved.setting("max_soft_tokens", 280)
        if max_tokens not in _BUDGETS:
            raise NotServed(f"max_soft_tokens must be one of {', '.join(map(str, _BUDGETS))}")
        return cls(
            image_id=config.image_token_id,
            image_token=saved.token(config.image_token_id),
            resample=saved.setting("resample", BICUBIC),
            opening=saved.token(config.boi_token_id),
            closing=saved.token(config.eoi_token_id),
            patch_size=config.vision_config.patch_size,
            pool_size=config.vision_config.pooling_kernel_size,
            max_tokens=max_tokens,
            two_way=config.text_config.use_bidirectional_attention == "vision",
        )

    @property
    def two_way_tokens(self) -> int:
        return self.max_tokens if self.two_way else 0

    def is_two_way(self, window: int) -> bool:
        return window > 0

    def layout(self, width: int, height: int) -> ImageLayout:
        cell = self.patch_size * self.pool_size
        scale = math.sqrt(self.max_tokens * cell**2 / (width * height))
        columns, rows = (math.floor(scale * side / cell) for side in (width, height))
        if not columns * rows:  # a strip, which gets a single row or column
            length = min(max(width, height) // min(width, height), self.max_tokens)
            columns, rows = (length, 1) if width > height else (1, length)
        text = self.opening + self.image_token * (columns * rows) + self.closing
        return ImageLayout(text, columns * rows, (columns * cell, rows * cell))

    def largest_size(self) -> tuple[int, int]:
        side = math.isqrt(self.max_tokens) * self.patch_size * self.pool_size
        return side, side  # any will do, since the processor pads the patches to the budget

    def patches_at_once(self) -> int:
        return self.max_tokens * self.pool_size**2

    def processor_options(self) -> dict[str, Any]:
        sizes = {"patch_size": self.patch_size, "pooling_kernel_size": self.pool_size}
        return sizes | {"max_soft_tokens": self.max_tokens}

    def features(self, net: Any, inputs: dict[str, Any]) -> Iterator[list[Any]]:
        yield [net.get_image_features(inputs["pixel_values"], inputs["image_position_ids"]).pooler_output[0]]
