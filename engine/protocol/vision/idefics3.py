"""SmolVLM and Idefics3: an image is cut into square crops, and a small copy of the whole follows them."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from mainstay.engine.protocol.vision.base import Family, ImageLayout, Saved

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
            patch_size=patch_size,
            crop_side=crop_side,
            crop_tokens=(crop_side // patch_size // config.scale_factor) ** 2,
            longest_side=saved.setting("size", {"longest_edge": 4 * 364})["longest_edge"],
            splits=saved.setting("do_image_splitting", True),
        )

    def layout(self, width: int, height: int) -> ImageLayout:
        crop = self.image_token * self.crop_tokens
        whole = _BORDER + _WHOLE + crop + _BORDER
        columns, rows = self._crops(width, height) if self.splits else (1, 1)
        if columns * rows == 1:
            return ImageLayout(whole, self.crop_tokens)
        lines = [
            "".join(f"{_BORDER}<row_{row}_col_{column}>{crop}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        return ImageLayout("\n".join([*lines, "", whole]), (columns * rows + 1) * self.crop_tokens)

    def _crops(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows. Each of the processor's three scalings rounds, so all are repeated here."""
        is_wide = width >= height

        def short_side(long_side: int, sides: tuple[int, int]) -> int:
            long, short = sides
            return int(long_side / (long / short) if is_wide else long_side * (short / long))

        short = short_side(self.longest_side, (max(width, height), min(width, height)))
        sides = self.longest_side, max(short + short % 2, 1)
        if self.longest_side > _MAX_SIDE:
            sides = _MAX_SIDE, max(short_side(_MAX_SIDE, sides), 1)
        along = math.ceil(sides[0] / self.crop_side)
        across = math.ceil(short_side(along * self.crop_side, sides) / self.crop_side)
        if not across:
            raise ValueError(f"one side may be at most {self.longest_side // 2} times the other")
        return (along, across) if is_wide else (across, along)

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
