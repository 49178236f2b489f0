"""SmolVLM and Idefics3: an image is cut into square crops, and a small copy of the whole follows them."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from mainstay.engine.protocol.vision.base import LANCZOS, Family, ImageLayout, Saved

_BORDER = "<fake_token_around_image>"
_WHOLE = "<global-img>"
_MAX_SIDE = 4096


class Idefics3(Family, frozen=True):
    """Each crop has the same number of tokens, after a tag with its row and column."""

    PROCESSORS: ClassVar = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
    TOWER = ("vision_model", "connector")
    ADJUSTABLE = ("size", "do_image_splitting")

    patch_size: int
    crop_side: int
    crop_tokens: int
    longest_side: int
    splits: bool

    @classmethod
    def read(cls, saved: Saved) -> Self:
        config = saved.config
        patch_size = config.vision_config.patch_size
        crop_side = saved.setting("max_image_size", {"longest_edge": 364})["longest_edge"]
        return cls(
            image_id=config.image_token_id,
            image_token=saved.token(config.image_token_id),
            resample=saved.setting("resample", LANCZOS),
            patch_size=patch_size,
            crop_side=crop_side,
            crop_tokens=(crop_side // patch_size // config.scale_factor) ** 2,
            longest_side=saved.setting("size", {"longest_edge": 4 * 364})["longest_edge"],
            splits=saved.setting("do_image_splitting", True),
        )

    def layout(self, width: int, height: int) -> ImageLayout:
        crop = self.image_token * self.crop_tokens
        whole = _BORDER + _WHOLE + crop + _BORDER
        size = self._resized(width, height)
        columns, rows = self._crops(*size) if self.splits else (1, 1)
        if columns * rows == 1:
            return ImageLayout(whole, self.crop_tokens, size)
        lines = [
            "".join(f"{_BORDER}<row_{row}_col_{column}>{crop}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        return ImageLayout("\n".join([*lines, "", whole]), (columns * rows + 1) * self.crop_tokens, size)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """Return the size with the longest side as the processor has it, and the other rounded to an even number."""
        sides = _scaled(width, height, self.longest_side)
        width, height = (side if side == self.longest_side else max(side + side % 2, 1) for side in sides)
        if self.longest_side > _MAX_SIDE:
            width, height = (max(side, 1) for side in _scaled(width, height, _MAX_SIDE))
        return width, height

    def _crops(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows of a resized image, which is first stretched to whole crops."""
        longest_side = math.ceil(max(width, height) / self.crop_side) * self.crop_side
        columns, rows = (math.ceil(side / self.crop_side) for side in _scaled(width, height, longest_side))
        if not columns * rows:
            raise ValueError(f"one side may be at most {self.longest_side // 2} times the other")
        return columns, rows

    def largest_size(self) -> tuple[int, int]:
        return self.longest_side, self.longest_side

    def patches_at_once(self) -> int:
        return (self.crop_side // self.patch_size) ** 2

    def processor_options(self) -> dict[str, Any]:
        sizes = {"size": {"longest_edge": self.longest_side}, "max_image_size": {"longest_edge": self.crop_side}}
        return sizes | {"do_image_splitting": self.splits}

    def features(self, net: Any, inputs: dict[str, Any]) -> Iterator[list[Any]]:
        for crop in inputs["pixel_values"].split(1, dim=1):  # all are of one size, so none is padded
            yield [net.get_image_features(crop).pooler_output[0]]


def _scaled(width: int, height: int, longest_side: int) -> tuple[int, int]:
    """Return a size of this shape with that longest side. It rounds down, from the same floats as the processor's."""
    ratio = width / height
    return (longest_side, int(longest_side / ratio)) if width >= height else (int(longest_side * ratio), longest_side)
