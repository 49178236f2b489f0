"""Mistral 3, whose tower is Pixtral's: an image keeps its size up to a bound, and a marker ends each row of tokens."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from mainstay.engine.protocol.vision.base import BICUBIC, Family, ImageLayout, NotServed, Saved

_ROW_END = "[IMG_BREAK]"
_IMAGE_END = "[IMG_END]"


class Mistral3(Family, frozen=True):
    """A token stands for a square of `merge_size` patches a side."""

    PROCESSORS: ClassVar = {"mistral3": "PixtralImageProcessorPil"}
    TOWER = ("vision_tower", "multi_modal_projector")
    ADJUSTABLE = ("size",)
    HAS_DENSE_MASK = True

    patch_size: int
    merge_size: int
    longest_side: int

    @classmethod
    def read(cls, saved: Saved) -> Self:
        config = saved.config
        if config.vision_feature_layer != -1:
            raise NotServed("it takes its features from an inner layer of its tower, which is not built")
        if not {_ROW_END, _IMAGE_END} <= set(saved.tokens.values()):
            raise NotServed(f"its tokenizer lacks {_ROW_END} or {_IMAGE_END}")
        return cls(
            image_id=config.image_token_id,
            image_token=saved.token(config.image_token_id),
            resample=saved.setting("resample", BICUBIC),
            patch_size=config.vision_config.patch_size,
            merge_size=config.spatial_merge_size,
            longest_side=saved.setting("size", {"longest_edge": 1024})["longest_edge"],
        )

    def layout(self, width: int, height: int) -> ImageLayout:
        cell = self.patch_size * self.merge_size
        shrinking = max(width / self.longest_side, height / self.longest_side, 1)
        columns, rows = (math.ceil(math.floor(side / shrinking) / cell) for side in (width, height))
        if not columns * rows:
            raise ValueError(f"one side may be at most {self.longest_side} times the other")
        text = _ROW_END.join([self.image_token * columns] * rows) + _IMAGE_END
        return ImageLayout(text, columns * rows, (columns * cell, rows * cell))

    def largest_size(self) -> tuple[int, int]:
        return self.longest_side, self.longest_side

    def patches_at_once(self) -> int:
        return math.ceil(self.longest_side / self.patch_size) ** 2

    def patches_for(self, tokens: int) -> int:
        return min(tokens * self.merge_size**2, self.patches_at_once())

    def processor_options(self) -> dict[str, Any]:
        return {"size": {"longest_edge": self.longest_side}, "patch_size": self.patch_size * self.merge_size}

    def features(self, net: Any, inputs: dict[str, Any]) -> Iterator[list[Any]]:
        # Not `get_image_features`, which fails on an image of one token.
        sizes = inputs["image_sizes"].tolist()
        patches = net.vision_tower(inputs["pixel_values"], image_sizes=sizes).last_hidden_state[0]
        yield [net.multi_modal_projector(patches, sizes)]
