"""Reads the copy of an adapter that a request names."""

import os
from pathlib import Path

from torch import Tensor

from mainstay.engine.checkpoint import lora as peft
from mainstay.engine.checkpoint.lora import AdapterError, LoraConfig
from mainstay.engine.lora.weights import read_tensors
from mainstay.engine.protocol.adapter import CONFIG_FILE, WEIGHT_FILES, Adapter, digest_of
from mainstay.engine.protocol.fd_store import create_memfd


def read(adapter: Adapter) -> tuple[LoraConfig, dict[str, Tensor]]:
    """Return its config and tensors. They come from a copy of our own, since the stored one may be freed any time."""
    weight_file = next((name for name in WEIGHT_FILES if name in adapter.files), None)
    if not weight_file or CONFIG_FILE not in adapter.files:
        raise AdapterError(f"the adapter needs both {CONFIG_FILE} and {' or '.join(WEIGHT_FILES)}")
    contents = _verified_contents(adapter)
    config = peft.read_config(contents[CONFIG_FILE])
    # As a file it is mapped. From bytes it would be copied with the interpreter's lock held, and steps would wait.
    with os.fdopen(create_memfd("adapter"), "wb") as file:
        file.write(contents.pop(weight_file))
        file.flush()
        return config, read_tensors(f"/proc/self/fd/{file.fileno()}", weight_file)


def _verified_contents(adapter: Adapter) -> dict[str, bytes]:
    contents = {}
    try:
        with Path(adapter.path).open("rb") as store:
            for name, (offset, size) in adapter.files.items():
                store.seek(offset)
                contents[name] = store.read(size)
    except OSError as error:
        raise AdapterError(f"the adapter's stored copy cannot be read: {error.strerror}") from error
    if digest_of({name: [data] for name, data in contents.items()}) != adapter.digest:
        raise AdapterError("the adapter's stored copy is damaged, or has been removed")
    return contents
