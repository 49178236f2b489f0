"""Gemma 3: every image is scaled to one square, and its tokens attend to each other both ways in all layers."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

from mainstay.engine.protocol.vision.base import BILINEAR, Family, ImageLayout, Saved


class Gemma3(Family, frozen=True):
    """Pan and scan is off, as it is in transformers unless a call asks for it."""

    PROCESSORS: ClassVar = {"gemma3": "Gemma3ImageProcessorPil"}
    TOWER = ("vision_tower", "multi_modal_projector")

    opening: str
    closing: str
    tokens: int
    side: int  # in pixels
    patch_size: int

    @classmethod
    def read(cls, saved: Saved) -> Self:
        config = saved.config
        return cls(
            image_id=config.image_token_id,
            image_token=saved.token(config.image_token_id),
            resample=saved.setting("resample", BILINEAR),
            opening=saved.token(config.boi_token_id),
            closing=saved.token(config.eoi_token_id),
            tokens=config.mm_tokens_per_image,
            side=config.vision_config.image_size,
            patch_size=config.vision_config.patch_size,
        )

    @property
    def marker(self) -> str:
        return self.opening

    @property
    def two_way_tokens(self) -> int:
        return self.tokens

    def layout(self, width: int, height: int) -> ImageLayout:
        text = f"\n\n{self.opening}{self.image_token * self.tokens}{self.closing}\n\n"
        return ImageLayout(text, self.tokens, (self.side, self.side))

    def largest_size(self) -> tuple[int, int]:
        return self.side, self.side

    def patches_at_once(self) -> int:
        return (self.side // self.patch_size) ** 2

    def processor_options(self) -> dict[str, Any]:
        return {"size": {"width": self.side, "height": self.side}, "do_pan_and_scan": False}

    def features(self, net: Any, inputs: dict[str, Any]) -> Iterator[list[Any]]:
        yield [net.get_image_features(inputs["pixel_values"]).pooler_output[0]]
