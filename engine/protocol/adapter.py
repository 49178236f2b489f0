"""How the engine is told of a LoRA adapter: one that a request names, or one that is part of the model."""

from collections.abc import Iterable, Mapping
from hashlib import sha256

from msgspec import Struct

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # of which peft reads the first that is there
# What a GPU's KV cache gives up for adapters by default. Most servers that may be given one never are.
SHARE_OF_CACHE = 0.05
SERVE_UNMERGED = "serve the base, and list the adapter in LORA_ADAPTERS"  # which keeps a quantized base quantized
HELD_UNQUANTIZED = f"The matrices that the adapter changes are held unquantized, unless you {SERVE_UNMERGED}"


class MergedAdapter(Struct, frozen=True):
    """The adapter that the model id names, which is merged into the weights as they are read."""

    config_json: bytes
    file: str  # of its weights
    is_base_tied: bool  # the base has one table for its embedding and its LM head
    has_inputs_first: bool  # the base saves its layers' matrices transposed


class Adapter(Struct, frozen=True, array_like=True):
    """A copy of a peft adapter's files, in memory that outlives engines.

    Each request carries this, so an engine needs no registry, and a replacement needs to be told nothing.
    """

    digest: bytes  # of the files' contents, which is all that identifies an adapter to the engine
    path: str  # of the file that holds the copies
    files: dict[str, tuple[int, int]]  # the offset and size of each, by peft's name for it
    pinned: bool = False  # when another adapter needs a slot, this one gives way last


def digest_of(files: Mapping[str, Iterable[bytes]]) -> bytes:
    """Return an adapter's digest, given the contents of each of its files in pieces."""
    whole = sha256()
    for name in sorted(files):
        contents = sha256()
        for piece in files[name]:
            contents.update(piece)
        whole.update(name.encode() + contents.digest())
    return whole.digest()
