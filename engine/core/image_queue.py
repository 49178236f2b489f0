"""Decides which image the vision tower encodes next, and holds the features until their tokens are computed.

A sequence with images is scheduled like any other, but only up to its next image that has no features. So an image
whose pages are cached or kept is never encoded. One image is encoded at a time, in slices between the steps, and the
sequences take turns image by image. Features are never shared between HTTP requests, since the timing would show it.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple, Protocol

from mainstay.engine.core.sequence import Features, Sequence
from mainstay.engine.protocol.prompt_image import PromptImage

# No image is begun while the features of others take more than this, unless it is under trial.
FEATURE_BYTES = 256 << 20


class EncodingFailed(Exception):
    """An image cannot be encoded. Its request fails alone, with this message of one line."""


class Encoding(Protocol):
    """The work on one image: first the image processor, which runs by itself, and then the tower, in slices."""

    @property
    def is_processing(self) -> bool:
        """Whether the processor is running, and so may break the engine in the middle of a step."""

    def advance(self, seconds: float) -> Features | None:
        """Work for about this long. Return the features once they are complete, or raise `EncodingFailed`."""

    def cancel(self) -> None:
        """Make `advance` fail as soon as it can."""


Encoder = Callable[[PromptImage], Encoding]


class Job(NamedTuple):
    """The image that is being encoded."""

    sequence: Sequence  # the first that needed it
    image: PromptImage
    encoding: Encoding


class ImageQueue:
    """The sequences of one HTTP request share one `Sequence.features`."""

    def __init__(self, encoder: Encoder, feature_bytes: int = FEATURE_BYTES) -> None:
        self.job: Job | None = None
        self.waiting: dict[Sequence, PromptImage] = {}  # the running sequences that lack features, in their turns
        self._encoder = encoder
        self._feature_bytes = feature_bytes
        self._sequences: dict[Sequence, None] = {}  # all that have images
        self._group_sizes: Counter[int] = Counter()
        self._features: dict[int, dict[bytes, Features]] = {}  # by group, and then by digest
        self._sizes: OrderedDict[tuple[int, bytes], int] = OrderedDict()  # in bytes, the oldest first

    def add(self, sequence: Sequence) -> None:
        if sequence.request.images:
            group = _group(sequence)
            self._sequences[sequence] = None
            self._group_sizes[group] += 1
            sequence.features = self._features.setdefault(group, {})

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence. With the last of its request go the features, and the work on any more."""
        if sequence not in self._sequences:
            return
        del self._sequences[sequence]
        self.waiting.pop(sequence, None)
        group = _group(sequence)
        self._group_sizes[group] -= 1
        if self._group_sizes[group]:
            return
        del self._group_sizes[group]
        for digest in self._features.pop(group):
            del self._sizes[group, digest]
        if self.job and _group(self.job.sequence) == group:
            self.job.encoding.cancel()

    def update(self) -> None:
        """See who waits, and begin the next image if the last is done."""
        for sequence in self._sequences:
            image = sequence.next_image if sequence.is_running else None
            if image and image.digest not in sequence.features:
                self.waiting[sequence] = image
            else:
                self.waiting.pop(sequence, None)
        if self.job or not self.waiting:
            return
        has_room = self._make_room()
        # During a trial, those who hold the features may not run, and so would never let go of them.
        for sequence, image in self.waiting.items():
            if has_room or sequence.cohort:
                self.job = Job(sequence, image, self._encoder(image))
                return

    def advance(self, seconds: float) -> list[tuple[Sequence, str]]:
        """Give the job one slice. If it fails, return the sequences that waited for it, each with the message."""
        assert self.job
        owner, image, encoding = self.job
        try:
            features = encoding.advance(seconds)
        except EncodingFailed as error:
            return [(sequence, str(error)) for sequence in self._end_job(owner, image)]
        if features is not None:
            self._end_job(owner, image)
            if self._features.get(_group(owner)) is owner.features:
                owner.features[image.digest] = features
                self._sizes[_group(owner), image.digest] = features.nbytes
        return []

    def _end_job(self, owner: Sequence, image: PromptImage) -> list[Sequence]:
        """Return the sequences that waited for the image. Each goes to the end of the queue for its next."""
        self.job = None
        served = [
            sequence
            for sequence, wanted in self.waiting.items()
            if sequence.features is owner.features and wanted.digest == image.digest
        ]
        for sequence in served:
            del self.waiting[sequence]
        return served

    def _make_room(self) -> bool:
        """Drop the oldest features that no running sequence is about to use, and return whether that was enough."""
        running = [sequence for sequence in self._sequences if sequence.is_running]
        needed = {(_group(sequence), image.digest) for sequence in running if (image := sequence.next_image)}
        held_bytes = sum(self._sizes.values())
        for group, digest in [name for name in self._sizes if name not in needed]:
            if held_bytes <= self._feature_bytes:
                break
            held_bytes -= self._sizes.pop((group, digest))
            del self._features[group][digest]
        return held_bytes <= self._feature_bytes


def _group(sequence: Sequence) -> int:
    return sequence.request.group or sequence.request.key
