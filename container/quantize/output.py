"""The output folder, which is written whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig

BYTES_PER_WEIGHT = 0.6  # 4 bits, and a share of its group's scale and zero point


@contextmanager
def whole_or_absent(out: Path) -> Iterator[Path]:
    """Yield a staging folder, and move its files to `out` on success.

    It lies inside `out`, which may be a mount, and so turns a second run away.
    """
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


def check_room(folder: Path, model_config: ModelConfig) -> None:
    """Refuse to start if the disk is too small for the result."""
    tables = 1 if model_config.tied_embeddings else 2  # the embedding and the head, which stay in 16 bits
    table_bytes = 2 * model_config.vocab_size * model_config.hidden_size
    needed = int(BYTES_PER_WEIGHT * model_config.layers * model_config.layer_weights) + tables * table_bytes
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StartError(f"the result needs about {needed >> 20} MiB, but its disk has {free >> 20} MiB free")
