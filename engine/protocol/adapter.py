"""How a request names its LoRA adapter to the engine."""

from msgspec import Struct


class Adapter(Struct, frozen=True, array_like=True):
    """A copy of a peft adapter's files, in memory that outlives engines.

    Each request carries this, so an engine needs no registry, and a replacement needs to be told nothing.
    """

    digest: bytes  # of the files' contents, which is all that identifies an adapter to the engine
    path: str  # of the file that holds the copies
    files: dict[str, tuple[int, int]]  # the offset and size of each, by peft's name for it
