"""The folder that is written."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig


@contextmanager
def whole_or_absent(out: Path) -> Iterator[Path]:
    """Yields a folder to write in. It lies inside `out`, which may be a mount, and so turns a second run away."""
    existed = out.exists()
    if existed and (not out.is_dir() or any(out.iterdir())):
        raise StartError(f"{str(out)!r} exists and is not an empty folder; nothing is overwritten")
    staging = out / ".partial"
    staging.mkdir(parents=True)
    try:
        yield staging
        # Without its config, nothing takes the folder for a model.
        for file in sorted(staging.iterdir(), key=lambda file: file.name == "config.json"):
            file.rename(out / file.name)
    finally:
        shutil.rmtree(staging)
        if not existed:
            with suppress(OSError):  # it holds the result
                out.rmdir()


def check_room(folder: Path, shape: ModelConfig) -> None:
    tables = (2 - shape.tied_embeddings) * shape.vocab_size * shape.hidden_size
    needed, free = int(0.6 * shape.layers * shape.layer_weights) + 2 * tables, shutil.disk_usage(folder).free
    if needed > free:
        raise StartError(f"the result needs about {needed >> 20} MiB, but its disk has {free >> 20} MiB free")
