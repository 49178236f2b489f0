"""Holds a request's pixels in a file in memory, from which each engine reads those that it needs.

So a `Submit` stays small, however many choices a request has and however often it is resumed.
"""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import BinaryIO

from PIL.Image import Image

from mainstay.engine.protocol.fd_store import create_memfd
from mainstay.engine.protocol.prompt_image import PIXEL_BYTES, PromptImage, Runs, start_digest
from mainstay.engine.protocol.vision.base import Family, ImageLayout
from mainstay.handler.errors import Overloaded

# The limit on concurrent requests bounds the files up to this size. Larger ones share the rest, in each worker.
SMALL_FILE_BYTES = 16 << 20
LARGE_FILES_BYTES = 1 << 30
_ROWS_AT_ONCE = 128  # so that no copy holds the GIL for long

_large_files: dict[int, int] = {}  # their sizes, by descriptor
_large_files_lock = threading.Lock()


class PixelFile:
    """The images of one prompt, each at its own size or at the processor's, whichever is smaller."""

    def __init__(
        self, images: Sequence[Image], layouts: Sequence[ImageLayout], runs: Sequence[Runs], family: Family
    ) -> None:
        descriptor = create_memfd("images")
        self.close = weakref.finalize(self, _close, descriptor)
        self._path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._family = family
        pixels = sum(min(_area(image.size), _area(layout.size)) for image, layout in zip(images, layouts, strict=True))
        try:
            _reserve(descriptor, pixels * PIXEL_BYTES)
            with open(descriptor, "wb", closefd=False) as file:
                self.images = tuple(self._add(file, *each) for each in zip(images, layouts, runs, strict=True))
        except BaseException:
            self.close()
            raise

    def _add(self, file: BinaryIO, image: Image, layout: ImageLayout, runs: Runs) -> PromptImage:
        is_resized = _area(layout.size) < _area(image.size)
        if is_resized:
            image = image.resize(layout.size, self._family.resample)
        width, height = image.size
        offset = file.tell()
        digest = start_digest(width, height, is_resized)
        for top in range(0, height, _ROWS_AT_ONCE):
            pixels = image.crop((0, top, width, min(top + _ROWS_AT_ONCE, height))).tobytes()
            digest.update(pixels)
            file.write(pixels)
        two_way = self._family.two_way_tokens > 0
        return PromptImage(
            digest.digest(), self._path, offset, width, height, runs, is_resized, layout.columns, two_way
        )


def _area(size: tuple[int, int]) -> int:
    return size[0] * size[1]


def _reserve(descriptor: int, size: int) -> None:
    if size <= SMALL_FILE_BYTES:
        return
    with _large_files_lock:
        if sum(_large_files.copy().values()) + size > LARGE_FILES_BYTES:
            raise Overloaded("Too many large images are being served")
        _large_files[descriptor] = size


def _close(descriptor: int) -> None:
    _large_files.pop(descriptor, None)  # with no lock, since the garbage collector may call this anywhere
    os.close(descriptor)
