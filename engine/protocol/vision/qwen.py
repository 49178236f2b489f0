"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: an image keeps its size within bounds, and its tokens have M-RoPE's positions."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from mainstay.engine.protocol.vision.base import BICUBIC, Family, ImageLayout, Saved

_MAX_ASPECT_RATIO = 200


class Qwen(Family, frozen=True):
    """A token stands for a square of `merge_size` patches a side."""

    PROCESSORS: ClassVar = dict.fromkeys(
        ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "Qwen2VLImageProcessorPil"
    )
    TOWER = ("visual",)
    ADJUSTABLE = ("min_pixels", "max_pixels")

    opening: str
    closing: str
    patch_size: int
    merge_size: int
    min_pixels: int
    max_pixels: int

    @classmethod
    def read(cls, saved: Saved) -> Self:
        config = saved.config
        size = saved.setting("size", {})
        return cls(
            image_id=config.image_token_id,
            image_token=saved.token(config.image_token_id),
            resample=saved.setting("resample", BICUBIC),
            opening=saved.token(config.vision_start_token_id),
            closing=saved.token(config.vision_end_token_id),
            patch_size=config.vision_config.patch_size,
            merge_size=config.vision_config.spatial_merge_size,
            min_pixels=saved.setting("min_pixels", size.get("shortest_edge", 56 * 56)),
            max_pixels=saved.setting("max_pixels", size.get("longest_edge", 1280 * 28 * 28)),
        )

    @property
    def placeholder(self) -> str:
        return self.opening + self.image_token + self.closing

    def layout(self, width: int, height: int) -> ImageLayout:
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(f"one side may be at most {_MAX_ASPECT_RATIO} times the other")
        cell = self.patch_size * self.merge_size
        columns, rows = (round(side / cell) for side in (width, height))
        pixels = columns * rows * cell**2
        if pixels > self.max_pixels:
            shrinking = math.sqrt(width * height / self.max_pixels)
            columns, rows = (max(math.floor(side / shrinking / cell), 1) for side in (width, height))
        elif pixels < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(side * growth / cell) for side in (width, height))
        tokens = columns * rows
        return ImageLayout(self.image_token * tokens, tokens, (columns * cell, rows * cell), columns)

    def largest_size(self) -> tuple[int, int]:
        cell = self.patch_size * self.merge_size
        tokens = max(self.max_pixels // cell**2, 1)
        rows = math.isqrt(tokens)
        return tokens // rows * cell, rows * cell

    def patches_at_once(self) -> int:
        return self.max_pixels // self.patch_size**2

    def patches_for(self, tokens: int) -> int:
        return min(tokens * self.merge_size**2, self.patches_at_once())

    def processor_options(self) -> dict[str, Any]:
        size = {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}
        return {"size": size, "patch_size": self.patch_size, "merge_size": self.merge_size}

    def features(self, net: Any, inputs: dict[str, Any]) -> Iterator[list[Any]]:
        output = net.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        yield [output.pooler_output, *output.get("deepstack_features", ())]
