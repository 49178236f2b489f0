"""Encodes one image on a thread of its own, which the step loop lets run only between its steps.

The thread is there so that transformers' code can be paused anywhere. While the tower runs, the loop waits: the two
never compete for the device, and a hang or a crash in the tower is seen like one in a step. Only the image processor,
which cannot be paused and takes one core, runs on beside the loop.
"""

import os
import sys
import threading
import time
from collections.abc import Callable

import structlog
import torch
from PIL import Image
from torch import Tensor

from mainstay.engine.core.image_queue import EncodingFailed
from mainstay.engine.device.hardware import Hardware, is_device_fault, is_out_of_memory
from mainstay.engine.protocol.prompt_image import PIXEL_BYTES, PromptImage, start_digest
from mainstay.engine.vision.base import VisionTower
from mainstay.engine.vision.pieces import InPieces

log = structlog.get_logger(target="engine")

# The largest image takes a processor a few seconds. After this long the loop waits for it, and so shows the hang.
PROCESSOR_SECONDS = 20.0


class TowerEncoding:
    """An `Encoding`. `beat` is called after each piece of the tower's work. An image past `most_tokens` fails."""

    def __init__(
        self,
        tower: VisionTower,
        hardware: Hardware,
        beat: Callable[[], None],
        image: PromptImage,
        most_tokens: int = sys.maxsize,
    ) -> None:
        self._tower = tower
        self._hardware = hardware
        self._beat = beat
        self._image = image
        self._most_tokens = most_tokens
        self._hung_at = time.monotonic() + PROCESSOR_SECONDS
        self._pause_at = 0.0
        self._is_cancelled = False
        self._outcome: Tensor | BaseException | None = None
        self._processed = threading.Event()
        self._threads_turn = threading.Semaphore(0)
        self._loops_turn = threading.Semaphore(0)
        threading.Thread(target=self._run, name="image-encoder", daemon=True).start()

    @property
    def is_processing(self) -> bool:
        return not self._processed.is_set()

    def advance(self, seconds: float) -> Tensor | None:
        self._pause_at = time.monotonic() + seconds
        if not self._processed.wait(seconds if time.monotonic() < self._hung_at else None):
            return None
        if self._outcome is None:
            self._threads_turn.release()
            self._loops_turn.acquire()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self) -> None:
        try:
            if self._image.tokens > self._most_tokens:
                raise EncodingFailed(
                    f"an image has {self._image.tokens} tokens, but the server has memory to encode {self._most_tokens}"
                )
            inputs = self._tower.process(read_pixels(self._image), self._image.is_resized)
            self._processed.set()
            self._wait_for_turn()
            features = encode(self._tower, inputs, self._hardware, self._between_pieces)
            if len(features) != self._image.tokens:
                raise EncodingFailed(f"an image has {self._image.tokens} tokens, but the tower gave {len(features)}")
            self._outcome = features
        except BaseException as error:
            self._outcome = _as_failure(error)
        self._processed.set()
        self._loops_turn.release()

    def _between_pieces(self) -> None:
        self._beat()
        if time.monotonic() >= self._pause_at:
            self._loops_turn.release()
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self._threads_turn.acquire()
        if self._is_cancelled:
            raise EncodingFailed("its request has ended")


def encode(tower: VisionTower, inputs: dict[str, object], hardware: Hardware, between: Callable[[], None]) -> Tensor:
    """Return the features of a processed image, in host memory, where they take nothing from the KV cache."""
    with torch.inference_mode(), InPieces(hardware, between):
        features = torch.cat(list(tower.encode(inputs)))
        if not features.isfinite().all():
            raise EncodingFailed("an image's features are not finite; --dtype bfloat16 or float32 has more range")
        return features.cpu()


def read_pixels(image: PromptImage) -> Image.Image:
    """Return an image from its file. Once its request has ended, the path may name any other of the worker's."""
    try:
        descriptor = os.open(image.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            pixels = os.pread(descriptor, image.width * image.height * PIXEL_BYTES, image.offset)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise EncodingFailed(f"an image cannot be read from its HTTP worker: {error.strerror}") from error
    digest = start_digest(image.width, image.height, image.is_resized)
    digest.update(pixels)
    if digest.digest() != image.digest:
        raise EncodingFailed("an image is no longer in its HTTP worker's memory")
    return Image.frombytes("RGB", (image.width, image.height), pixels)


def _as_failure(error: BaseException) -> BaseException:
    """Return the failure of one request, unless the error has broken the engine. It keeps no tensor alive."""
    if is_device_fault(error):
        return error
    if isinstance(error, EncodingFailed):
        return EncodingFailed(str(error))
    if isinstance(error, MemoryError) or is_out_of_memory(error):
        return EncodingFailed("the vision tower ran out of memory on an image: send a smaller one")
    log.error("An image cannot be encoded", exc_info=error)
    return EncodingFailed(f"an image cannot be encoded: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
