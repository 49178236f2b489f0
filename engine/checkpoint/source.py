"""Where a model is asked for, and where it was found."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple


class ModelSource(NamedTuple):
    """The settings that say where a model is."""

    model_id: str
    revision: str | None = None
    cache_dir: str | None = None
    weights_dir: str | None = None  # holds a Hub model's safetensors files, in place of the cache
    read_token: Callable[[], str | None] = lambda: None  # called only for a model on the Hub


class ModelLocation(NamedTuple):
    """A model's local folder, which may not have its weights yet."""

    folder: Path
    sha: str | None = None  # its commit, if it is from the Hub
    pipeline_tag: str | None = None
    fetch: Callable[[list[str]], object] = lambda patterns: None  # downloads the files that match into the folder
    gguf: Sequence[str] = ()  # the files of a GGUF model, relative to the folder
    weights_dir: str | None = None  # as in `ModelSource`
