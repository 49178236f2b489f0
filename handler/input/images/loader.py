"""Gets and decodes a request's images, such that a worker's memory stays bounded and its streams go on."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from PIL.Image import Image

from mainstay.handler.errors import Overloaded
from mainstay.handler.input.images import decoding, limits
from mainstay.handler.input.images.budget import Budget
from mainstay.handler.input.images.source import ImageSource, inline_bytes
from mainstay.handler.input.lanes import Lanes, Result
from mainstay.handler.input.limits import at_most
from mainstay.handler.input.request import GenerateRequest

if TYPE_CHECKING:
    from mainstay.handler.input.images.fetching import Fetcher

# Requests with no more pixels than this have a budget of their own, so that they never wait for a large one.
SMALL_REQUEST_PIXELS = 16_000_000
MAX_CALLS_WITHOUT_A_SLOT = 16
_FIRST_LANE_SIZE = 1_000_000
_REMOTE = re.compile(r"(?i:https?)://|s3://")


class ImageLoader:
    """Loads images for all the threads of a worker. `allowed` lists the hosts and buckets to fetch from."""

    def __init__(self, allowed: Sequence[str] | None = None) -> None:
        self._fetcher = _new_fetcher(allowed) if allowed else None
        self._lanes = Lanes(_FIRST_LANE_SIZE)
        self._fetched_bytes = Budget(4 * limits.MAX_FETCHED_BYTES)
        self._small_pixels = Budget(4 * SMALL_REQUEST_PIXELS)
        self._large_pixels = Budget(limits.MAX_REQUEST_PIXELS)
        self._calls_without_a_slot = threading.Semaphore(MAX_CALLS_WITHOUT_A_SLOT)

    @contextmanager
    def loaded(
        self, requests: list[GenerateRequest], should_abort: Callable[[], bool]
    ) -> Iterator[list[GenerateRequest]]:
        """Yield the requests with their `images`. The pixels count as held until the block ends, so keep none."""
        sources = [source for request in requests for source in request.image_sources]
        if not sources:
            yield requests
            return
        at_most(limits.MAX_IMAGES, sources, requests[0].prompt_field, "images")
        with ExitStack() as held:
            files = self._files(sources, held, should_abort)
            images = iter(self._decoded(sources, files, held, should_abort))
            yield [
                replace(request, images=tuple(next(images) for _ in request.image_sources), image_sources=())
                for request in requests
            ]

    @contextmanager
    def loaded_without_a_slot(self, requests: list[GenerateRequest]) -> Iterator[list[GenerateRequest]]:
        """Do the same for a route that only counts tokens. Nothing else keeps its calls from holding every thread."""
        with ExitStack() as held:
            if any(request.image_sources for request in requests):
                if not self._calls_without_a_slot.acquire(blocking=False):
                    raise Overloaded("Too many prompts with images are being tokenized")
                held.callback(self._calls_without_a_slot.release)
            yield held.enter_context(self.loaded(requests, should_abort=lambda: False))

    def _files(self, sources: list[ImageSource], held: ExitStack, should_abort: Callable[[], bool]) -> list[bytes]:
        remote = [source for source in sources if not source.is_inline]
        for source in remote:
            self._check_remote(source)
        files = {
            source: self._run(partial(inline_bytes, source), len(source.url), should_abort)
            for source in sources
            if source.is_inline
        }
        if remote and self._fetcher:
            most_bytes = min(len(remote) * limits.MAX_FETCHED_IMAGE_BYTES, limits.MAX_FETCHED_BYTES)
            held.enter_context(self._fetched_bytes.borrowed(most_bytes, should_abort))
            files.update(zip(remote, self._fetcher.fetch(remote, should_abort), strict=True))
        return [files[source] for source in sources]

    def _check_remote(self, source: ImageSource) -> None:
        if not _REMOTE.match(source.url):
            raise source.refusal("must be a URL that begins with `data:image/png;base64,`, `https://` or `s3://`")
        if not self._fetcher:
            raise source.refusal("is not fetched: send a `data:` URL, or list its host in MAINSTAY_IMAGE_SOURCES")
        self._fetcher.check(source)

    def _decoded(
        self, sources: list[ImageSource], files: list[bytes], held: ExitStack, should_abort: Callable[[], bool]
    ) -> list[Image]:
        sizes = []
        for source, file in zip(sources, files, strict=True):
            sizes.append(self._run(partial(decoding.count_pixels, source, file), len(file), should_abort))
            if sum(sizes) > limits.MAX_REQUEST_PIXELS:
                rule = f"takes the request past the {limits.MAX_REQUEST_PIXELS} pixels that it may have"
                raise source.refusal(f"{rule}. Given so far: {sum(sizes)}")
        budget = self._small_pixels if sum(sizes) <= SMALL_REQUEST_PIXELS else self._large_pixels
        held.enter_context(budget.borrowed(sum(sizes), should_abort))
        return [
            self._run(partial(decoding.decode, source, file), pixels + len(file), should_abort)
            for source, file, pixels in zip(sources, files, sizes, strict=True)
        ]

    def _run(self, work: Callable[[], Result], size: int, should_abort: Callable[[], bool]) -> Result:
        """Do work in a lane, however small it is: a short file's metadata can unpack to many megabytes."""
        return self._lanes.run(work, _FIRST_LANE_SIZE + 1 + size, should_abort)


def _new_fetcher(allowed: Sequence[str]) -> "Fetcher":
    """Return a fetcher. Its libraries take time and memory to import, and most servers fetch nothing."""
    from mainstay.handler.input.images.fetching import Fetcher

    return Fetcher(allowed)
