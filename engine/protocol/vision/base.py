"""What a family of vision models has to say about itself."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import Struct

Resampling = int  # one of PIL's filters
LANCZOS = 1
BILINEAR = 2
BICUBIC = 3


class NotServed(Exception):
    """A model's images cannot be served. The message says why."""


class Saved(NamedTuple):
    """What a checkpoint says about its images."""

    config: Any  # transformers' config of the whole model
    processor: dict[str, Any]  # the image processor's settings
    tokens: dict[int, str]  # the tokenizer's added tokens

    def setting(self, name: str, default: Any) -> Any:
        value = self.processor.get(name)
        return default if value is None else value

    def token(self, id: int) -> str:
        if id not in self.tokens:
            raise NotServed(f"its tokenizer lacks the image token {id} that config.json names")
        return self.tokens[id]


class ImageLayout(NamedTuple):
    """How one image stands in a prompt."""

    text: str  # which takes the place of the family's marker
    tokens: int  # how many of the text's tokens are the image token, each of which takes one row of features
    size: tuple[int, int]  # the width and height to which the processor first resizes it
    columns: int = 0  # under M-RoPE, the width of the grid that those form


class Family(Struct, frozen=True, tag=True):
    """The numbers from which an image's tokens follow, and how to call transformers' processor and tower."""

    PROCESSORS: ClassVar[dict[str, str]]  # the name of transformers' image processor, by model type
    TOWER: ClassVar[tuple[str, ...]]  # the children of transformers' base model that turn pixels into features
    ADJUSTABLE: ClassVar[tuple[str, ...]] = ()  # the processor's settings that --mm-processor-kwargs may change
    HAS_DENSE_MASK: ClassVar[bool] = False  # the tower makes an attention mask for each pair of patches

    image_id: int
    image_token: str
    resample: Resampling

    @classmethod
    def read(cls, saved: Saved) -> Self:
        """Return a checkpoint's numbers, or raise `NotServed`."""
        raise NotImplementedError

    @property
    def marker(self) -> str:
        """The token that the processor replaces with an image's text."""
        return self.image_token

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image: the marker, and whatever must stand around it."""
        return self.marker

    @property
    def two_way_tokens(self) -> int:
        """The most tokens of an image, if they attend to each other both ways; else 0."""
        return 0

    def is_two_way(self, window: int) -> bool:
        """Return whether they do so in a layer with this sliding window, or with none."""
        return True

    def layout(self, width: int, height: int) -> ImageLayout:
        """Return what the processor makes of an image of this size. Raise `ValueError` with a rule that it breaks."""
        raise NotImplementedError

    def largest_size(self) -> tuple[int, int]:
        """Return the width and height of an image that takes the tower as much memory as any."""
        raise NotImplementedError

    def patches_at_once(self) -> int:
        """Return the most patches that the tower works on together."""
        raise NotImplementedError

    def patches_for(self, tokens: int) -> int:
        """Return the same for an image of up to this many tokens."""
        return self.patches_at_once()

    def processor_options(self) -> dict[str, Any]:
        """Return the arguments of the image processor that make it agree with `layout`."""
        return {}

    def features(self, net: Any, inputs: dict[str, Any]) -> Iterator[list[Any]]:
        """Run the tower of transformers' base model on the processor's tensors, and yield its rows in parts.

        A part is a list of [tokens, hidden size]: the embeddings, and then what is added after each first layer.
        """
        raise NotImplementedError
