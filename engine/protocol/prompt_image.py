"""How a request names its images to the engine. The pixels stay in a file, so no message is large."""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from msgspec import Struct

PIXEL_BYTES = 3  # red, green and blue

Runs = tuple[tuple[int, int], ...]  # the start and the end of each run of tokens


class PromptImage(Struct, frozen=True, array_like=True):
    """One image, and the tokens of the prompt that its features replace."""

    digest: bytes  # of its size and pixels
    path: str  # of a file in the HTTP worker's memory, which lasts as long as the request
    offset: int  # of its pixels in that file
    width: int
    height: int
    runs: Runs  # of its tokens; markers may stand between them
    is_resized: bool = False  # the handler has done the image processor's first step, which made it smaller
    columns: int = 0  # under M-RoPE its tokens are one run, which stands for a grid this wide
    two_way: bool = False  # its tokens are one run and attend to each other, so they are computed in one step

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def tokens(self) -> int:
        return sum(end - start for start, end in self.runs)


def start_digest(width: int, height: int, is_resized: bool) -> Any:
    """Return the hash that gives an image's digest once it has been fed the pixels."""
    return sha256(f"{width}x{height},{is_resized}:".encode())


def two_way_image_around(images: Iterable[PromptImage], tokens: int) -> PromptImage | None:
    """Return the image with two-way attention that a cut after this many tokens would divide, if there is one."""
    return next((image for image in images if image.two_way and image.start < tokens < image.end), None)
